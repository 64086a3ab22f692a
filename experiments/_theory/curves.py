"""Rows gathered over seeds into curves against k."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from experiments._study.protocols import Row
from experiments._study.summary import spread

NAMES = {
    "uniform": "Uniform",
    "erm_oracle": "ERM interpolator, oracle T",
    "erm_overlap": "Its overlap map",
    "mixup_optimum": "Mixup optimum",
    "erm_trained": "Trained ERM, oracle T",
    "mixup_trained": "Trained Mixup, oracle T",
}
UNTRAINED = ("uniform", "erm_oracle", "erm_overlap", "mixup_optimum")
TRAINED = ("erm_trained", "mixup_trained")


@dataclasses.dataclass(frozen=True)
class Curve:
    x: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def cell(self, index: int) -> str:
        return spread(self.mean[index], self.std[index] if self.std.any() else None)

    @property
    def slope(self) -> float | None:
        """By least squares against ln x."""
        return float(np.polyfit(np.log(self.x), self.mean, 1)[0]) if len(self.x) > 1 else None


def curve(rows: Sequence[Row], value: str = "kl", against: str = "k", **keys: object) -> Curve:
    chosen = [row for row in rows if keys.items() <= row.items()]
    x = sorted({row[against] for row in chosen})
    groups = [np.array([row[value] for row in chosen if row[against] == at], float) for at in x]
    return Curve(*map(np.array, (x, [g.mean() for g in groups], [g.std() for g in groups])))

"""Rows of results, gathered over seeds into the cells of a table."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from experiments._study.methods import parse_method
from experiments._study.protocols import Row, calibrator_of

REFERENCES = {"uniform": "Uniform", "bayes": "Bayes"}


@dataclasses.dataclass(frozen=True)
class Line:
    """The rows of one method and one calibrator, under one protocol: one row per seed."""

    method: str
    calibrator: str
    rows: list[Row]
    expected_seeds: int

    @property
    def scaled(self) -> bool:
        return self.calibrator == "temperature"

    @property
    def label(self) -> str:
        label = method_label(self.method, self.calibrator)
        return label if len(self.rows) == self.expected_seeds else f"{label} (n={len(self.rows)})"

    def cell(self, key: str, *, digits: int = 3) -> str:
        """The mean, and with several seeds the population standard deviation, as in the paper."""
        values = [row.get(key) for row in self.rows]
        if None in values:
            return ""
        array = np.array(values, float)
        return spread(array.mean(), array.std() if len(array) > 1 else None, digits)

    def temperature(self, prefix: str = "") -> str:
        """The median, since a seed's best temperature may be infinite."""
        if not self.scaled or self.rows[0].get(f"{prefix}status") is None:
            return ""
        values = [
            np.inf if row[f"{prefix}status"] == "at_infinity" else row[f"{prefix}temperature"]
            for row in self.rows
        ]
        median = np.median(values)
        return "∞" if np.isinf(median) else f"{median:.{2 if median < 100 else 0}f}"


def lines(rows: Sequence[Row], protocol: str) -> list[Line]:
    """The trained methods in their usual order, then the references."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["protocol"] == protocol:
            groups.setdefault((row["method"], calibrator_of(row)), []).append(row)
    trained = sorted({name for name, _ in groups} - set(REFERENCES), key=parse_method)
    seeds = max(map(len, groups.values()), default=0)
    calibrators = dict.fromkeys(["none", "temperature", *sorted(name for _, name in groups)])
    return [
        Line(name, calibrator, groups[name, calibrator], seeds)
        for name in (*trained, *REFERENCES)
        for calibrator in calibrators
        if (name, calibrator) in groups
    ]


def method_label(method: str, calibrator: str = "none") -> str:
    suffix = {"none": "", "temperature": " + TS"}.get(calibrator, f" + {calibrator}")
    return (REFERENCES.get(method) or parse_method(method).label) + suffix


def spread(mean: float, deviation: float | None, digits: int = 3) -> str:
    return f"{mean:.{digits}f}" + ("" if deviation is None else f"±{deviation:.{digits}f}")


def reduction_note(reductions: Sequence[str]) -> str:
    return f"Reduced run: {'; '.join(reductions)}." if reductions else "The paper's full settings."

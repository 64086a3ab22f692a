"""The figures of each group of rows, and which groups to call out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.audit.figures import Figures, Measured, over_labels
from tsmix._src.audit.scoring import Scored, split
from tsmix._src.checks import tensors

MIN_ROWS = 100
_FALSE_ALARM, _MAX_GROUPS = 0.05, 1000


class Groups(NamedTuple):
    names: list[str]
    codes: np.ndarray  # each row's place in `names`

    def take(self, index: np.ndarray) -> "Groups":
        present, codes = np.unique(self.codes[index], return_inverse=True)
        return Groups([self.names[x] for x in present], codes)


def as_groups(values: Any, shape: tuple[int, ...]) -> Groups:
    values = np.asarray(tensors.to_numpy("groups", values))
    if values.shape != shape:
        raise ValueError(f"groups must have shape {shape}, a value a row, not {values.shape}")
    values = values.astype(str) if values.dtype == object else values
    names, codes = np.unique(values.ravel(), return_inverse=True)
    return Groups(list(map(str, names)), codes)


def require_few(groups: Groups) -> None:
    if len(groups.names) > _MAX_GROUPS:
        raise ValueError(
            f"the rows fall into {len(groups.names):,} groups, and {_MAX_GROUPS:,} are the most; "
            "merge the values into ranges first"
        )


def group_figures(
    questions: Sequence[Scored], groups: Groups, mode: str, num_bins: int, seed: int
) -> dict[str, Figures]:
    """The worst first: those called out, then the others by their ECE, then the small ones."""
    found = {}
    # Any of the groups may look bad by chance, so they share the false alarms (Bonferroni).
    level = 1 - 2 * _FALSE_ALARM / (len(groups.names) + 1)
    for group, members in enumerate(split(groups.codes, len(groups.names))):
        parts = [Measured(x.of_group(group, members), mode, num_bins) for x in questions]
        each = [part.figures(seed) for part in parts]
        small = parts[0].rows < MIN_ROWS - 1e-6
        bad = not small and np.mean([part.excess_error(level) for part in parts]) > 0
        figures = over_labels(each) if each[1:] else each[0]
        found[groups.names[group]] = figures | {"too_small": small, "miscalibrated": bool(bad)}

    def rank(name: str) -> tuple:
        figures = found[name]
        return figures["too_small"], not figures["miscalibrated"], -judged(figures)["ece"]

    return {name: found[name] for name in sorted(found, key=rank)}


def judged(figures: Figures) -> Figures:
    """The event's figures where there is one: a top-label ECE hides a rare event's errors."""
    return figures.get("event", figures)

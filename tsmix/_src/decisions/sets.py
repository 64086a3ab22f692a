"""The thresholds of sets that cover: split conformal prediction.

A set holds the classes whose probability reaches a threshold, which gives the smallest sets on
average (Sadinle, Lei and Wasserman, 2019). The threshold is the highest at which the held-out rows
would miss no more than their share, even beside one more observation that is missed whole. With
weights, cases, votes or several labels, that is conformal risk control (Angelopoulos et al., 2022).
"""

import math
from typing import NamedTuple

import numpy as np

from tsmix._src.core.observations import split
from tsmix._src.core.predictions import Predictions

_SLACK = 1e-9  # 1 - 0.9 is a little under 0.1
_ROUNDING, _UNDERFLOW = 1e-4, 1e-30


class Truths(NamedTuple):
    """For each class that a row's label gives a share: its probability, and that share's weight."""

    classes: np.ndarray
    probs: np.ndarray
    masses: np.ndarray
    observations: np.ndarray
    repeats: np.ndarray  # in a table of counts, how many observations there are of each

    @classmethod
    def of(cls, rows: Predictions, probs: np.ndarray) -> "Truths":
        labels, ones = rows.labels, np.ones(len(probs))
        index, classes = (np.arange(len(probs)), labels) if labels.ndim == 1 else labels.nonzero()
        weights = ones if rows.weights is None else rows.weights
        return cls(
            classes,
            probs[index, classes],
            weights[index] * (1 if labels.ndim == 1 else labels[index, classes]),
            index if rows.cases is None else rows.cases[index],
            (weights if rows.counts else ones)[index],
        )

    def take(self, chosen: np.ndarray) -> "Truths":
        return Truths(*(values[chosen] for values in self))

    @property
    def worth(self) -> float:
        """How many observations they are, if each were as heavy as the heaviest."""
        if not len(self.masses):
            return 0
        _, numbers = np.unique(self.observations, return_inverse=True)
        return float(self.masses.sum() / np.bincount(numbers, self.masses / self.repeats).max())


def fewest_observations(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) * (1 - _SLACK))


def exact_size(most: int, coverage: float) -> int:
    """The most observations, up to `most`, at which the coverage is not rounded up."""
    missed = math.floor((most + 1) * (1 - coverage) + _SLACK)
    return math.ceil(missed / (1 - coverage) - _SLACK) - 1 if missed else most


def set_threshold(truths: Truths, coverage: float) -> float | None:
    """None if the observations are too few."""
    worth = truths.worth
    may_miss = (1 - coverage) * (worth + 1) - 1 + _SLACK
    if may_miss < 0:
        return None
    order = np.argsort(truths.probs)
    missed = np.cumsum(truths.masses[order]) * (worth / truths.masses.sum())
    first_kept = min(int(np.searchsorted(missed, may_miss, "right")), len(order) - 1)
    return float(below_rounding(truths.probs[order[first_kept]]))


def class_thresholds(
    truths: Truths, coverage: float, size: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """And the classes that share one. All the rows together must be enough for a threshold."""
    own = [set_threshold(truths.take(x), coverage) for x in split(truths.classes, size)]
    pooled = tuple(column for column, threshold in enumerate(own) if threshold is None)
    together = truths.take(np.isin(truths.classes, pooled))
    shared = set_threshold(together, coverage)
    if shared is None:  # so they get the benefit of the doubt
        shared = min([*below_rounding(together.probs), *(x for x in own if x is not None)])
    return np.array([shared if threshold is None else threshold for threshold in own]), pooled


def below_rounding(probs: np.ndarray) -> np.ndarray:
    """Low enough that the same row reaches it in every library, and so does a tied one."""
    probs = np.asarray(probs, np.float64)
    lowered = probs * (1 - 3e-7) - _ROUNDING * np.minimum(probs, 1 - probs)
    return np.where(probs > _UNDERFLOW, lowered, 0)

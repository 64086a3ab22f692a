"""The mistakes that a model makes most, and how well one temperature foresees them."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
import scipy

from tsmix._src.audit.paired import difference_interval
from tsmix._src.core.numpy_arrays import row_blocks
from tsmix._src.checks.examples import Examples
from tsmix._src.metrics.intervals import Interval

_SHOWN, _NAMED, _DESCRIBED = 6, 3, 10
_EXCESS, _FALSE_ALARM = 1.5, 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Confusion:
    """Among the held-out rows predicted as one class, those that belong to another.

    Attributes:
      predicted: The predicted class.
      actual: The other class.
      count: The rows confused in this way.
      observed: Their share of the rows predicted so.
      forecast: Those rows' mean probability of `actual`, after temperature scaling.
      gap: `observed - forecast`, with its 95% interval.
    """

    predicted: int
    actual: int
    count: float
    observed: float
    forecast: float
    gap: Interval


class Mistakes:
    """Held-out rows by their predicted and their actual class, beside a temperature's forecasts."""

    def __init__(self, rows: Examples, tempered: np.ndarray) -> None:
        self._rows, self._tempered = rows, tempered
        self._norms = np.concatenate(
            [scipy.special.logsumexp(tempered[x], 1) for x in row_blocks(tempered)]
        )
        self._predicted = predicted = rows.scores.argmax(axis=1)
        labels, size = rows.labels, rows.num_classes
        index, actual = (np.arange(len(labels)), labels) if labels.ndim == 1 else np.nonzero(labels)
        masses = rows.weights[index] * (1 if labels.ndim == 1 else labels[index, actual])
        wrong = predicted[index] != actual
        pairs, which = np.unique((predicted[index] * size + actual)[wrong], return_inverse=True)
        counts = np.bincount(which, masses[wrong])
        order = np.argsort(-counts, kind="stable")
        self._counts = {divmod(int(pairs[x]), size): float(counts[x]) for x in order}

    def most_frequent(self) -> tuple[Confusion, ...]:
        return tuple(self._describe(*pair) for pair in list(self._counts)[:_SHOWN])

    def overlaps(self) -> tuple[tuple[int, int], ...]:
        """The pairs that are confused both ways, more often than forecast and than by chance.

        A class that is merely predicted too often is confused in one direction only.
        """
        size, chances = self._rows.num_classes, {}
        for (first, second), count in self._counts.items():
            counts = np.array([count, self._counts.get((second, first), 0)])
            if first < second and counts.min() > 0 and counts.sum() > 2:
                expected = np.array([self._expected(first, second), self._expected(second, first)])
                if np.all(counts > _EXCESS * expected):  # then Poisson's tail
                    chances[first, second] = scipy.special.gammainc(counts.sum(), expected.sum())
        limit = _FALSE_ALARM / math.comb(size, 2)
        return tuple(x for x in sorted(chances, key=chances.__getitem__) if chances[x] < limit)

    def both_ways(
        self, pairs: Sequence[tuple[int, int]]
    ) -> tuple[tuple[Confusion, Confusion], ...]:
        return tuple((self._describe(a, b), self._describe(b, a)) for a, b in pairs[:_DESCRIBED])

    def _forecasts(self, guess: int, truth: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = np.flatnonzero(self._predicted == guess)
        return chosen, np.exp(self._tempered[chosen, truth] - self._norms[chosen])

    def _expected(self, guess: int, truth: int) -> float:
        chosen, forecasts = self._forecasts(guess, truth)
        return float(self._rows.weights[chosen] @ forecasts)

    def _describe(self, guess: int, truth: int) -> Confusion:
        chosen, forecasts = self._forecasts(guess, truth)
        labels, weights = self._rows.labels, self._rows.weights[chosen]
        outcomes = labels[chosen] == truth if labels.ndim == 1 else labels[chosen, truth]
        observed, forecast = (float(np.average(x, weights=weights)) for x in (outcomes, forecasts))
        gap = difference_interval(outcomes, forecasts, weights)
        return Confusion(guess, truth, self._counts[guess, truth], observed, forecast, gap)


def overlap_sentence(pairs: Sequence[tuple[int, int]], names: Sequence[object]) -> str:
    """With a space before it; empty if there are no pairs."""
    listed = [f"{names[first]} and {names[second]}" for first, second in pairs[:_NAMED]]
    if rest := len(pairs[_NAMED:]):
        listed.append(f"{rest:,} more pair{'s' * (rest > 1)}")
    sentence = " These classes overlap more than a temperature can express: {}."
    return sentence.format("; ".join(listed)) if pairs else ""

"""The mistakes that a model makes most, and how well one temperature foresees them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import Observations, split
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import pytree
from tsmix._src.metrics.intervals import Interval, mean_difference

_SHOWN, _DESCRIBED = 6, 10
_EXCESS, _FALSE_ALARM = 1.5, 0.01


@pytree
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

    def __init__(self, rows: Predictions, weights: np.ndarray, tempered: np.ndarray) -> None:
        """`weights` count observations."""
        self._rows, self._weights, self._observations = rows, weights, Observations.of(rows)
        with np.errstate(all="ignore"):
            self._probs = NUMPY.map_rows(NUMPY.softmax, tempered)
        predicted = rows.scores.argmax(axis=1)
        self._predicted_as = split(predicted, rows.num_classes)
        labels, size = rows.labels, rows.num_classes
        index, actual = (np.arange(len(labels)), labels) if labels.ndim == 1 else np.nonzero(labels)
        masses = weights[index] * (1 if labels.ndim == 1 else labels[index, actual])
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
                if np.all(counts > _EXCESS * expected):
                    chances[first, second] = _poisson_tail(counts.sum(), expected.sum())
        limit = _FALSE_ALARM / math.comb(size, 2)
        return tuple(x for x in sorted(chances, key=chances.__getitem__) if chances[x] < limit)

    def both_ways(
        self, pairs: Sequence[tuple[int, int]]
    ) -> tuple[tuple[Confusion, Confusion], ...]:
        return tuple((self._describe(a, b), self._describe(b, a)) for a, b in pairs[:_DESCRIBED])

    def _expected(self, guess: int, truth: int) -> float:
        chosen = self._predicted_as[guess]
        return float(self._weights[chosen] @ self._probs[chosen, truth])

    def _describe(self, guess: int, truth: int) -> Confusion:
        chosen, labels = self._predicted_as[guess], self._rows.labels
        outcomes = labels[chosen] == truth if labels.ndim == 1 else labels[chosen, truth]
        forecasts, weights = self._probs[chosen, truth], self._weights[chosen]
        observed, forecast = (float(np.average(x, weights=weights)) for x in (outcomes, forecasts))
        gap = mean_difference(outcomes, forecasts, self._observations.take(chosen))
        return Confusion(guess, truth, self._counts[guess, truth], observed, forecast, gap)


def _poisson_tail(count: float, mean: float) -> float:
    """The chance of that count or more, from above: its terms fall at least geometrically."""
    first = math.exp(count * math.log(mean + 1e-300) - mean - math.lgamma(count + 1))
    return first / (1 - mean / (count + 1))

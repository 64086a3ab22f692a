"""The mistakes that a model makes most, and how well one temperature foresees them."""

import dataclasses

import jax
import numpy as np

from tsmix._src.metrics.error_bars import mean_interval, normal_quantile
from tsmix._src.metrics.intervals import Interval

_SHOWN = 6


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


def find_confusions(
    logits: np.ndarray, tempered: np.ndarray, labels: np.ndarray
) -> tuple[Confusion, ...]:
    predicted, size = logits.argmax(axis=1), logits.shape[1]
    rows, actual = (np.arange(len(labels)), labels) if labels.ndim == 1 else np.nonzero(labels)
    masses = np.ones(len(rows)) if labels.ndim == 1 else labels[rows, actual]
    wrong = predicted[rows] != actual
    pairs, index = np.unique((predicted[rows] * size + actual)[wrong], return_inverse=True)
    counts = np.bincount(index, masses[wrong])

    def describe(rank: int) -> Confusion:
        guess, truth = divmod(int(pairs[rank]), size)
        chosen = predicted == guess
        outcomes = labels[chosen] == truth if labels.ndim == 1 else labels[chosen, truth]
        forecasts = np.exp(tempered[chosen, truth] - np.logaddexp.reduce(tempered[chosen], axis=1))
        gap = as_interval(outcomes - forecasts)
        observed, forecast = float(outcomes.mean()), float(forecasts.mean())
        return Confusion(guess, truth, float(counts[rank]), observed, forecast, gap)

    return tuple(map(describe, np.argsort(-counts, kind="stable")[:_SHOWN]))


def as_interval(values: np.ndarray) -> Interval:
    """The mean of per-row values, with its 95% interval."""
    return Interval(*map(jax.numpy.asarray, mean_interval(values, normal_quantile(0.95))))

"""Paired intervals for the differences between two models' figures on the same rows."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tsmix._src.core.observations import Observations, for_few, split
from tsmix._src.core.pytrees import tree_map
from tsmix._src.metrics import table
from tsmix._src.metrics.bins import PARTITIONS, Partition, quantile_levels, tally
from tsmix._src.metrics.figures import Figures, Forecast, ScoredRows
from tsmix._src.metrics.forecasts import Forecasts
from tsmix._src.metrics.intervals import (
    LEVEL,
    LIFT_PER_SHIFT,
    mean_difference,
    normal_quantile,
    weighted_quantiles,
)

_BUNDLES, _RESAMPLES = 128, 200
_EVENT_KEYS = "ece", "adaptive_ce"


def differences(
    models: Sequence[ScoredRows], figures: Sequence[Figures], mode: str, num_bins: int, seed: int
) -> dict[str, Figures | None]:
    """By metric key: the second model's figure less the first's; None where one lacks it.

    `figures` are the models' own, with their intervals.
    """
    (first, second), observations = models, models[0].observations
    found: dict[str, Figures | None] = dict.fromkeys(table.METRICS)
    for key in first.scores.keys() & second.scores.keys():
        gap = mean_difference(second.scores[key], first.scores[key], observations)
        found[key] = _entry(figures[0][key], figures[1][key], gap.low, gap.high)

    @functools.cache
    def shifts(mode: str) -> list[dict[str, np.ndarray]]:
        return [_shifts(x.forecasts(mode)[0], observations, num_bins, seed) for x in models]

    for key, error in table.ERRORS.items():
        a, b = (x[key] for x in figures)
        of_a, of_b = (x[key] for x in shifts(mode))
        if error.bins_count_alike and not np.array_equal(of_a, of_b):
            # Resampling cannot tell what a nearly empty bin hides, so these are not paired.
            (a_low, a_high), (b_low, b_high) = (x["intervals"].get(key, (0, 1)) for x in figures)
            found[key] = _entry(a, b, b_low - a_high, b_high - a_low)
        else:
            found[key] = _error_entry(a, b, of_a, of_b)
    for key in _EVENT_KEYS if first.event and second.event else ():
        a, b = (x["event"][key] for x in figures)
        found[f"event.{key}"] = _error_entry(a, b, *(x[key] for x in shifts("positive_class")))
    return found


def _entry(a: float, b: float, low: float, high: float) -> Figures:
    estimate = b - a
    return {
        "estimate": estimate,
        "low": min(low, estimate),
        "high": max(high, estimate),
        "a": a,
        "b": b,
    }


def _error_entry(a: float, b: float, of_a: np.ndarray, of_b: np.ndarray) -> Figures:
    """Noise lifts each error by an unknown part of its `_shifts`, so each end allows for one."""
    spread = float(np.std(of_b - of_a, ddof=1))
    reach = normal_quantile(LEVEL) * spread
    # The more alike the two models move, the more alike are their lifts.
    apart = min(spread / max(of_a.std(), of_b.std(), 1e-300), 1)
    lift_a, lift_b = (apart * LIFT_PER_SHIFT * max(float(x.mean()), 0) for x in (of_a, of_b))
    return _entry(a, b, float(b - a - reach - lift_b), float(b - a + reach + lift_a))


def _shifts(
    forecast: Forecast, observations: Observations, num_bins: int, seed: int
) -> dict[str, np.ndarray]:
    """How resampling moves each error. Observations are dealt into bundles, each binned once."""
    random, (confidence, outcome) = np.random.default_rng(seed), forecast
    levels = quantile_levels(num_bins, 1e-12)
    quantiles = weighted_quantiles(confidence, levels, observations.weights)

    def tallied(rows: np.ndarray, weights: np.ndarray) -> dict[Partition, list[np.ndarray]]:
        part = Forecasts(confidence[rows], outcome[rows].astype(float), weights)
        return {x: tally(part, x, num_bins, part.residual, quantiles=quantiles) for x in PARTITIONS}

    tallies = [tallied(*bundle) for bundle in _bundles(observations, random)]
    count, sums = len(tallies), tree_map(lambda *parts: np.array(parts, float), *tallies)
    repeats = random.multinomial(count, [1 / count] * count, _RESAMPLES).astype(float)
    with np.errstate(all="ignore"):
        own = table.calibration_errors(tree_map(lambda x: x.sum(0), sums))
        shifts = {}
        for key, error in table.ERRORS.items():
            resampled = [repeats @ x for x in sums[error.partition]]
            if error.near is None:
                moved = error.summary(*resampled)
            else:
                moved = np.array(
                    [error.near(x, y, own[key]) for x, y in zip(*resampled, strict=True)]
                )
            shifts[key] = (moved - own[key]) * np.sqrt(for_few(count))
    return {key: np.where(np.isnan(x), np.nanmean(x), x) for key, x in shifts.items()}


def _bundles(
    observations: Observations, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each one's rows, and their weights."""
    weights, cases, count_weight = observations
    if count_weight is not None:
        left = np.round(weights / count_weight).astype(np.int64)
        for remaining in range(_BUNDLES, 0, -1):
            taken = random.binomial(left, 1 / remaining)
            left -= taken
            if taken.any():
                yield np.flatnonzero(taken), taken[taken > 0] * count_weight
        return
    cases = np.arange(len(weights)) if cases is None else np.unique(cases, return_inverse=True)[1]
    bundles = (random.permutation(cases.max() + 1) % _BUNDLES).astype(np.int16)[cases]
    for rows in split(bundles, bundles.max() + 1):
        yield rows, weights[rows]

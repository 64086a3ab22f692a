"""Paired intervals for the differences between two models' figures on the same rows."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from tsmix._src.audit.audit import Scope
from tsmix._src.audit.figures import LEVEL, Figures
from tsmix._src.audit.paired import mean_difference
from tsmix._src.audit.rows import Rows
from tsmix._src.audit.scoring import Forecast, score_blocks
from tsmix._src.float64 import float64_on_cpu
from tsmix._src.metrics import table
from tsmix._src.metrics.bins import PARTITIONS, quantile_levels, tally
from tsmix._src.metrics.error_bars import normal_quantile
from tsmix._src.metrics.forecasts import Forecasts

_BUNDLES, _RESAMPLES = 128, 200
# Resampling doubles the noise's variance, which lifts an error of 0 by √2 - 1 times its own lift.
_LIFT_PER_SHIFT = 1 / (np.sqrt(2) - 1)
_EVENT_KEYS = "ece", "adaptive_ce"


def differences(
    models: Sequence[Rows], figures: Sequence[Figures], scope: Scope, seed: int
) -> dict[str, Figures | None]:
    """By metric key: the second model's figure less the first's; None where one lacks it.

    `figures` are the models' own, with their intervals.
    """
    weights = np.ones(len(models[0].labels)) if models[0].weights is None else models[0].weights
    scores, forecasts = zip(*(_per_row(x, scope.event, weights) for x in models), strict=True)
    found: dict[str, Figures | None] = dict.fromkeys(table.METRICS)
    for key in scores[0].keys() & scores[1].keys():
        _, low, high = mean_difference(scores[1][key], scores[0][key], weights, LEVEL)
        found[key] = _entry(figures[0][key], figures[1][key], low, high)

    @functools.cache
    def shifts(of_event: bool) -> list[dict[str, np.ndarray]]:
        return [_shifts(x[of_event], scope.num_bins, seed) for x in forecasts]

    for key, error in table.ERRORS.items():
        a, b = (x[key] for x in figures)
        of_a, of_b = (x[key] for x in shifts(scope.mode == "positive_class"))
        if error.bins_count_alike and not np.array_equal(of_a, of_b):
            # Resampling cannot tell what a nearly empty bin hides, so these are not paired.
            (a_low, a_high), (b_low, b_high) = (x["intervals"].get(key, (0, 1)) for x in figures)
            found[key] = _entry(a, b, b_low - a_high, b_high - a_low)
        else:
            found[key] = _error_entry(a, b, of_a, of_b)
    for key in _EVENT_KEYS if scope.event is not None else ():
        a, b = (x["event"][key] for x in figures)
        found[f"event.{key}"] = _error_entry(a, b, *(x[key] for x in shifts(True)))
    return found


def _per_row(rows: Rows, event: int | None, weights: np.ndarray) -> tuple[dict, list[Forecast]]:
    blocks = [block[1:] for block in score_blocks(rows, event)]
    scores, pairs = jax.tree.map(lambda *parts: np.concatenate(parts).astype(float), *blocks)
    return scores, [Forecast(x, y, weights / weights.max()) for x, y in pairs]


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
    lift_a, lift_b = (apart * _LIFT_PER_SHIFT * max(float(x.mean()), 0) for x in (of_a, of_b))
    return _entry(a, b, float(b - a - reach - lift_b), float(b - a + reach + lift_a))


def _shifts(forecast: Forecast, num_bins: int, seed: int) -> dict[str, np.ndarray]:
    """How resampling moves each error. Rows are dealt into bundles, each binned only once."""
    random, count = np.random.default_rng(seed), len(forecast.outcome)
    levels, bundles = quantile_levels(num_bins, 1e-12), min(_BUNDLES, count)
    quantiles = np.quantile(forecast[0], levels, method="inverted_cdf", weights=forecast.weights)
    dealt = Forecasts._make(
        np.pad(np.asarray(column), (0, -count % bundles)).reshape(-1, bundles).T
        for column in forecast.take(random.permutation(count))
    )
    repeats = random.multinomial(bundles, [1 / bundles] * bundles, _RESAMPLES)
    with float64_on_cpu():
        shifts = jax.device_get(_bundle_shifts(dealt, quantiles, repeats.astype(float)))
    return {key: np.where(np.isnan(x), np.nanmean(x), x) for key, x in shifts.items()}


@jax.jit
def _bundle_shifts(
    bundles: Forecasts, quantiles: jax.Array, repeats: jax.Array
) -> dict[str, jax.Array]:
    def tallies(rows: Forecasts) -> dict:
        sums = functools.partial(tally, rows, quantiles=quantiles)
        return {name: sums(name, len(quantiles) + 1, rows.residual) for name in PARTITIONS}

    sums = jax.lax.map(tallies, bundles)
    own = table.calibration_errors(jax.tree.map(lambda x: x.sum(0), sums))

    def shift(key: str, error: table.CalibrationError) -> jax.Array:
        near = error.near or (lambda weight, residual, _: error.summary(weight, residual))
        weights, residuals = (repeats @ x for x in sums[error.partition])
        return jax.vmap(near, (0, 0, None))(weights, residuals, own[key]) - own[key]

    return {key: shift(key, error) for key, error in table.ERRORS.items()}

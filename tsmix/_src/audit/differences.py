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
    """By metric key: the second model's figure less the first's; None where one lacks it."""
    weights = np.ones(len(models[0].labels)) if models[0].weights is None else models[0].weights
    scores, forecasts = zip(*(_per_row(x, scope.event, weights) for x in models), strict=True)
    found: dict[str, Figures | None] = dict.fromkeys(table.METRICS)
    for key in scores[0].keys() & scores[1].keys():
        _, low, high = mean_difference(scores[1][key], scores[0][key], weights, LEVEL)
        found[key] = _entry(figures[0][key], figures[1][key], low, high)

    @functools.cache
    def errors(of_event: bool) -> dict[str, np.ndarray]:
        a, b = (_resampled(x[of_event], scope.num_bins, seed) for x in forecasts)
        return {key: b[key] - a[key] for key in a}

    for key in table.ERRORS:
        draws = errors(scope.mode == "positive_class")[key]
        found[key] = _error_entry(figures[0][key], figures[1][key], draws)
    for key in _EVENT_KEYS if scope.event is not None else ():
        a, b = (x["event"][key] for x in figures)
        found[f"event.{key}"] = _error_entry(a, b, errors(True)[key])
    return found


def _per_row(rows: Rows, event: int | None, weights: np.ndarray) -> tuple[dict, list[Forecast]]:
    blocks = [block[1:] for block in score_blocks(rows, event)]
    scores, pairs = jax.tree.map(lambda *parts: np.concatenate(parts).astype(float), *blocks)
    return scores, [Forecast(*pair, weights / weights.max()) for pair in pairs]


def _entry(a: float, b: float, low: float, high: float) -> Figures:
    estimate = b - a
    return {
        "estimate": estimate,
        "low": min(low, estimate),
        "high": max(high, estimate),
        "a": a,
        "b": b,
    }


def _error_entry(a: float, b: float, draws: np.ndarray) -> Figures:
    """Noise lifts the smaller error more, so the interval also reaches to where that came from."""
    reach = normal_quantile(LEVEL) * float(draws.std(ddof=1))
    lift = float(_LIFT_PER_SHIFT * (draws.mean() - (b - a)))
    return _entry(a, b, b - a - reach - max(lift, 0), b - a + reach - min(lift, 0))


def _resampled(forecast: Forecast, num_bins: int, seed: int) -> dict[str, np.ndarray]:
    """The errors of resamples. Rows are dealt into bundles, so that each is binned only once."""
    random, count = np.random.default_rng(seed), len(forecast.outcome)
    levels, bundles = quantile_levels(num_bins, 1e-12), min(_BUNDLES, count)
    quantiles = np.quantile(forecast[0], levels, method="inverted_cdf", weights=forecast.weights)
    dealt = Forecasts._make(
        np.pad(column, (0, -count % bundles)).reshape(-1, bundles).T
        for column in forecast.take(random.permutation(count))
    )
    repeats = random.multinomial(bundles, [1 / bundles] * bundles, _RESAMPLES)
    with jax.enable_x64():
        errors = jax.device_get(_errors(dealt, quantiles, repeats.astype(float)))
    return {key: np.where(np.isnan(x), np.nanmean(x), x) for key, x in errors.items()}


@jax.jit
def _errors(bundles: Forecasts, quantiles: jax.Array, repeats: jax.Array) -> dict[str, jax.Array]:
    def tallies(rows: Forecasts) -> dict:
        sums = functools.partial(tally, rows, quantiles=quantiles)
        return {name: sums(name, len(quantiles) + 1, rows.residual) for name in PARTITIONS}

    resamples = jax.tree.map(lambda sums: repeats @ sums, jax.lax.map(tallies, bundles))
    return jax.vmap(table.calibration_errors)(resamples)

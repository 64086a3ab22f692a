"""Isotonic regression and histogram binning: a free curve for each class's probability.

The K curves' values are normalised to sum to 1. A small `smoothing` share of the uniform
prediction is then mixed in, since an estimate of exactly 0 makes one new mistake cost an infinite
NLL.
"""

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples
from tsmix._src.metrics.bins import bin_means, bin_sums, equal_width_index
from tsmix._src.metrics.forecasts import Forecasts, class_probabilities, map_forecasts
from tsmix._src.rowwise import varying_like
from tsmix._src.status import FitStatus, first_status

Params = dict[str, jax.Array]


def fit_isotonic(rows: Examples, regularization: jax.Array) -> tuple[Params, jax.Array]:
    (knots, values), valid = map_forecasts(_isotonic_curve, rows, "classwise")
    return _result({"knots": knots, "values": values}, valid, rows, regularization)


def fit_histogram(
    rows: Examples, regularization: jax.Array, num_bins: int
) -> tuple[Params, jax.Array]:
    def frequencies(forecasts: Forecasts) -> jax.Array:
        confidence, outcome, weights = forecasts
        index = equal_width_index(confidence, num_bins)
        count, forecast, hits = bin_sums(index, num_bins, weights, confidence, outcome)
        # The prior is extra rows that bear out the bin's own mean forecast.
        prior = regularization.astype(count.dtype)
        estimate = bin_means(hits + prior * bin_means(forecast, count), count + prior)
        centres = (jnp.arange(num_bins, dtype=count.dtype) + 0.5) / num_bins
        return jnp.where(count > 0, estimate, centres)

    values, valid = map_forecasts(frequencies, rows, "classwise")
    return _result({"values": values}, valid, rows, regularization)


def apply(params: Params, logits: jax.Array) -> jax.Array:
    # The fit's own arithmetic, so that a calibration row lands on its knot.
    probs = class_probabilities(logits.reshape(-1, logits.shape[-1]))
    if "knots" in params:
        scores = jax.vmap(jnp.interp, (1, 0, 0), 1)(probs, params["knots"], params["values"])
        scores = jnp.maximum(scores, 0)  # at a knot of value 0, rounding can undershoot
    else:
        index = equal_width_index(probs, params["values"].shape[-1])
        scores = jnp.take_along_axis(params["values"].T, index, axis=0)
    total = scores.sum(-1, keepdims=True)
    probs = jnp.where(total > 0, scores / jnp.where(total > 0, total, 1), probs)
    smoothing = params["smoothing"]
    return jnp.log((1 - smoothing) * probs + smoothing / logits.shape[-1]).reshape(logits.shape)


def trimmed(params: Params) -> Params:
    """Drops the padding that a trace's fixed shapes needed: repeats of each curve's last knot."""
    knots = params["knots"]
    length = int(jnp.sum(knots < knots[:, -1:], axis=1).max()) + 1
    return params | {name: params[name][:, : max(length, 2)] for name in ("knots", "values")}


def _result(
    params: Params, valid: jax.Array, rows: Examples, regularization: jax.Array
) -> tuple[Params, jax.Array]:
    prior = regularization.astype(rows.weights.dtype)
    status = first_status((~valid, FitStatus.INVALID), default=FitStatus.CONVERGED)
    return params | {"smoothing": prior / (rows.weights.sum() + prior)}, status


def _isotonic_curve(forecasts: Forecasts) -> tuple[jax.Array, jax.Array]:
    """Pools adjacent violators, in linear time. Each pool gives a knot at both of its ends."""
    count = len(forecasts.weights)
    kept = forecasts.weights > 0
    # Ties go by falling outcome, which makes them violators: they end up in one pool.
    score, negated, weight = jax.lax.sort(
        (
            jnp.where(kept, arguments.widen(forecasts.confidence), jnp.inf),
            -forecasts.outcome,
            forecasts.weights,
        ),
        num_keys=2,
    )
    singles = jnp.stack([-negated * weight, weight, score, score], axis=1)  # hits, weight, ends
    num_kept = kept.sum(dtype=jnp.int32)

    def advance(state: tuple) -> tuple:
        pools, height, current, consumed = state
        pools = pools.at[height].set(current)
        below = pools[jnp.maximum(height - 1, 0)]
        violates = (height > 0) & (below[0] / below[1] >= current[0] / current[1])
        merged = jnp.stack([below[0] + current[0], below[1] + current[1], below[2], current[3]])
        following = singles[jnp.minimum(consumed + 1, count - 1)]
        step = jnp.where(violates, 0, 1).astype(jnp.int32)
        return pools, height + 2 * step - 1, jnp.where(violates, merged, following), consumed + step

    start = jnp.zeros_like(singles), jnp.int32(0), singles[0], jnp.int32(0)
    pools, height, _, _ = jax.lax.while_loop(
        lambda state: state[3] < num_kept, advance, varying_like(singles, start)
    )
    ends = jnp.minimum(jnp.arange(2 * count, dtype=jnp.int32), 2 * height - 1)
    return pools[ends // 2, 2 + ends % 2], (pools[:, 0] / pools[:, 1])[ends // 2]

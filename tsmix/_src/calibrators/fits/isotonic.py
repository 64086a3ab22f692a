"""Each class's rising curve, by pooling adjacent violators."""

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.calibrators.fits import per_class
from tsmix._src.calibrators.kernels import JAX
from tsmix._src.calibrators.methods.isotonic import log_odds
from tsmix._src.calibrators.record import Fit, Params, Settings
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples
from tsmix._src.rowwise import varying_like


def fit(rows: Examples, settings: Settings) -> Fit:
    odds, labels = log_odds(JAX, arguments.widen(rows.scores)), rows.labels
    soft = arguments.is_floating(labels)
    # Of hard labels, every pool but the first and the last has both a hit and a miss.
    most_pools = len(labels) if soft else len(labels) // 2 + 2

    def of_class(k: jax.Array) -> tuple[jax.Array, ...]:
        outcomes = labels[:, k] if soft else labels.astype(k.dtype) == k
        return _pool(odds[:, k], outcomes.astype(rows.weights.dtype), rows.weights, most_pools)

    classes = jnp.arange(rows.num_classes, dtype=jnp.int32)
    knots, values, fitted, support = jax.lax.map(of_class, classes)
    curves = {"knots": knots, "values": values}
    return per_class.fit_blend(curves, fitted.T, support.T, rows, settings)


def _pool(
    scores: jax.Array, outcomes: jax.Array, weights: jax.Array, most_pools: int
) -> tuple[jax.Array, ...]:
    """Pools adjacent violators, in linear time. Each pool gives a knot at both of its ends.

    With the knots and their values come the mean and the weight of each row's pool.
    """
    count, kept = len(weights), weights > 0
    kept_scores = jnp.where(kept, scores, jnp.inf)
    rank = _dense_rank(kept_scores)
    sums = jax.ops.segment_sum(jnp.stack([outcomes * weights, weights], axis=1), rank, count)
    score = jax.ops.segment_max(kept_scores, rank, count)[:, None]
    singles = jnp.hstack([sums, score, score])  # hits, weight, ends
    num_kept = jnp.sum(sums[:, 1] > 0, dtype=jnp.int32)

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
    ends = jnp.minimum(jnp.arange(2 * most_pools, dtype=jnp.int32), 2 * height - 1)
    knots, means = pools[ends // 2, 2 + ends % 2], pools[:, 0] / pools[:, 1]
    own = jnp.minimum(jnp.searchsorted(knots[1::2], scores), height - 1)
    return knots, means[ends // 2], means[own], pools[own, 1]


def _dense_rank(values: jax.Array) -> jax.Array:
    """How many distinct values are below each. XLA's CPU sorts lone integers six times as fast."""
    integer = jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), integer.dtype)
    keys = jnp.where(bits < 0, -(bits & integer.max), bits)  # in the floats' order, with -0 as 0
    ordered = jax.lax.sort(keys, is_stable=False)
    ranks = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0, dtype=jnp.int32)
    return ranks[jnp.searchsorted(ordered, keys)]


def compact(params: Params) -> Params:
    """The padding repeats each curve's last knot."""
    knots = np.asarray(params["knots"])
    length = max(np.sum(knots < knots[:, -1:], axis=1).max() + 1, 2)
    return params | {name: params[name][:, :length] for name in ("knots", "values")}

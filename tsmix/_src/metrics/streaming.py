"""Metrics over a stream of batches, in a state of constant size."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import INT32, ArrayLike
from tsmix._src.core.formulas import weighted_sum
from tsmix._src.core.jax_arrays import map_rows
from tsmix._src.core.padding import block_rows, equal_blocks, prepare_view
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.sharding import kernel
from tsmix._src.metrics import bins, table
from tsmix._src.metrics.forecasts import Forecasts, Softmax

# The histogram behind the adaptive error: for each half of [0, 1], 1,024 cells in each of 16
# octaves of the distance to the nearer end, since confidences crowd there.
_MANTISSA_BITS, _OCTAVES = 10, 16
_FINE_CELLS = 2 * _OCTAVES * 2**_MANTISSA_BITS
_BLOCK_VALUES = 2**20
# Running sums have two words each, since 32 bits run out on a long stream. A count's low word
# leaves room for a psum over 2,048 devices.
_LOW_BITS = 20


class Count(NamedTuple):
    """An exact count, `high * 2**20 + low`."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, count: jax.Array) -> "Count":
        return cls(count >> _LOW_BITS, count & (2**_LOW_BITS - 1))

    def plus(self, other: "Count") -> "Count":
        first, second = Count.of(self.low), Count.of(other.low)
        carry, low = Count.of(first.low + second.low)
        return Count(self.high + other.high + first.high + second.high + carry, low)

    def value(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        return self.high.astype(dtype) * 2**_LOW_BITS + self.low.astype(dtype)

    def exact(self) -> np.ndarray:
        return (np.asarray(self.high, np.int64) << _LOW_BITS) + np.asarray(self.low)


class Total(NamedTuple):
    """A sum, `high + low`, where `low` keeps what rounding took from `high`."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, value: jax.Array) -> "Total":
        return cls(value, jnp.zeros_like(value))

    def plus(self, other: "Total") -> "Total":
        high, lost = _two_sum(self.high, other.high.astype(self.high.dtype))
        return Total(*_two_sum(high, lost + self.low + other.low.astype(self.low.dtype)))

    def value(self) -> jax.Array:
        return self.high + self.low


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error (Knuth)."""
    # The barrier keeps XLA from cancelling (a + b) - a when `a` is a constant.
    total = jax.lax.optimization_barrier(a + b)
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(total), error, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MetricState:
    """Running sums, a pytree of about 600 kB. Its layout is private.

    States add up: with `merge_metrics`, or across devices with `jax.lax.psum(state, axis_name)`.
    """

    _rows: Count
    _totals: Total  # one vector, which halves the time to compile; `_parts` names its stretches


def init_metrics(*, num_bins: int = 15) -> MetricState:
    """The state of an empty stream.

    Args:
      num_bins: The number of bins of the calibration errors.

    Returns:
      A `MetricState`, for `update_metrics`.

    Raises:
      ValueError: If `num_bins` is below 1.

    Example:
      >>> import tsmix
      >>> state = tsmix.init_metrics()
      >>> for labels in ([0, 0, 0], [1]):
      ...     state = tsmix.update_metrics(state, [[0.0, 0.0]] * len(labels), labels)
      >>> metrics = tsmix.compute_metrics(state)
      >>> int(metrics["n"]), float(metrics["ece"])
      (4, 0.25)
    """
    cells = arguments.require_int("num_bins", num_bins, 1) + _FINE_CELLS
    size = 2 * cells + bins.GRID_CELLS + 1 + len(table.SCORES)
    rows: Any = [np.int32(0) for _ in Count._fields]
    totals: Any = [np.zeros(size) for _ in Total._fields]
    return jax.device_put(MetricState(Count(*rows), Total(*totals)))


def update_metrics(
    state: MetricState,
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> MetricState:
    """Adds a batch, without waiting for the device. A bad value makes the state NaN for good.

    Batches of different lengths share one compiled program, unless they are traced or sharded.

    Args:
      state: From `init_metrics`, or from an earlier update.
      logits, labels, mask, weights: As for `accuracy`.

    Returns:
      The new `MetricState`.

    Raises:
      ValueError: If a shape is bad.

    Example:
      >>> import tsmix
      >>> state = tsmix.update_metrics(tsmix.init_metrics(), [[0.0, 0.0]], [1])
      >>> int(tsmix.compute_metrics(state)["n"])
      1
    """
    _require_state("state", state)
    examples = prepare_view(logits, labels, mask, weights)
    if not arguments.is_concrete(state._totals.high):  # a trace would unroll the blocks
        return _update(state, examples)
    for block in equal_blocks(examples, block_rows(examples.num_classes, _BLOCK_VALUES)):
        state = _update(state, block)
    return state


def merge_metrics(a: MetricState, b: MetricState) -> MetricState:
    """Joins two streams.

    Args:
      a, b: Their states.

    Returns:
      The `MetricState` of both together.

    Raises:
      ValueError: If their numbers of bins differ.

    Example:
      >>> import tsmix
      >>> state = tsmix.update_metrics(tsmix.init_metrics(), [[0.0, 0.0]], [1])
      >>> int(tsmix.compute_metrics(tsmix.merge_metrics(state, state))["n"])
      2
    """
    _require_state("a", a)
    _require_state("b", b)
    if _num_bins(a) != _num_bins(b):
        raise ValueError(f"a has {_num_bins(a)} bins and b has {_num_bins(b)}; they must agree")
    return _merge(a, b)


def compute_metrics(state: MetricState) -> dict[str, Any]:
    """The top-label metrics of the stream.

    Args:
      state: From `update_metrics` or `merge_metrics`.

    Returns:
      A scalar for each key of `evaluate`, and equal to it, except that `adaptive_ce` takes
      confidences within about 0.0002 of each other as tied. Under a trace, `n` stops at 2**31 - 1.

    Raises:
      ValueError: If the stream is empty or held a bad value. Under a trace the metrics are NaN.

    Example:
      >>> import tsmix
      >>> state = tsmix.update_metrics(tsmix.init_metrics(), [[0.0, 0.0]], [1])
      >>> float(tsmix.compute_metrics(state)["brier"])
      0.5
    """
    _require_state("state", state)
    metrics, valid = _compute(state)
    if arguments.is_concrete(valid):
        metrics["n"] = np.int64(state._rows.exact())
        if metrics["n"] == 0:
            raise ValueError("no example is left: state saw no row that its mask kept")
        if not valid:
            raise ValueError(
                "state saw a bad value (NaN, +inf, a row of all -inf, a bad label or weight); "
                "negative_log_likelihood on each batch names the row, and mask leaves it out"
            )
    return metrics


@kernel()
def _update(state: MetricState, examples: Predictions) -> MetricState:
    def of_rows(scores: jax.Array, labels: jax.Array) -> tuple:
        block = Softmax(rows.kind, scores, labels)
        return block.top_label, table.row_scores(block)

    rows = examples.rows()
    arrays, weights = (rows.scores, rows.labels), rows.weights
    small = jax.export.is_symbolic_dim(rows.scores.size) or rows.scores.size <= _BLOCK_VALUES
    (confidence, outcome), scores = of_rows(*arrays) if small else map_rows(of_rows, *arrays)
    forecasts = Forecasts(confidence, outcome, weights)
    valid = validity.valid_labels(rows.labels, rows.num_classes) & (weights >= 0)
    sums = jnp.stack([weighted_sum(scores[key], weights) for key in table.SCORES])

    # Each row counts once in a bin, and once in a fine cell.
    num_bins = _num_bins(state)
    index = bins.equal_width_index(confidence, num_bins), num_bins + _fine_cell(confidence)
    cells, twice, residuals = (
        jnp.stack(pair, axis=1).ravel()
        for pair in (index, (weights,) * 2, (forecasts.residual,) * 2)
    )
    totals = (
        *bins.bin_sums(cells, num_bins + _FINE_CELLS, twice, residuals),
        *bins.spread_on_grid(forecasts, forecasts.residual),
        validity.poison(sums, valid.all() & jnp.isfinite(weights.sum())).astype(weights.dtype),
    )
    kept = jnp.ones(examples.batch_shape, bool) if examples.mask is None else examples.mask
    count = Count.of(kept.sum(dtype=jnp.int32))
    return _merge(state, MetricState(count, Total.of(jnp.concatenate(totals))))


@jax.jit
def _merge(a: MetricState, b: MetricState) -> MetricState:
    return MetricState(a._rows.plus(b._rows), a._totals.plus(b._totals))


@kernel()
def _compute(state: MetricState) -> tuple[dict[str, Any], jax.Array]:
    weights, fine_weights, gaps, fine_gaps, on_grid, sums = _parts(state)
    total, num_bins = weights.sum(), _num_bins(state)

    # To equal-mass bins only the order matters, so a cell's rank stands for its confidence.
    ranks = jnp.arange(_FINE_CELLS, dtype=total.dtype)
    cells, means = Forecasts(ranks, ranks, fine_weights), bins.bin_means(fine_gaps, fine_weights)
    quantiles = bins.sorted_quantiles(ranks, fine_weights, num_bins)
    metrics = dict(zip(table.SCORES, sums / total, strict=True)) | table.calibration_errors(
        {
            "equal_width": [weights, gaps],
            "equal_mass": bins.tally(cells, "equal_mass", num_bins, means, quantiles=quantiles),
            "grid": [total, on_grid],
        }
    )
    valid = ~jnp.isnan(metrics["nll"])
    n = jnp.where(state._rows.value(total.dtype) < 2.0**31, state._rows.value(jnp.int32), INT32.max)
    return validity.poison(metrics, valid) | {"n": n}, valid


def _fine_cell(confidence: jax.Array) -> jax.Array:
    confidence = arguments.widen(confidence)
    distance = jnp.minimum(confidence, 1 - confidence).astype(jnp.float32)
    # The bits of a positive float rise with it: exponent, then mantissa.
    shift, half = 23 - _MANTISSA_BITS, _FINE_CELLS // 2
    rank = jax.lax.bitcast_convert_type(distance, jnp.int32) >> shift
    rank = jnp.clip(rank - (int(np.float32(0.5).view(np.int32)) >> shift) + half, 0, half - 1)
    return jnp.where(confidence <= 0.5, rank, _FINE_CELLS - 1 - rank)


def _num_bins(state: MetricState) -> int:
    return (len(state._totals.high) - bins.GRID_CELLS - 1 - len(table.SCORES)) // 2 - _FINE_CELLS


def _parts(state: MetricState) -> list[jax.Array]:
    """The weights of the bins and of the fine cells; their residuals; the grid's; the scores."""
    lengths = [_num_bins(state), _FINE_CELLS] * 2 + [bins.GRID_CELLS + 1]
    return jnp.split(state._totals.value(), np.cumsum(lengths))


def _require_state(name: str, state: MetricState) -> None:
    if not isinstance(state, MetricState):
        raise TypeError(f"{name} must come from init_metrics, not be a {type(state).__name__}")
    if state._totals.high.ndim > 1:
        raise ValueError(f"{name} is a stack of states; merge them, or psum them on the devices")

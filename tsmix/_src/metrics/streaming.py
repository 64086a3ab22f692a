"""Metrics over a stream of batches, in a state of constant size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.batches import block_rows, equal_blocks, prepare_view
from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import INT32, ArrayLike
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import pick
from tsmix._src.metrics import bins, smooth, table
from tsmix._src.metrics.accumulators import Count, Total
from tsmix._src.metrics.forecasts import Forecasts, top_label_forecasts
from tsmix._src.rowwise import map_rows, row_sums
from tsmix._src.sharding import kernel

# The histogram behind the adaptive error: for each half of [0, 1], 1,024 cells in each of 16
# octaves of the distance to the nearer end, since confidences crowd there.
_MANTISSA_BITS, _OCTAVES = 10, 16
_FINE_CELLS = 2 * _OCTAVES * 2**_MANTISSA_BITS
_BLOCK_VALUES = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MetricState:
    """Running sums, a pytree of about 600 kB. Its layout is private.

    States add up: with `merge_metrics`, or across devices with `jax.lax.psum(state, axis_name)`.
    """

    # One vector each, which halves the time to compile. `_parts` names their stretches.
    _counts: Count
    _totals: Total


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
    counts: Any = [np.zeros(cells, np.int32) for _ in Count._fields]
    size = cells + smooth.GRID_CELLS + 1 + len(table.SCORES)
    totals: Any = [np.zeros(size) for _ in Total._fields]
    return jax.device_put(MetricState(Count(*counts), Total(*totals)))


def update_metrics(
    state: MetricState, logits: ArrayLike, labels: ArrayLike, *, mask: ArrayLike | None = None
) -> MetricState:
    """Adds a batch, without waiting for the device. A bad value makes the state NaN for good.

    Batches of different lengths share one compiled program, unless they are traced or sharded.

    Args:
      state: From `init_metrics`, or from an earlier update.
      logits, labels, mask: As for `accuracy`.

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
    examples = prepare_view(logits, labels, mask)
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
        metrics["n"] = np.int64(state._counts.exact()[: _num_bins(state)].sum())
        if metrics["n"] == 0:
            raise ValueError("no example is left: state saw no row that its mask kept")
        if not valid:
            raise ValueError(
                "state saw a bad value (NaN, +inf, a row of all -inf, or a bad label); "
                "negative_log_likelihood on each batch names the row, and mask leaves it out"
            )
    return metrics


@kernel()
def _update(state: MetricState, examples: Examples) -> MetricState:
    rows = examples.rows()
    arrays = rows.scores, rows.labels
    small = jax.export.is_symbolic_dim(rows.scores.size) or rows.scores.size <= _BLOCK_VALUES
    (confidence, outcome), scores = _of_rows(*arrays) if small else map_rows(_of_rows, *arrays)
    forecasts, kept = Forecasts(confidence, outcome, rows.weights), rows.weights > 0
    valid = validity.valid_labels(rows.labels, rows.num_classes).all()
    sums = jnp.where(kept[None], jnp.stack([scores[key] for key in table.SCORES]), 0).sum(1)

    # Each row counts once in a bin, and once in a fine cell.
    num_bins = _num_bins(state)
    index = bins.equal_width_index(confidence, num_bins), num_bins + _fine_cell(confidence)
    cells, weights, residuals = (
        jnp.stack(pair, axis=1).ravel()
        for pair in (index, (rows.weights,) * 2, (forecasts.residual,) * 2)
    )
    size = num_bins + _FINE_CELLS
    counts = jax.ops.segment_sum((weights > 0).astype(jnp.int32), cells, size)
    totals = (
        bins.bin_sums(cells, size, weights, residuals)[1],
        *smooth.spread_on_grid(forecasts, forecasts.residual),
        validity.poison(sums, valid).astype(weights.dtype),
    )
    return _merge(state, MetricState(Count.of(counts), Total.of(jnp.concatenate(totals))))


def _of_rows(logits: jax.Array, labels: jax.Array) -> tuple:
    """Each row's forecast and scores."""
    scores = table.row_scores(logits, labels)
    if arguments.is_floating(labels):
        return top_label_forecasts("logits", logits, labels), scores
    # The same from one softmax, in half the time over a vocabulary. XLA drops what is not used.
    logits, label = arguments.widen(logits), labels.astype(jnp.int32)[:, None]
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    top, own = logits.max(-1, keepdims=True), pick(logits, labels)[:, None]
    masses = jnp.exp(logits - top)
    beats = jnp.where(classes < label, logits >= own, logits > own).astype(logits.dtype)
    norm, squares, rivals = row_sums(masses, jnp.where(classes == label, 0, masses**2), beats)
    nll, correct = jnp.log(norm) + (top - own)[:, 0], (rivals == 0).astype(logits.dtype)
    brier = squares / norm**2 + jnp.expm1(-nll) ** 2
    scores |= {"accuracy": correct, "nll": nll, "kl": nll, "brier": brier}
    return (1 / norm, correct), scores


@jax.jit
def _merge(a: MetricState, b: MetricState) -> MetricState:
    return MetricState(a._counts.plus(b._counts), a._totals.plus(b._totals))


@kernel()
def _compute(state: MetricState) -> tuple[dict[str, Any], jax.Array]:
    totals = _parts(state, state._totals.value())
    counts = _parts(state, state._counts.value(totals["bins"].dtype))
    size = counts["bins"].sum()

    # To equal-mass bins only the order matters, so a cell's rank stands for its confidence.
    ranks, num_bins = jnp.arange(_FINE_CELLS, dtype=size.dtype), _num_bins(state)
    cells = Forecasts(ranks, ranks, counts["fine"])
    gaps = bins.bin_means(totals["fine"], cells.weights)
    quantiles = bins.sorted_quantiles(ranks, cells.weights, num_bins)
    scores = dict(zip(table.SCORES, totals["scores"] / size, strict=True))
    metrics = scores | table.calibration_errors(
        {
            "equal_width": [counts["bins"], totals["bins"]],
            "equal_mass": bins.tally(cells, "equal_mass", num_bins, gaps, quantiles=quantiles),
            "grid": [size, totals["smooth"]],
        }
    )
    valid = ~jnp.isnan(metrics["nll"])
    exact = _parts(state, state._counts.value(jnp.int32))["bins"].sum()
    n = jnp.where(size < 2.0**31, exact, INT32.max)
    return validity.poison(metrics, valid) | {"n": n}, valid


def _fine_cell(confidence: jax.Array) -> jax.Array:
    distance = jnp.minimum(confidence, 1 - confidence).astype(jnp.float32)
    # The bits of a positive float rise with it: exponent, then mantissa.
    shift, half = 23 - _MANTISSA_BITS, _FINE_CELLS // 2
    rank = jax.lax.bitcast_convert_type(distance, jnp.int32) >> shift
    rank = jnp.clip(rank - (int(np.float32(0.5).view(np.int32)) >> shift) + half, 0, half - 1)
    return jnp.where(confidence <= 0.5, rank, _FINE_CELLS - 1 - rank)


def _num_bins(state: MetricState) -> int:
    return len(state._counts.high) - _FINE_CELLS


def _parts(state: MetricState, vector: jax.Array) -> dict[str, jax.Array]:
    """The counts have only the first two."""
    ends = np.cumsum([0, _num_bins(state), _FINE_CELLS, smooth.GRID_CELLS + 1, len(table.SCORES)])
    names = "bins", "fine", "smooth", "scores"
    return {name: vector[ends[i] : ends[i + 1]] for i, name in enumerate(names)}


def _require_state(name: str, state: MetricState) -> None:
    if not isinstance(state, MetricState):
        raise TypeError(f"{name} must come from init_metrics, not be a {type(state).__name__}")
    if state._totals.high.ndim > 1:
        raise ValueError(f"{name} is a stack of states; merge them, or psum them on the devices")

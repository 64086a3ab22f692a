"""Metrics over a stream of batches, in a state of constant size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import INT32, ArrayLike
from tsmix._src.checks.examples import Examples, prepare
from tsmix._src.metrics import bins, smooth, table
from tsmix._src.metrics.accumulators import Count, Total
from tsmix._src.metrics.forecasts import Forecasts, top_label_forecasts
from tsmix._src.rowwise import map_rows
from tsmix._src.sharding import kernel

# The histogram behind the adaptive error: for each half of [0, 1], 1,024 cells in each of 16
# octaves of the distance to the nearer end, since confidences crowd there.
_MANTISSA_BITS, _OCTAVES = 10, 16
_FINE_CELLS = 2 * _OCTAVES * 2**_MANTISSA_BITS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MetricState:
    """Running sums, a pytree of about 600 kB. Its layout is private.

    States add up: with `merge_metrics`, or across devices with `jax.lax.psum(state, axis_name)`.
    """

    _counts: dict[str, Count]
    _totals: dict[str, Total]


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
    sizes = {"bins": arguments.require_int("num_bins", num_bins, 1), "fine": _FINE_CELLS}
    shapes: dict[str, tuple[int, ...]] = {name: (size,) for name, size in sizes.items()}
    counts = {name: Count.of(jnp.zeros(shape, jnp.int32)) for name, shape in shapes.items()}
    shapes |= {"smooth": (smooth.GRID_CELLS + 1,)} | dict.fromkeys(table.SCORES, ())
    return MetricState(counts, {name: Total.of(jnp.zeros(shape)) for name, shape in shapes.items()})


def update_metrics(
    state: MetricState, logits: ArrayLike, labels: ArrayLike, *, mask: ArrayLike | None = None
) -> MetricState:
    """Adds a batch, without waiting for the device. A bad value makes the state NaN for good.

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
    return _update(state, prepare(logits, labels, mask))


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
        metrics["n"] = np.int64(state._counts["bins"].exact().sum())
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

    def of_rows(*block: jax.Array) -> tuple:
        return top_label_forecasts("logits", *block), table.row_scores(*block)

    (confidence, outcome), scores = map_rows(of_rows, rows.scores, rows.labels)
    forecasts, kept = Forecasts(confidence, outcome, rows.weights), rows.weights > 0
    valid = validity.valid_labels(rows.labels, rows.num_classes).all()
    totals = {key: jnp.where(kept, values, 0).sum() for key, values in scores.items()}
    totals = validity.poison(totals, valid)
    (totals["smooth"],) = smooth.spread_on_grid(forecasts, forecasts.residual)

    counts = {}
    for name, index in (
        ("bins", bins.equal_width_index(forecasts.confidence, _num_bins(state))),
        ("fine", _fine_cell(forecasts.confidence)),
    ):
        size = len(state._totals[name].high)
        counts[name] = Count.of(jax.ops.segment_sum(kept.astype(jnp.int32), index, size))
        totals[name] = bins.bin_sums(index, size, rows.weights, forecasts.residual)[1]
    return _merge(state, MetricState(counts, {k: Total.of(v) for k, v in totals.items()}))


@jax.jit
def _merge(a: MetricState, b: MetricState) -> MetricState:
    return MetricState(
        {name: count.plus(b._counts[name]) for name, count in a._counts.items()},
        {name: total.plus(b._totals[name]) for name, total in a._totals.items()},
    )


@kernel()
def _compute(state: MetricState) -> tuple[dict[str, Any], jax.Array]:
    totals = {name: total.value() for name, total in state._totals.items()}
    counts = {name: count.value(totals[name].dtype) for name, count in state._counts.items()}
    size = counts["bins"].sum()

    # To equal-mass bins only the order matters, so a cell's rank stands for its confidence.
    ranks, num_bins = jnp.arange(_FINE_CELLS, dtype=size.dtype), _num_bins(state)
    cells = Forecasts(ranks, ranks, counts["fine"])
    gaps = bins.bin_means(totals["fine"], cells.weights)
    quantiles = bins.sorted_quantiles(ranks, cells.weights, num_bins)
    metrics = {key: totals[key] / size for key in table.SCORES} | table.calibration_errors(
        {
            "equal_width": [counts["bins"], totals["bins"]],
            "equal_mass": bins.tally(cells, "equal_mass", num_bins, gaps, quantiles=quantiles),
            "grid": [size, totals["smooth"]],
        }
    )
    valid = ~jnp.isnan(metrics["nll"])
    n = jnp.where(size < 2.0**31, state._counts["bins"].value(jnp.int32).sum(), INT32.max)
    return validity.poison(metrics, valid) | {"n": n}, valid


def _fine_cell(confidence: jax.Array) -> jax.Array:
    distance = jnp.minimum(confidence, 1 - confidence).astype(jnp.float32)
    # The bits of a positive float rise with it: exponent, then mantissa.
    shift, half = 23 - _MANTISSA_BITS, _FINE_CELLS // 2
    rank = jax.lax.bitcast_convert_type(distance, jnp.int32) >> shift
    rank = jnp.clip(rank - (int(np.float32(0.5).view(np.int32)) >> shift) + half, 0, half - 1)
    return jnp.where(confidence <= 0.5, rank, _FINE_CELLS - 1 - rank)


def _num_bins(state: MetricState) -> int:
    return len(state._totals["bins"].high)


def _require_state(name: str, state: MetricState) -> None:
    if not isinstance(state, MetricState):
        raise TypeError(f"{name} must come from init_metrics, not be a {type(state).__name__}")
    if state._totals["nll"].high.ndim:
        raise ValueError(f"{name} is a stack of states; merge them, or psum them on the devices")

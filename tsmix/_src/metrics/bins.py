"""Bins of forecasts, of equal width or of equal mass. A bin is `(lo, hi]`; the first includes 0."""

import dataclasses
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, Predictions
from tsmix._src.checks.faults import checked
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts, prepare_forecasts
from tsmix._src.metrics.smooth import spread_on_grid
from tsmix._src.padding import padded
from tsmix._src.rowwise import bucket_sums
from tsmix._src.sharding import kernel

Binning: TypeAlias = Literal["equal_width", "equal_mass"]
# The grid is the smooth error's.
Partition: TypeAlias = Literal[Binning, "grid"]
PARTITIONS: tuple[Partition, ...] = get_args(Partition)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReliabilityBins:
    """The result of `reliability_bins`. Classwise, each array has a leading class axis.

    Attributes:
      edges: `[B + 1]`, from 0 to 1.
      count: `[B]`, the rows in each bin, or their total weight.
      confidence: `[B]`, the mean forecast; NaN in an empty bin.
      accuracy: `[B]`, how often the event happened; NaN in an empty bin.
    """

    edges: jax.Array
    count: jax.Array
    confidence: jax.Array
    accuracy: jax.Array


def reliability_bins(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
    binning: Binning = "equal_width",
) -> ReliabilityBins:
    """The numbers of a reliability diagram.

    Args:
      logits, labels, mask, weights, num_bins, mode: As for `expected_calibration_error`.
      binning: `"equal_width"`, or `"equal_mass"` for the adaptive error's bins.

    Returns:
      A `ReliabilityBins`, which `tsmix.plot.reliability_diagram` draws.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> bins = tsmix.reliability_bins(tsmix.Confidences([0.75, 0.75]), [1, 0], num_bins=2)
      >>> bins.count.tolist(), bins.accuracy.tolist()
      ([0.0, 2.0], [nan, 0.5])
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    check_binning(num_bins, binning)
    return checked(_reliability_bins(padded(examples), num_bins, mode, binning), examples)


def check_binning(num_bins: int, binning: Binning) -> None:
    arguments.require_int("num_bins", num_bins, 1)
    arguments.require_choice("binning", binning, get_args(Binning))


@kernel(static_argnums=(1, 2, 3))
def _reliability_bins(
    examples: Examples, num_bins: int, mode: Mode, binning: Binning
) -> tuple[ReliabilityBins, jax.Array]:
    def summarise(forecasts: Forecasts) -> ReliabilityBins:
        confidence = arguments.widen(forecasts.confidence)
        edges, index = _assign_bins(forecasts, num_bins, binning)
        count, *sums = bin_sums(index, num_bins, forecasts.weights, confidence, forecasts.outcome)
        means = [jnp.where(count > 0, bin_means(total, count), jnp.nan) for total in sums]
        return ReliabilityBins(edges, count, *means)

    return map_forecasts(summarise, examples.rows(), mode)


def tally(
    forecasts: Forecasts,
    partition: Partition,
    num_bins: int,
    *columns: jax.Array,
    quantiles: jax.Array | None = None,
) -> list[jax.Array]:
    """Each bin's weight (on the grid, only their total), then its weighted sum of each column.

    Tallies of parts of a sample add up, if equal-mass bins get the whole sample's `quantiles`.
    """
    if partition == "grid":
        return [forecasts.weights.sum(), *spread_on_grid(forecasts, *columns)]
    _, index = _assign_bins(forecasts, num_bins, partition, quantiles)
    return bin_sums(index, num_bins, forecasts.weights, *columns)


def _assign_bins(
    forecasts: Forecasts, num_bins: int, binning: Binning, quantiles: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The edges, and each row's bin."""
    confidence, _, weights = jax.lax.stop_gradient(forecasts)
    if binning == "equal_width":
        edges = jnp.asarray(np.arange(num_bins + 1) / num_bins, arguments.wide_dtype(confidence))
        return edges, equal_width_index(confidence, num_bins)
    confidence = arguments.widen(confidence)
    if quantiles is None:
        ordered, weights = jax.lax.sort((confidence, weights), num_keys=1)
        quantiles = sorted_quantiles(ordered, weights, num_bins)
    index = jnp.searchsorted(quantiles, confidence, method="scan_unrolled")
    return jnp.pad(quantiles, 1, constant_values=(0, 1)), index.astype(jnp.int32)


def sorted_quantiles(ordered: jax.Array, weights: jax.Array, num_bins: int) -> jax.Array:
    """For j from 1 to B - 1, the first value at which j / B of the weight is reached."""
    reached = jnp.cumsum(weights)
    levels = quantile_levels(num_bins, 4 * float(jnp.finfo(reached.dtype).eps))
    targets = jnp.asarray(levels, reached.dtype) * reached[-1]
    if jax.export.is_symbolic_dim(reached.size):  # which `searchsorted` refuses
        return ordered[(reached[None] < targets[:, None]).sum(1)]
    return ordered[jnp.searchsorted(reached, targets)]


def quantile_levels(num_bins: int, slack: float) -> np.ndarray:
    """The `slack` keeps rounding from moving an edge that falls exactly between two rows."""
    return np.arange(1, num_bins) / num_bins * (1 - slack)


def equal_width_index(confidence: jax.Array, num_bins: int) -> jax.Array:
    # Edges rounded as the values were, so that 0.7 lies on the edge 7/10 in every dtype.
    edges = arguments.widen(jnp.asarray(np.arange(num_bins + 1) / num_bins, confidence.dtype))
    values = arguments.widen(confidence)
    nearest = jnp.clip(jnp.round(values * num_bins).astype(jnp.int32), 0, num_bins)
    return jnp.clip(jnp.where(values > edges[nearest], nearest, nearest - 1), 0, num_bins - 1)


def bin_sums(
    index: jax.Array, num_bins: int, weights: jax.Array, *columns: jax.Array
) -> list[jax.Array]:
    """Each bin's weight, then its weighted sum of each column of values within ±1."""
    values = jnp.stack([weights, *(weights * column for column in columns)], axis=1)
    return list(bucket_sums(index, values, num_bins, weights.max()).T)


def bin_means(total: jax.Array, count: jax.Array) -> jax.Array:
    """Zero in an empty bin."""
    return total / jnp.where(count > 0, count, 1)

"""Sums of forecasts in bins of equal width or of equal mass, and on the smooth error's grid.

A bin is `(lo, hi]`, and the first includes 0.

The smooth ECE (Błasiok & Nakkiran, arXiv 2309.12236) smooths the residuals with a Gaussian kernel
reflected at 0 and 1. They are first spread on a fine grid. Mirrored, that grid is periodic, and the
kernel is a product in its Fourier transform.
"""

from typing import Literal, TypeAlias, get_args

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.metrics.forecasts import Forecasts

Binning: TypeAlias = Literal["equal_width", "equal_mass"]
Partition: TypeAlias = Literal[Binning, "grid"]
PARTITIONS: tuple[Partition, ...] = get_args(Partition)

GRID_CELLS = 4096
MIN_BANDWIDTH = 1.5 / GRID_CELLS  # a kernel narrower than a cell would ring
_BISECTIONS = 16


def tally(
    forecasts: Forecasts,
    partition: Partition,
    num_bins: int,
    *columns: Array,
    quantiles: Array | None = None,
) -> list[Array]:
    """Each bin's weight (on the grid, only their total), then its weighted sum of each column.

    Tallies of parts of a sample add up, if equal-mass bins get the whole sample's `quantiles`.
    """
    if partition == "grid":
        return [forecasts.weights.sum(), *spread_on_grid(forecasts, *columns)]
    _, index = assign_bins(forecasts, num_bins, partition, quantiles)
    return bin_sums(index, num_bins, forecasts.weights, *columns)


def assign_bins(
    forecasts: Forecasts, num_bins: int, binning: Binning, quantiles: Array | None = None
) -> tuple[Array, Array]:
    """The edges, and each row's bin."""
    xp = arrays_of(*forecasts)
    confidence, _, weights = xp.stop_gradient(forecasts)
    if binning == "equal_width":
        edges = xp.asarray(np.arange(num_bins + 1) / num_bins, arguments.wide_dtype(confidence))
        return edges, equal_width_index(confidence, num_bins)
    confidence = arguments.widen(confidence)
    if quantiles is None:
        quantiles = sorted_quantiles(*xp.sort_by(confidence, weights), num_bins)
    first, last = xp.zeros(1, quantiles.dtype), xp.ones(1, quantiles.dtype)
    return xp.concat([first, quantiles, last]), xp.as_index(xp.searchsorted(quantiles, confidence))


def sorted_quantiles(ordered: Array, weights: Array, num_bins: int) -> Array:
    """For j from 1 to B - 1, the first value at which j / B of the weight is reached."""
    xp = arrays_of(ordered, weights)
    reached = xp.running_sum(weights)
    levels = quantile_levels(num_bins, 4 * float(np.finfo(weights.dtype).eps))
    places = xp.searchsorted(reached, xp.asarray(levels, reached.dtype) * reached[-1])
    return xp.take(ordered, places, mode="clip")


def quantile_levels(num_bins: int, slack: float) -> np.ndarray:
    """The `slack` keeps rounding from moving an edge that falls exactly between two rows."""
    return np.arange(1, num_bins) / num_bins * (1 - slack)


def equal_width_index(confidence: Array, num_bins: int) -> Array:
    xp, values = arrays_of(confidence), arguments.widen(confidence)
    # Edges rounded as the values were, so that 0.7 lies on the edge 7/10 in every dtype.
    edges = arguments.widen(xp.asarray(np.arange(num_bins + 1) / num_bins, confidence.dtype))
    nearest = xp.as_index(xp.round(values * num_bins))
    is_below = values <= xp.take(edges, nearest, mode="clip")
    return xp.clip(nearest - xp.as_index(is_below), 0, num_bins - 1)


def bin_sums(index: Array, num_bins: int, weights: Array, *columns: Array) -> list[Array]:
    """Each bin's weight, then its weighted sum of each column of values within ±1."""
    values = [weights, *(weights * column for column in columns)]
    return arrays_of(index, weights).bucket_sums(index, values, num_bins, weights.max())


def bin_means(total: Array, count: Array) -> Array:
    """Zero in an empty bin."""
    return total / arrays_of(count).where(count > 0, count, 1)


def spread_on_grid(forecasts: Forecasts, *columns: Array) -> list[Array]:
    """Shares each row's weighted values between the two grid nodes around its confidence."""
    xp, weights = arrays_of(*forecasts), forecasts.weights
    position = arguments.widen(forecasts.confidence) * GRID_CELLS
    cell = xp.clip(xp.as_index(position), 0, GRID_CELLS - 1)
    values, way = [weights * x for x in columns], position - xp.astype(cell, position.dtype)
    sums = xp.bucket_sums(cell, values + [x * way for x in values], GRID_CELLS, weights.max())
    zero = xp.zeros(1, sums[0].dtype)
    return [
        xp.concat([whole - upper, zero]) + xp.concat([zero, upper])
        for whole, upper in zip(sums, sums[len(values) :], strict=False)
    ]


class Smoother:
    """Masses on the grid, ready to be smoothed at any bandwidth."""

    def __init__(self, masses: Array) -> None:
        self.xp = xp = arrays_of(masses)
        mirrored = xp.concat([2 * masses[:1], masses[1:-1], 2 * masses[-1:], masses[-2:0:-1]])
        self._spectrum = xp.fft.rfft(mirrored * GRID_CELLS)
        self._frequencies = np.pi * xp.arange(GRID_CELLS + 1, dtype=masses.dtype)

    def density(self, bandwidth: Array, *, derivative: bool = False) -> Array:
        """At the grid's nodes; or its derivative in the logarithm of the bandwidth."""
        xp = self.xp
        squares = (self._frequencies * xp.astype(bandwidth, self._frequencies.dtype)) ** 2
        damping = xp.exp(-0.5 * xp.minimum(squares, 100))
        damping = -squares * damping if derivative else damping
        smoothed = xp.fft.irfft(self._spectrum * xp.astype(damping, self._spectrum.dtype))
        return smoothed[: GRID_CELLS + 1]

    def error(self, bandwidth: Array) -> Array:
        return _integral(abs(self.density(self.xp.maximum(bandwidth, MIN_BANDWIDTH))))


def self_consistent_error(residuals: Array) -> Array:
    """The error at the bandwidth that equals it. It falls as the bandwidth grows, so bisect."""
    xp = arrays_of(residuals)
    fixed = Smoother(xp.stop_gradient(residuals))

    def halve(state: tuple[Array, Array], _: Array) -> tuple[tuple[Array, Array], None]:
        low, step = state
        return (xp.where(fixed.error(low + step) > low + step, low + step, low), step / 2), None

    zero = xp.zeros((), residuals.dtype)
    (bandwidth, _), _ = xp.scan(halve, (zero, zero + 0.5), _BISECTIONS, like=residuals)
    # A Newton step finishes it, and gives the derivative of the fixed point.
    slope = _integral(xp.sign(fixed.density(bandwidth)) * fixed.density(bandwidth, derivative=True))
    slope = xp.where(bandwidth > MIN_BANDWIDTH, xp.minimum(slope / bandwidth, 0), 0)
    return bandwidth + (Smoother(residuals).error(bandwidth) - bandwidth) / (1 - slope)


def _integral(values: Array) -> Array:
    return (values.sum() - (values[0] + values[-1]) / 2) / GRID_CELLS

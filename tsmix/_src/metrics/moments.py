"""Weighted sums of a whole sample in float64, from which its metrics and their intervals follow.

Each row is one independent observation, whatever its weight, so their scale does not matter.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.metrics.bins import PARTITIONS, Partition, quantile_levels, tally
from tsmix._src.metrics.forecasts import Forecasts

# Blocks are padded to one of two sizes, so that samples share their compiled program.
_SMALL_BLOCK, _LARGE_BLOCK = 2**11, 2**15


@dataclasses.dataclass(frozen=True)
class Moments:
    """Sums over rows of weights w and values x: scalars, or one for each bin."""

    weight: np.ndarray  # w
    total: np.ndarray  # w x
    weight_squares: np.ndarray  # w²
    products: np.ndarray  # w² x
    squares: np.ndarray  # w² x²

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.weight

    @property
    def rows(self) -> np.ndarray:
        """As many rows of equal weight would be as precise (Kish)."""
        return self.weight**2 / self.weight_squares

    @property
    def variance(self) -> np.ndarray:
        """Of the mean."""
        spread = self.squares - self.mean * (2 * self.products - self.mean * self.weight_squares)
        return np.maximum(spread, 0) / self.weight**2


@dataclasses.dataclass(frozen=True)
class GapMoments(Moments):
    """The moments of confidence minus outcome, x = c - o, in each bin."""

    confidence: np.ndarray  # w c
    by_chance: np.ndarray  # w² (c (1 - c) - o (1 - o)): the variance of `total`, if calibrated

    def filled(self) -> "GapMoments":
        return GapMoments(*(sums[self.weight_squares > 0] for sums in vars(self).values()))


def row_moments(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fields of `Moments`. A row of weight 0 counts for nothing, even if it is infinite."""
    terms = weights * np.where(weights > 0, values, 0)
    return np.array([weights.sum(), terms.sum(), weights @ weights, weights @ terms, terms @ terms])


def gap_moments(
    confidence: np.ndarray, outcome: np.ndarray, weights: np.ndarray | None, num_bins: int
) -> dict[Partition, GapMoments]:
    """No weight may exceed 1. It needs x64."""
    # NumPy finds the quantiles several times as fast as XLA sorts.
    levels = quantile_levels(num_bins, 1e-12)
    quantiles = np.quantile(confidence, levels, method="inverted_cdf", weights=weights)
    size = _SMALL_BLOCK if len(confidence) < _LARGE_BLOCK else _LARGE_BLOCK
    sums: list[Any] = [0] * len(PARTITIONS)
    for start in range(0, len(confidence), size):
        rows = slice(start, start + size)
        shares = np.ones(len(outcome[rows])) if weights is None else weights[rows]
        columns = confidence[rows], outcome[rows].astype(float), shares
        block = Forecasts._make(np.pad(column, (0, size - len(column))) for column in columns)
        sums = list(map(np.add, sums, jax.device_get(_block_moments(block, quantiles))))
    return {name: GapMoments(*part) for name, part in zip(PARTITIONS, sums, strict=True)}


@jax.jit
def _block_moments(forecasts: Forecasts, quantiles: jax.Array) -> list[jax.Array]:
    c, o, w = (column.astype(float) for column in forecasts)
    x = c - o
    columns = jnp.ones_like(x), x, w, w * x, w * x**2, c, w * (c * (1 - c) - o * (1 - o))
    sums = functools.partial(tally, forecasts, quantiles=quantiles)
    return [jnp.stack(sums(name, len(quantiles) + 1, *columns)[1:]) for name in PARTITIONS]

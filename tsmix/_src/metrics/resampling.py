"""The calibration errors of many resamples, at a cost that barely grows with the rows.

The sums are taken on the host: compiling the one-call metrics would take longer than all of this.
"""

import dataclasses

import jax
import numpy as np

from tsmix._src.blocks import row_blocks
from tsmix._src.metrics import smooth, table

ERRORS = ("ece", "adaptive_ce", "average_ce", "maximum_ce", "smooth_ce")
_DIVISIONS, _OUTCOME_LEVELS = 1024, 9


@dataclasses.dataclass(frozen=True)
class Cells:
    """Like rows, merged, by rising confidence.

    No cell crosses a bin's edge, so the binned errors stay exact. Resampling the cells by their
    counts is resampling the rows.
    """

    confidence: np.ndarray
    outcome: np.ndarray
    count: np.ndarray
    num_bins: int

    @property
    def equal_width_index(self) -> np.ndarray:
        return np.searchsorted(np.arange(1, self.num_bins) / self.num_bins, self.confidence)


def merge_rows(confidence: np.ndarray, outcome: np.ndarray, num_bins: int, eps: float) -> Cells:
    """Changes the float64 `confidence` in place. `eps` is the precision that it was stored in."""
    edges, count = np.arange(num_bins + 1) / num_bins, len(confidence)
    for rows in row_blocks(confidence):  # a float32 0.6 lies on the edge 6/10
        nearest = edges[np.rint(confidence[rows] * num_bins).astype(int)]
        on_edge = np.abs(confidence[rows] - nearest) <= nearest * eps / 2
        confidence[rows][on_edge] = nearest[on_edge]
    ranks = [_ranks(count, parts) - 1 for parts in (num_bins, _DIVISIONS)]
    quantiles = np.sort(confidence)[np.concatenate(ranks)]
    bounds = np.unique(np.concatenate([edges, np.arange(_DIVISIONS) / _DIVISIONS, quantiles]))

    sums = np.zeros((3, len(bounds) * _OUTCOME_LEVELS))
    for rows in row_blocks(confidence):
        level = np.rint(outcome[rows] * (_OUTCOME_LEVELS - 1)).astype(int)
        index = np.searchsorted(bounds, confidence[rows]) * _OUTCOME_LEVELS + level
        for total, values in zip(sums, (None, confidence[rows], outcome[rows]), strict=True):
            total += np.bincount(index, values, len(total))
    counts, confidences, outcomes = sums.reshape(3, len(bounds), _OUTCOME_LEVELS)
    means = confidences.sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
    means = np.clip(means, np.append(0, np.nextafter(bounds[:-1], 1)), bounds)
    used = np.nonzero(counts)
    return Cells(means[used[0]], outcomes[used] / counts[used], counts[used].astype(int), num_bins)


def calibration_errors(cells: Cells, counts: np.ndarray) -> np.ndarray:
    """`[R, 5]`, in the order of `ERRORS`, for `[R, cells]` counts. It needs x64."""
    confidence, num_bins, nodes = cells.confidence, cells.num_bins, smooth.GRID_CELLS + 1
    by_width, position = cells.equal_width_index, confidence * smooth.GRID_CELLS
    node = np.minimum(position.astype(int), nodes - 2)

    def sums(count: np.ndarray) -> tuple[np.ndarray, ...]:
        residual = count * (confidence - cells.outcome)
        inner = confidence[np.searchsorted(count.cumsum(), _ranks(count.sum(), num_bins))]
        upper = residual * (position - node)
        return (
            np.bincount(by_width, count, num_bins),
            np.bincount(by_width, residual, num_bins),
            np.bincount(np.searchsorted(inner, confidence), residual, num_bins),
            np.bincount(node, residual - upper, nodes) + np.bincount(node + 1, upper, nodes),
        )

    return np.asarray(_summarise(*map(np.stack, zip(*map(sums, counts), strict=True))))


def eces_by_chance(cells: Cells, random: np.random.Generator, num_draws: int) -> np.ndarray:
    """The ECE when each outcome is drawn from its own confidence."""
    hits = random.binomial(cells.count, cells.confidence, (num_draws, len(cells.count)))
    index, expected = cells.equal_width_index, cells.count * cells.confidence
    return (
        np.array([np.abs(np.bincount(index, expected - x)).sum() for x in hits]) / cells.count.sum()
    )


def _ranks(count: int, parts: int) -> np.ndarray:
    """For each inner quantile, how many rows lie at or below it."""
    return -(-np.arange(1, parts) * count // parts)


@jax.jit
@jax.vmap
def _summarise(
    count: jax.Array, by_width: jax.Array, by_mass: jax.Array, on_grid: jax.Array
) -> jax.Array:
    tallies = {"equal_width": by_width, "equal_mass": by_mass, "grid": on_grid}
    errors = table.calibration_errors({key: [count, x] for key, x in tallies.items()})
    return jax.numpy.stack([errors[key] for key in ERRORS])

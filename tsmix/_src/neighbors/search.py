"""Each row's nearest other rows: exact, in float64, and without a matrix of all distances."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import KDTree

_TREE_DIMENSIONS = 8  # with more, a tree is slower than comparing every pair
_BLOCK_ROWS = 1024
_BLOCK_VALUES = 2**23


def nearest_rows(name: str, arrays: Sequence[Any], count: int) -> np.ndarray:
    """`[N, count]`, nearest first. A point is a row of each of `arrays`, flattened and joined."""
    dimensions = sum(math.prod(array.shape[1:]) for array in arrays)
    if dimensions == 0:
        raise ValueError(f"{name} has rows without values, so they have no distances")
    if dimensions <= _TREE_DIMENSIONS:
        return _by_tree(_points(name, arrays, slice(0, None)), count)
    return _by_blocks(name, arrays, count, max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // dimensions)))


def _points(name: str, arrays: Sequence[Any], rows: slice) -> np.ndarray:
    parts = [np.asarray(array[rows], np.float64) for array in arrays]
    points = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
    if (bad := np.flatnonzero(~(np.abs(points).max(1) < 1e150))).size:  # whose square is finite
        raise ValueError(
            f"{name} must be finite and below 1e150, but row {rows.start + bad[0]} is not; "
            "drop that row, or fill it in"
        )
    return points


def _by_tree(points: np.ndarray, count: int) -> np.ndarray:
    _, found = KDTree(points).query(points, count + 1, workers=-1)
    # Among copies of a point, the row itself need not come first, nor be found at all.
    itself = found == np.arange(len(points))[:, None]
    itself[:, -1] |= ~itself.any(1)
    return found[~itself].reshape(-1, count).astype(np.int32)


def _by_blocks(name: str, arrays: Sequence[Any], count: int, size: int) -> np.ndarray:
    total = arrays[0].shape[0]
    blocks = [slice(start, min(start + size, total)) for start in range(0, total, size)]
    nearest, distances = np.zeros((total, count), np.int32), np.full((total, count), np.inf)
    # Far from the origin, |a|² + |b|² - 2ab would cancel.
    centre = np.median(_points(name, arrays, blocks[0]), axis=0)

    def keep_nearest(rows: slice, others: slice, squares: np.ndarray) -> None:
        known = np.concatenate([distances[rows], squares], axis=1)
        places = np.argpartition(known, count - 1, axis=1)[:, :count]
        old = np.take_along_axis(nearest[rows], np.minimum(places, count - 1), 1)
        nearest[rows] = np.where(places < count, old, others.start + places - count)
        distances[rows] = np.take_along_axis(known, places, 1)

    for index, rows in enumerate(blocks):
        first = _points(name, arrays, rows) - centre
        for others in blocks[index:]:
            second = _points(name, arrays, others) - centre
            squares = -2 * first @ second.T
            squares += np.vecdot(first, first)[:, None]
            squares += np.vecdot(second, second)
            if others == rows:
                np.fill_diagonal(squares, np.inf)
            else:
                keep_nearest(others, rows, squares.T)
            keep_nearest(rows, others, squares)
    return np.take_along_axis(nearest, np.lexsort((nearest, distances)), 1)

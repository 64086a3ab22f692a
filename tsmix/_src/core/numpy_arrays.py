"""`xp` for NumPy: loops in Python, over blocks of rows that stay in the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.core.arrays import FEW_COLUMNS, Array, Arrays
from tsmix._src.core.pytrees import tree_map

_BLOCK_VALUES, _FEW_VALUES = 2**16, 2**12
_SHORT_ROW = 1024  # up to which a plain running sum is as accurate as a pairwise one

# glibc keeps freed memory only up to twice the largest array that it has seen freed. Without this
# one, whose pages are never touched, each block's temporaries would be faulted in anew.
np.empty(2**23, np.uint8)


def row_blocks(array: np.ndarray, values: int = 2**20) -> list[slice]:
    """Slices small enough for their temporaries not to count."""
    size = max(1, values * len(array) // max(array.size, 1))
    return [slice(start, start + size) for start in range(0, len(array), size)]


def laid_out(array: np.ndarray) -> np.ndarray:
    """NumPy is slow along a short last axis, so a few columns are kept one after the other."""
    if array.ndim == 2 and array.shape[1] <= FEW_COLUMNS and array.strides[0] != array.itemsize:
        return np.asfortranarray(array)
    return array


class NumpyArrays(Arrays):
    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(np, name))  # small fits make many thousands of these look-ups
        return getattr(np, name)

    def clip(self, values: Array, min: Any = None, max: Any = None) -> Array:
        if values.size > _FEW_VALUES and values.dtype.kind == "f":  # it is quick with both bounds
            return values.clip(-np.inf if min is None else min, np.inf if max is None else max)
        values = values if min is None else np.maximum(values, min)
        return values if max is None else np.minimum(values, max)

    between: Any = clip

    def maximum(self, values: Array, least: Any) -> Array:
        return self.clip(values, least) if _is_bound(values, least) else np.maximum(values, least)

    def minimum(self, values: Array, most: Any) -> Array:
        return (
            self.clip(values, None, most) if _is_bound(values, most) else np.minimum(values, most)
        )

    def astype(self, values: Array, dtype: Any, copy: bool = False) -> Array:
        return np.asarray(values).astype(dtype, copy=copy)

    def nan_unless(self, valid: Array, values: Array) -> Array:
        return values if valid.all() else np.where(valid, values, np.nan)

    def where_any(self, holds: Array, make: Callable[[], Any], otherwise: Array) -> Array:
        return np.where(holds, make(), otherwise) if holds.any() else otherwise

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        # `add.at` is quick only along one axis.
        cells = rows[:, None].astype(np.intp) * target.shape[1] + np.arange(target.shape[1])
        flat = target.ravel()
        np.add.at(flat, cells.ravel(), values.ravel())
        return flat.reshape(target.shape)

    def take_along_axis(self, values: Array, index: Array, axis: int) -> Array:
        """Of two matrices. NumPy's own is several times as slow."""
        if axis == 0:
            return np.take(values.T, index + np.arange(values.shape[1]) * len(values), mode="clip")
        return values[np.arange(len(values))[:, None], index]

    # Control flow.

    def while_loop(self, going: Callable, step: Callable, state: Any, like: Array) -> Any:
        """`like` is some of the data, which a state inside `shard_map` must vary as."""
        while going(state):
            state = step(state)
        return state

    def cond(self, holds: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if holds else otherwise()

    # As `cond`, for a condition that nearly always holds. JAX then computes both sides.
    usually = cond

    def scan(self, step: Callable, state: Any, count: int, like: Array) -> tuple[Any, Any]:
        """`step(state, index)` gives the next state and a result. The results are stacked."""
        results = []
        for index in range(count):
            state, result = step(state, np.int32(index))
            results.append(result)
        return state, tree_map(_stacked, *results)

    def map(self, function: Callable, count: int) -> Any:
        return tree_map(_stacked, *(function(np.int32(index)) for index in range(count)))

    def remembered(self, memory: dict, function: Callable[[Array], Any], point: Array) -> Any:
        """`function(point)`, from `memory` if that was the last point. JAX computes it again."""
        key = (point + 0).tobytes()  # -0 + 0 is 0
        if key not in memory:
            memory.clear()
            memory[key] = function(point)
        return memory[key]

    def with_derivative(self, function: Callable, rule: Callable) -> Callable:
        """`rule` is as for `jax.custom_jvp`."""
        return function

    def root(self, equation: Callable, search: Callable, solve: Callable, start: Array) -> Any:
        """`search(start)` gives a point at which `equation` is zero, a flag, and a loss.

        The point is differentiated implicitly. `solve(matrix_times, target)` is for that.
        """
        return search(start)

    # Passes over rows.

    def map_rows(self, function: Callable, *arrays: Array) -> Any:
        """`function(*arrays)` for a function that treats each row by itself."""
        blocks = row_blocks(arrays[0], _BLOCK_VALUES)
        if len(blocks) < 2:
            return function(*map(laid_out, arrays))
        count, outputs = len(arrays[0]), None
        for rows in blocks:
            parts = function(*(laid_out(x[rows]) for x in arrays))
            if outputs is None:
                outputs = tree_map(lambda x: np.empty_like(x, shape=(count, *x.shape[1:])), parts)
            tree_map(lambda output, part, rows=rows: np.copyto(output[rows], part), outputs, parts)
        return outputs

    def sum_rows(self, function: Callable, weights: Array, *arrays: Array) -> Any:
        """`function(weights, *arrays)` for a function that gives weighted sums over the rows."""
        blocks = row_blocks(arrays[0], _BLOCK_VALUES)
        first = function(weights[blocks[0]], *(laid_out(x[blocks[0]]) for x in arrays))
        if len(blocks) < 2:
            return first
        sums = tree_map(np.float64, first)
        for rows in blocks[1:]:
            parts = function(weights[rows], *(laid_out(x[rows]) for x in arrays))
            sums = tree_map(np.add, sums, parts)
        return tree_map(lambda total, part: total.astype(part.dtype), sums, first)

    # As `sum_rows`. In JAX it is the one to differentiate in what `function` closes over.
    sum_blocks = sum_rows

    def row_sums(self, *matrices: Array) -> tuple[Array, ...]:
        return tuple(
            np.einsum("...k->...", x) if _has_short_rows(x) else x.sum(-1) for x in matrices
        )

    def row_sum(self, values: Array) -> Array:
        return self.row_sums(values)[0][..., None]

    def below_top(self, logits: Array) -> Array:
        return logits - self.row_maxima(logits)[0][..., None]

    def running_sum(self, values: Array) -> Array:
        return np.cumsum(values, dtype=np.float64)

    def row_maxima(self, *matrices: Array) -> tuple[Array, ...]:
        return tuple(
            x[np.arange(len(x)), x.argmax(1)] if _has_short_rows(x) else x.max(-1) for x in matrices
        )

    def row_dot(self, first: Array, second: Array) -> Array:
        return np.einsum("...k,...k->...", first, second)

    # Gathers, scatters and sorts.

    def pick(self, matrix: Array, columns: Array) -> Array:
        """One entry of each row."""
        columns = self.clip(columns.astype(np.intp), 0, matrix.shape[-1] - 1)
        if matrix.ndim == 2:
            return matrix[np.arange(len(matrix)), columns]
        return np.take_along_axis(matrix, columns[..., None], -1)[..., 0]

    def sum_and_hit(self, masses: Array, logits: Array, labels: Array) -> tuple[Array, Array]:
        """Each row's sum of `masses`, and whether its label is its first largest logit."""
        return self.row_sums(masses)[0], logits.argmax(-1) == labels

    def without_column(self, matrix: Array, columns: Array) -> Array:
        """With a zero in one column of each row."""
        copy = matrix.copy(order="K")
        copy[np.arange(len(copy)), self.clip(columns.astype(np.intp), 0, copy.shape[1] - 1)] = 0
        return copy

    def one_hot(self, labels: Array, size: int, dtype: Any) -> Array:
        if labels.ndim == 1 and size <= FEW_COLUMNS:
            return (np.arange(size)[:, None] == labels).T.astype(dtype)
        return (labels[..., None] == np.arange(size)).astype(dtype)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        """Adds each value to its segment's sum. The two have one shape."""
        order: Any = "F" if values.flags.f_contiguous else "C"
        sums = np.bincount(segments.ravel(order), values.ravel(order), size)
        return sums.astype(values.dtype)

    def sums_by_column(self, columns: Array, matrices: list[Array], size: int) -> list[Array]:
        """Within each row, adds each entry to the sum that `columns` names, of `size` sums."""
        count = len(columns)
        cells = columns * count + np.arange(count)[:, None]
        return [self.segment_sum(x, cells, size * count).reshape(size, count).T for x in matrices]

    def bucket_sums(self, buckets: Array, columns: list[Array], size: int, bound: Array) -> list:
        """Each column's sum in each bucket, accurately. No value may be larger than `bound`."""
        buckets = self.clip(buckets.astype(np.intp), 0, size - 1)
        return [self.segment_sum(column, buckets, size) for column in columns]

    def sort_by(self, keys: Array, *others: Array) -> tuple[Array, ...]:
        order = np.argsort(keys)
        return tuple(x[order] for x in (keys, *others))

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        """How many of `ordered` are below each value."""
        if len(ordered) > FEW_COLUMNS or len(values) < 256:
            return np.searchsorted(ordered, values)
        below = np.zeros(len(values), np.int8)  # a binary search would mispredict its branches
        for edge in ordered:
            below += values > edge
        return below

    def top_k(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Each row's few largest values and their columns, the largest first."""
        left, rows = np.array(matrix, order="C"), np.arange(len(matrix))
        columns = np.empty((len(matrix), count), np.intp, order="F")
        for rank in range(count):
            columns[:, rank] = left.argmax(1)
            left[rows, columns[:, rank]] = -np.inf
        return laid_out(np.take_along_axis(matrix, columns, 1)), columns

    def distinct(self, keys: Array, most: int) -> tuple[Array, Array]:
        """The distinct keys in order, and each key's place among them.

        JAX repeats the last, up to a length of `most`.
        """
        return np.unique(keys, return_inverse=True)

    def where_true(self, flags: Array, most: int) -> Array:
        """Their positions. JAX repeats the last, up to a length of `most`."""
        return np.flatnonzero(flags)

    def isotonic(self, means: Array, weights: Array) -> Array:
        """The nearest rising sequence. Entries of weight 0 come last, and repeat its end."""
        from scipy.optimize import isotonic_regression  # which is slow to import

        count = np.count_nonzero(weights)
        rising = isotonic_regression(means[:count], weights=weights[:count]).x
        return _extended(rising.astype(means.dtype), len(means))

    def solve(self, matrix: Array, target: Array) -> Array:
        try:
            return np.linalg.solve(matrix, target)
        except np.linalg.LinAlgError:
            return target * np.nan


def _is_bound(values: Any, bound: Any) -> bool:
    return getattr(values, "size", 0) > _FEW_VALUES and getattr(bound, "ndim", 0) == 0


def _has_short_rows(array: Array) -> bool:
    """NumPy's reductions spend most of their time between such rows."""
    return array.ndim == 2 and FEW_COLUMNS < array.shape[1] <= _SHORT_ROW


def _stacked(*parts: Array) -> Array:
    """Vectors of different lengths, as `where_true` gives them, repeat their last entries."""
    if np.ndim(parts[0]) == 1:
        length = max(map(len, parts))
        return np.stack([_extended(part, length) for part in parts])
    return np.stack(parts)


def _extended(vector: Array, length: int) -> Array:
    if len(vector) == length:
        return vector
    return np.concatenate([vector, np.full(length - len(vector), vector[-1])])


NUMPY = NumpyArrays(np)

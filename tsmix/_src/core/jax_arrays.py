"""`xp` for JAX: passes over rows that stay in the cache, and sums that are accurate in float32.

`numpy_arrays.py` says what each operation does.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core.arrays import FEW_COLUMNS, Array, Arrays
from tsmix._src.core.sharding import may_be_sharded

_BLOCK_ELEMENTS = 2**18
_SUM_CHUNK = 2**12


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def map_rows(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`function(*arrays)` for a function that treats each row by itself, a block at a time."""
    count, block = arrays[0].shape[0], _block_rows(arrays[0])
    if block == count:
        return function(*arrays)

    def fill(index: jax.Array, outputs: Any) -> Any:
        start = jnp.minimum(index * block, count - block)  # the last block overlaps
        parts = function(*(jax.lax.dynamic_slice_in_dim(x, start, block) for x in arrays))
        return jax.tree.map(
            lambda output, part: jax.lax.dynamic_update_slice_in_dim(output, part, start, 0),
            outputs,
            parts,
        )

    # Only the outputs' types are used here, so XLA drops the whole-array call.
    empty = jax.tree.map(jnp.zeros_like, function(*arrays))
    return jax.lax.fori_loop(0, -(-count // block), fill, empty)


def sum_blocks(function: Callable[..., Any], weights: jax.Array, *arrays: jax.Array) -> Any:
    """`function(weights, *arrays)` for a function that gives weighted sums over the rows.

    It goes a block at a time, and stores nothing per row, even for a derivative in what `function`
    closes over. For a derivative in the arrays, use `sum_rows`.
    """
    count, block = weights.shape[0], _block_rows(arrays[0])
    if block == count:
        return function(weights, *arrays)

    def partial_sums(first: jax.Array) -> Any:
        start = jnp.minimum(first, count - block)  # the last block overlaps, with weight 0
        shares, *parts = (jax.lax.dynamic_slice_in_dim(x, start, block) for x in (weights, *arrays))
        return function(jnp.where(jnp.arange(block) >= first - start, shares, 0), *parts)

    sums = jax.lax.map(jax.checkpoint(partial_sums, prevent_cse=False), jnp.arange(0, count, block))
    return jax.tree.map(lambda leaf: leaf.sum(0), sums)


def _whole_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple:
    # Through the loop, each block would add up a cotangent as large as the whole input.
    return jax.jvp(function, primals, tangents)


sum_rows = jax.custom_jvp(sum_blocks, nondiff_argnums=(0,))
map_rows.defjvp(_whole_jvp)
sum_rows.defjvp(_whole_jvp)


def _block_rows(array: jax.Array) -> int:
    # A block of a sharded array would have to be gathered, and every device would work on it.
    if jax.export.is_symbolic_dim(array.size) or may_be_sharded(array):
        return array.shape[0]
    block = max(1, _BLOCK_ELEMENTS * len(array) // array.size)
    return block if len(array) > 2 * block and jax.default_backend() == "cpu" else len(array)


def row_sums(*matrices: jax.Array) -> tuple[jax.Array, ...]:
    """The sums over the last axis of arrays of one shape and dtype, in one pass."""
    return _reduce_rows(jnp.add, 0, *matrices)


def row_maxima(*matrices: jax.Array) -> tuple[jax.Array, ...]:
    return _reduce_rows(jnp.maximum, -jnp.inf, *matrices)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _reduce_rows(operation: Any, identity: float, *matrices: jax.Array) -> tuple[jax.Array, ...]:
    if matrices[0].shape[-1] > FEW_COLUMNS:
        return _reduce_each(operation, *matrices)
    start = (jnp.full((), identity, matrices[0].dtype),) * len(matrices)
    axis = matrices[0].ndim - 1
    return tuple(jax.lax.reduce(matrices, start, lambda a, b: tuple(map(operation, a, b)), (axis,)))


@_reduce_rows.defjvp
def _reduce_rows_jvp(operation: Any, identity: float, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(_reduce_each, operation), primals, tangents)


def _reduce_each(operation: Any, *matrices: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(x.sum(-1) if operation is jnp.add else x.max(-1) for x in matrices)


def _bucket_sums(buckets: jax.Array, values: jax.Array, size: int, bound: jax.Array) -> jax.Array:
    """Sums `[N, C]` values into `[size, C]`, with a rounding error that does not grow with N.

    A scatter adds one row after another, and so drifts. Here each value is split into a part on
    a coarse grid, whose sums within a chunk of rows are exact, and a small remainder. No value
    may be larger than `bound`.
    """
    if values.dtype.itemsize > 4:  # float64 drifts too little to matter
        return jax.ops.segment_sum(values, buckets, size, mode="clip")
    count, chunk = values.shape[0], max(_SUM_CHUNK, size)
    if not jax.export.is_symbolic_dim(count):
        chunk = min(chunk, count)
    spare_bits = jnp.finfo(values.dtype).nmant + 1 - (chunk - 1).bit_length()
    exponent = jnp.maximum(
        jnp.frexp(jax.lax.stop_gradient(bound))[1] - spare_bits, jnp.finfo(values.dtype).minexp
    )
    grid = jnp.ldexp(jnp.ones((), values.dtype), exponent)
    coarse = jax.lax.stop_gradient(jnp.round(values / grid) * grid)

    num_chunks = (count - 1) // chunk + 1
    segments = jnp.arange(count, dtype=jnp.int32) // chunk * size + buckets
    parts = jnp.concatenate([coarse, values - coarse], axis=1)
    sums = jax.ops.segment_sum(parts, segments, num_chunks * size, mode="clip")
    return sums.reshape(num_chunks, size, 2, -1).sum(0).sum(1)


class JaxArrays(Arrays):
    stop_gradient: Any = staticmethod(jax.lax.stop_gradient)
    log_softmax: Any = staticmethod(jax.nn.log_softmax)
    softmax: Any = staticmethod(jax.nn.softmax)
    logaddexp: Any = staticmethod(jnp.logaddexp)
    # A GPU's default precision keeps 10 bits, and a TPU's 7.
    matmul = staticmethod(functools.partial(jnp.matmul, precision="highest"))
    einsum = staticmethod(functools.partial(jnp.einsum, precision="highest"))
    take_along_axis = staticmethod(functools.partial(jnp.take_along_axis, mode="clip"))
    cond = staticmethod(jax.lax.cond)
    running_sum = staticmethod(jnp.cumsum)
    top_k = staticmethod(jax.lax.top_k)
    solve = staticmethod(jnp.linalg.solve)
    map_rows = staticmethod(map_rows)
    sum_rows = staticmethod(sum_rows)
    sum_blocks = staticmethod(sum_blocks)
    row_sums = staticmethod(row_sums)
    row_maxima = staticmethod(row_maxima)

    def nan_unless(self, valid: Array, values: Array) -> Array:
        factor = jnp.where(valid, 1, jnp.nan).astype(values.dtype)
        return values * factor + (factor - 1)  # XLA turns a product with a one-hot 0 into plain 0

    def constant(self, values: Any, like: Array) -> Array:
        return jnp.asarray(values, like.dtype)

    def positions(self, count: int, like: Array) -> Array:
        return jnp.arange(count, dtype=jnp.int32)

    def as_index(self, values: Array) -> Array:
        return values.astype(jnp.int32)

    def temper(self, logits: Array, temperature: Array) -> Array:
        """Keeps infinite and NaN entries, as in masked rows, out of the temperature's gradient."""
        fixed = jax.lax.stop_gradient(temperature)
        quotient = logits / fixed
        finite = jnp.isfinite(quotient)
        # Dividing first keeps the derivative of an entry near the float minimum from overflowing.
        ratio = jnp.exp(jnp.log(fixed) - jnp.log(temperature))
        return jnp.where(finite, jnp.where(finite, quotient, 0) * ratio, quotient)

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        return target.at[rows].add(values)

    def row_sum(self, values: Array) -> Array:
        return row_sums(values)[0][..., None]

    def loop(self, count: int, step: Callable[[Any, Array], Array], state: Array) -> Array:
        return jax.lax.scan(lambda x, i: (step(i, x), None), state, np.arange(count, dtype="i4"))[0]

    def while_loop(self, going: Callable, step: Callable, state: Any, like: Array) -> Any:
        return jax.lax.while_loop(going, step, _varying_like(like, state))

    def usually(self, holds: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return jax.tree.map(functools.partial(jnp.where, holds), then(), otherwise())

    def scan(self, step: Callable, state: Any, count: int, like: Array) -> tuple[Any, Any]:
        return jax.lax.scan(step, _varying_like(like, state), jnp.arange(count, dtype=jnp.int32))

    def map(self, function: Callable, count: int) -> Any:
        return jax.lax.map(function, jnp.arange(count, dtype=jnp.int32))

    def remembered(self, memory: dict, function: Callable[[Array], Any], point: Array) -> Any:
        return function(point)

    def with_derivative(self, function: Callable, rule: Callable) -> Callable:
        differentiable = jax.custom_jvp(function)
        differentiable.defjvp(rule)
        return differentiable

    def root(self, equation: Callable, search: Callable, solve: Callable, start: Array) -> Any:
        def found(_: Any, start: Array) -> tuple[Array, Any]:
            point, flag, loss = search(start)
            return point, (flag.astype(point.dtype), loss)  # `custom_root` wants a tangent for each

        def respond(matrix_times: Callable, push: Array) -> Array:
            return jax.lax.custom_linear_solve(matrix_times, push, solve, symmetric=True)

        point, (flag, loss) = jax.lax.custom_root(equation, start, found, respond, has_aux=True)
        return point, flag > 0, loss

    def row_dot(self, first: Array, second: Array) -> Array:
        return row_sums(first * second)[0]

    def pick(self, matrix: Array, columns: Array) -> Array:
        return self.take_along_axis(matrix, columns.astype(jnp.int32)[..., None], axis=-1)[..., 0]

    def sum_and_hit(self, masses: Array, logits: Array, labels: Array) -> tuple[Array, Array]:
        """Without an argmax, which XLA does slowly."""
        classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        label = labels.astype(jnp.int32)[:, None]
        if logits.shape[1] > FEW_COLUMNS:  # each reduction is then a pass of its own
            top, earlier = row_maxima(logits, jnp.where(classes < label, logits, -jnp.inf))
            return row_sums(masses)[0], (self.pick(logits, labels) == top) & (earlier < top)
        own = row_maxima(jnp.where(classes == label, logits, -jnp.inf))[0][:, None]
        beats = jnp.where(classes < label, logits >= own, logits > own)
        total, rivals = row_sums(masses, beats.astype(logits.dtype))
        return total, rivals == 0

    def without_column(self, matrix: Array, columns: Array) -> Array:
        classes = jax.lax.broadcasted_iota(jnp.int32, matrix.shape, 1)
        return jnp.where(classes == columns.astype(jnp.int32)[:, None], 0, matrix)

    def one_hot(self, labels: Array, size: int, dtype: Any) -> Array:
        return jax.nn.one_hot(labels.astype(jnp.int32), size, dtype=dtype)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        return jnp.zeros_like(values, shape=size).at[segments].add(values)

    def sums_by_column(self, columns: Array, matrices: list[Array], size: int) -> list[Array]:
        add = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=size))
        return [add(matrix, columns) for matrix in matrices]

    def bucket_sums(self, buckets: Array, columns: list[Array], size: int, bound: Array) -> list:
        return list(_bucket_sums(buckets, jnp.stack(columns, axis=1), size, bound).T)

    def sort_by(self, keys: Array, *others: Array) -> tuple[Array, ...]:
        return tuple(jax.lax.sort((keys, *others), num_keys=1))

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        if jax.export.is_symbolic_dim(ordered.size):  # which JAX's own refuses
            return (ordered[None] < values[:, None]).sum(1)
        unrolled = len(ordered) < 256
        return jnp.searchsorted(ordered, values, method="scan_unrolled" if unrolled else "scan")

    def distinct(self, keys: Array, most: int) -> tuple[Array, Array]:
        whole = _as_integers(jax.lax.stop_gradient(keys))
        ordered = jax.lax.sort(whole, is_stable=False)
        ranks = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0, dtype=jnp.int32)
        places = ranks[jnp.searchsorted(ordered, whole)]
        return jnp.full_like(keys, keys.max(), shape=most).at[places].set(keys), places

    def where_true(self, flags: Array, most: int) -> Array:
        reached = jnp.cumsum(flags, dtype=jnp.int32)
        wanted = jnp.minimum(jnp.arange(1, most + 1, dtype=jnp.int32), reached[-1])
        return jnp.searchsorted(reached, wanted)

    def isotonic(self, means: Array, weights: Array) -> Array:
        """Pools adjacent violators, in linear time."""
        count, kept = len(means), jnp.sum(weights > 0, dtype=jnp.int32)
        singles = jnp.stack([means * weights, weights], axis=1)

        def advance(state: tuple) -> tuple:
            pools, ends, height, current, consumed = state
            pools, ends = pools.at[height].set(current), ends.at[height].set(consumed)
            below = pools[jnp.maximum(height - 1, 0)]
            violates = (height > 0) & (below[0] / below[1] >= current[0] / current[1])
            following = singles[jnp.minimum(consumed + 1, count - 1)]
            step = jnp.where(violates, 0, 1).astype(jnp.int32)
            current = jnp.where(violates, below + current, following)
            return pools, ends, height + 2 * step - 1, current, consumed + step

        zero, places = jnp.int32(0), jnp.arange(count, dtype=jnp.int32)
        start = jnp.zeros_like(singles), places, zero, singles[0], zero
        pools, ends, height, _, _ = self.while_loop(lambda x: x[4] < kept, advance, start, singles)
        own = jnp.searchsorted(jnp.where(places < height - 1, ends, count), places)
        return pools[own, 0] / pools[own, 1]


def _varying_like(reference: Array, tree: Any) -> Any:
    """A loop's first state. Inside `shard_map` it must already vary as the data does."""
    return jax.tree.map(
        lambda leaf: leaf + jnp.zeros_like(reference, jnp.result_type(leaf), shape=()), tree
    )


def _as_integers(values: Array) -> Array:
    """In the same order, with -0 as 0. XLA's CPU sorts lone integers six times as fast."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    integer = jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(values, integer.dtype)
    return jnp.where(bits < 0, -(bits & integer.max), bits)


JAX = JaxArrays(jnp)

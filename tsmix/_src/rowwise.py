"""JAX's passes over many rows that stay in the cache, and its accurate sums in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.core.arrays import FEW_COLUMNS
from tsmix._src.sharding import may_be_sharded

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


def bucket_sums(buckets: jax.Array, values: jax.Array, size: int, bound: jax.Array) -> jax.Array:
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

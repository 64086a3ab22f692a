"""Passes over many rows that stay in the cache, and sums that stay accurate in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_BLOCK_ELEMENTS = 2**18
# Up to this many columns XLA's scalar loop, which stores nothing, beats its vector kernels.
_FEW_COLUMNS = 32
_SUM_CHUNK = 2**12


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def map_rows(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`function(*arrays)` for a function that treats each row by itself, a block at a time."""
    count = len(arrays[0])
    block = max(1, _BLOCK_ELEMENTS * count // arrays[0].size)
    if count <= 2 * block or jax.default_backend() != "cpu":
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


@map_rows.defjvp
def _map_rows_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple:
    # Through the loop, each block would add up a cotangent as large as the whole input.
    return jax.jvp(function, primals, tangents)


@jax.custom_jvp
def row_sums(*matrices: jax.Array) -> tuple[jax.Array, ...]:
    """The sums over the last axis of arrays of one shape and dtype."""
    if matrices[0].shape[-1] > _FEW_COLUMNS:
        return tuple(matrix.sum(-1) for matrix in matrices)
    zeros = (jnp.zeros((), matrices[0].dtype),) * len(matrices)
    return tuple(
        jax.lax.reduce(
            matrices, zeros, lambda a, b: tuple(map(jnp.add, a, b)), (matrices[0].ndim - 1,)
        )
    )


@row_sums.defjvp
def _row_sums_jvp(primals: tuple, tangents: tuple) -> tuple:
    return row_sums(*primals), tuple(tangent.sum(-1) for tangent in tangents)


def row_argmax(matrix: jax.Array) -> jax.Array:
    """The first largest entry of each row."""
    columns = matrix.shape[-1]
    if not _FEW_COLUMNS < columns <= 2**24:
        return matrix.argmax(-1)
    # Two vectorised maxima are faster than one scalar argmax.
    positions = jax.lax.broadcasted_iota(jnp.float32, matrix.shape, matrix.ndim - 1)
    at_top = matrix == matrix.max(-1, keepdims=True)
    return (-jnp.where(at_top, -positions, 1 - columns).max(-1)).astype(jnp.int32)


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A row of weight 0 counts for nothing, even if its value is infinite."""
    values = jnp.where((weights == 0) & jnp.isinf(values), 0, values)
    return jnp.sum(values * (weights / weights.sum()).astype(values.dtype))


def bucket_sums(buckets: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """Sums `[N, C]` values into `[size, C]`, with a rounding error that does not grow with N.

    A scatter adds one row after another, and so drifts. Here each value is split into a part on
    a coarse grid, whose sums within a chunk of rows are exact, and a small remainder.
    """
    count = len(values)
    chunk = min(max(_SUM_CHUNK, size), count)
    largest = jax.lax.stop_gradient(jnp.abs(values).max())
    spare_bits = jnp.finfo(values.dtype).nmant + 1 - (chunk - 1).bit_length()
    exponent = jnp.maximum(jnp.frexp(largest)[1] - spare_bits, jnp.finfo(values.dtype).minexp)
    grid = jnp.ldexp(jnp.ones((), values.dtype), exponent)
    coarse = jax.lax.stop_gradient(jnp.round(values / grid) * grid)

    num_chunks = -(-count // chunk)
    segments = jnp.arange(count, dtype=jnp.int32) // chunk * size + buckets
    parts = jnp.concatenate([coarse, values - coarse], axis=1)
    sums = jax.ops.segment_sum(parts, segments, num_chunks * size, mode="clip")
    return sums.reshape(num_chunks, size, 2, -1).sum(0).sum(1)


def varying_like(reference: jax.Array, tree: Any) -> Any:
    """A loop's first carry. Inside `shard_map` it must already vary as the data does."""
    return jax.tree.map(
        lambda leaf: leaf + jnp.zeros_like(reference, jnp.result_type(leaf), shape=()), tree
    )

"""Convolution and pooling as matrix products, on maps laid out `[C, H, W, N]`.

With channels first and examples last, a 1x1 convolution, a grouped convolution
and batch norm all see the same buffer as a matrix: no activation is transposed.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

# Unrolling multiplies by zeros, the more the larger the map; past this many
# pixels per kernel tap, copying patches is cheaper.
_MAX_UNROLLED_PIXELS_PER_TAP = 8


@jax.jit(static_argnames=("stride", "groups"))  # layers of one shape are then traced once
def convolve(maps: jax.Array, kernel: jax.Array, *, stride: int, groups: int) -> jax.Array:
    """Convolves with an odd, square `[S, S, C / groups, O]` kernel, padded by `S // 2`."""
    size = kernel.shape[0]
    _, height, width, batch = maps.shape
    if size == 1 or height == width == 1:
        centre = kernel[size // 2, size // 2]
        outputs = _pointwise(maps[:, ::stride, ::stride], centre, groups)
    elif height * width <= _MAX_UNROLLED_PIXELS_PER_TAP * size**2:
        outputs = _unrolled(maps, kernel, stride, groups)
    else:
        outputs = _from_patches(maps, kernel, stride, groups)
    return outputs.reshape(-1, _strided(height, stride), _strided(width, stride), batch)


def max_pool(maps: jax.Array) -> jax.Array:
    """The 3x3 maximum at stride 2, padded by 1."""
    for axis in (1, 2):
        even, odd = (jax.lax.slice_in_dim(maps, start, None, 2, axis) for start in (0, 1))
        spare = even.shape[axis] - odd.shape[axis]
        before, after = _shifted(odd, axis, 1, spare - 1), _shifted(odd, axis, 0, spare)
        maps = _larger(_larger(before, even), after)
    return maps


def _shifted(maps: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    padding = [(low, high, 0) if i == axis else (0, 0, 0) for i in range(maps.ndim)]
    return jax.lax.pad(maps, jnp.array(-jnp.inf, maps.dtype), padding)


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    """The derivative of `jnp.maximum` keeps a float for each side, to share out ties."""
    return jnp.where((first >= second) | jnp.isnan(first), first, second)


def _pointwise(maps: jax.Array, matrix: jax.Array, groups: int) -> jax.Array:
    fan_in = matrix.shape[0]
    if groups == 1:
        return matrix.T @ maps.reshape(fan_in, -1)
    matrices = matrix.reshape(fan_in, groups, -1).transpose(1, 2, 0)
    return matrices @ maps.reshape(groups, fan_in, -1)


def _unrolled(maps: jax.Array, kernel: jax.Array, stride: int, groups: int) -> jax.Array:
    """One Toeplitz matrix per group, from all of its input pixels to all of its outputs."""
    _, height, width, batch = maps.shape
    size, _, fan_in, _ = kernel.shape
    reads = np.einsum("ayh,bxw->abyxhw", _reads(height, size, stride), _reads(width, size, stride))
    toeplitz = jnp.einsum(
        "tigo,tqp->goqip",
        kernel.reshape(size**2, fan_in, groups, -1),
        reads.reshape(size**2, -1, height * width).astype(kernel.dtype),
        precision="highest",  # it only copies weights
    )
    columns = fan_in * height * width
    return toeplitz.reshape(groups, -1, columns) @ maps.reshape(groups, columns, batch)


def _from_patches(maps: jax.Array, kernel: jax.Array, stride: int, groups: int) -> jax.Array:
    size, _, fan_in, _ = kernel.shape
    rows = _windows(maps, 1, size, stride, 0)
    shifted = itertools.chain.from_iterable(_windows(row, 2, size, stride, 0) for row in rows)
    patches = jnp.stack(list(shifted), axis=1).reshape(groups, fan_in * size**2, -1)
    matrices = kernel.reshape(size**2, fan_in, groups, -1).transpose(2, 3, 1, 0)
    return matrices.reshape(groups, -1, fan_in * size**2) @ patches


def _reads(length: int, size: int, stride: int) -> np.ndarray:
    """Whether `[tap, output]` reads `[input]`, along one axis."""
    taps, outputs, inputs = np.ogrid[:size, : _strided(length, stride), :length]
    return outputs * stride + taps - size // 2 == inputs


def _windows(maps: jax.Array, axis: int, size: int, stride: int, fill: float) -> list[jax.Array]:
    """What each of `size` taps sees along one axis."""
    padding = [(size // 2, size // 2) if i == axis else (0, 0) for i in range(maps.ndim)]
    padded = jnp.pad(maps, padding, constant_values=fill)
    length = maps.shape[axis]
    return [jax.lax.slice_in_dim(padded, tap, tap + length, stride, axis) for tap in range(size)]


def _strided(length: int, stride: int) -> int:
    return -(-length // stride)

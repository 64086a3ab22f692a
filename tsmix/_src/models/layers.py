"""ResNeXt's layers as matrix products on maps laid out `[C, H, W, N]`.

With channels first and examples last, a 1x1 convolution, a grouped convolution and batch norm all
see the same buffer as a matrix: no activation is transposed.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.models import fences

# Unrolling multiplies by zeros, the more the larger the map; past this many
# pixels per kernel tap, copying patches is cheaper.
_MAX_UNROLLED_PIXELS_PER_TAP = 8
_laid_out = jax.lax.optimization_barrier  # keeps a transpose out of the product that follows


class Normalized(NamedTuple):
    """Batch norm's result, yet to be computed. The backward pass keeps `maps` in any case."""

    maps: jax.Array
    gain: jax.Array
    shift: jax.Array

    def compute(self) -> jax.Array:
        rows = self.maps.reshape(len(self.maps), -1).astype(jnp.result_type(*self))
        rows = rows * self.gain[:, None] + self.shift[:, None]
        return rows.reshape(self.maps.shape).astype(self.maps.dtype)


@jax.jit(static_argnames=("stride", "groups"))  # layers of one shape are then traced once
def convolve(
    maps: jax.Array | Normalized, kernel: jax.Array, *, stride: int, groups: int
) -> jax.Array:
    """Convolves with an odd, square `[S, S, C / groups, O]` kernel, padded by `S // 2`.

    `Normalized` maps pass through a ReLU first.
    """
    return fences.recomputed(functools.partial(_convolve, stride, groups), maps, kernel)


def _convolve(
    stride: int, groups: int, maps: jax.Array | Normalized, kernel: jax.Array
) -> jax.Array:
    if isinstance(maps, Normalized):
        maps = fences.relu(maps.compute())
    size = kernel.shape[0]
    kernel = kernel.astype(maps.dtype)
    _, height, width, batch = maps.shape
    if size == 1 or height == width == 1:
        centre = kernel[size // 2, size // 2]
        outputs = _pointwise(maps[:, ::stride, ::stride], centre, groups)
    elif height * width <= _MAX_UNROLLED_PIXELS_PER_TAP * size**2:
        unroll = _banded if width > 2 * size else _unrolled
        outputs = unroll(maps, kernel, stride, groups)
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


def _shifted(maps: jax.Array, axis: int, low: int, high: int, fill: float = -np.inf) -> jax.Array:
    padding = [(low, high, 0) if i == axis else (0, 0, 0) for i in range(maps.ndim)]
    return jax.lax.pad(maps, jnp.array(fill, maps.dtype), padding)


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    """The derivative of `jnp.maximum` keeps a float for each side, to share out ties."""
    return jnp.where((first >= second) | jnp.isnan(first), first, second)


@jax.custom_jvp
def _product(weights: jax.Array, maps: jax.Array) -> jax.Array:
    """`weights @ maps`. XLA has a slower kernel for a left side that it finds transposed."""
    *_, outputs, inputs = weights.shape
    if outputs * inputs > (outputs + inputs) * maps.shape[-1]:  # the maps are smaller
        return _laid_out(_laid_out(maps.mT) @ weights.mT).mT
    return _laid_out(weights) @ maps


@_product.defjvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (weights, maps), (d_weights, d_maps) = primals, tangents
    # The backward pass multiplies by the transpose, so that is what must be laid out.
    return _product(weights, maps), _laid_out(weights.mT).mT @ d_maps + d_weights @ maps


def _pointwise(maps: jax.Array, matrix: jax.Array, groups: int) -> jax.Array:
    fan_in = matrix.shape[0]
    if groups == 1:
        return _product(matrix.T, maps.reshape(fan_in, -1))
    matrices = matrix.reshape(fan_in, groups, -1).transpose(1, 2, 0)
    return _product(matrices, maps.reshape(groups, fan_in, -1))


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
    return _product(toeplitz.reshape(groups, -1, columns), maps.reshape(groups, columns, batch))


def _banded(maps: jax.Array, kernel: jax.Array, stride: int, groups: int) -> jax.Array:
    """Toeplitz matrices down the columns, and shifts across them: far fewer zeros on wide maps."""
    _, height, width, batch = maps.shape
    size, _, fan_in, _ = kernel.shape
    toeplitz = jnp.einsum(
        "abigo,ayh->gboyih" if stride == 1 else "abigo,ayh->goyibh",
        kernel.reshape(size, size, fan_in, groups, -1),
        _reads(height, size, stride).astype(kernel.dtype),
        precision="highest",
    )
    if stride > 1:
        depth = fan_in * size * height
        patches = jnp.stack(_windows(maps, 2, size, stride), axis=1)
        return _product(toeplitz.reshape(groups, -1, depth), patches.reshape(groups, depth, -1))
    # Shifting the outputs instead spares the backward pass a second copy of the inputs.
    depth = fan_in * height
    by_tap = _product(toeplitz.reshape(groups, -1, depth), maps.reshape(groups, depth, -1))
    by_tap = by_tap.reshape(groups, size, -1, width, batch)
    shifted = [_windows(x, 2, size, 1)[tap] for tap, x in enumerate(jnp.unstack(by_tap, axis=1))]
    return fences.stored(functools.reduce(jnp.add, shifted))


def _from_patches(maps: jax.Array, kernel: jax.Array, stride: int, groups: int) -> jax.Array:
    size, _, fan_in, _ = kernel.shape
    taps = []
    for row in _windows(maps, 1, size, stride):
        taps += _windows(row, 2, size, stride)
    patches = jnp.stack(taps, axis=1).reshape(groups, fan_in * size**2, -1)
    matrices = kernel.reshape(size**2, fan_in, groups, -1).transpose(2, 3, 1, 0)
    return _product(matrices.reshape(groups, -1, fan_in * size**2), patches)


def _reads(length: int, size: int, stride: int) -> np.ndarray:
    """Whether `[tap, output]` reads `[input]`, along one axis."""
    taps, outputs, inputs = np.ogrid[:size, : _strided(length, stride), :length]
    return outputs * stride + taps - size // 2 == inputs


def _windows(maps: jax.Array, axis: int, size: int, stride: int) -> list[jax.Array]:
    """What each of `size` taps sees along one axis."""
    shifts = (_shifted(maps, axis, size // 2 - tap, tap - size // 2, 0) for tap in range(size))
    return [jax.lax.slice_in_dim(shifted, 0, None, stride, axis) for shifted in shifts]


def _strided(length: int, stride: int) -> int:
    return -(-length // stride)


class ExamplesLastBatchNorm(nn.Module):
    """`nn.BatchNorm`'s variables and results on `[C, H, W, N]`.

    `mask` is `[N]`. Devices may hold different numbers of unmasked examples.
    """

    use_running_average: bool
    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: str | None = None

    @nn.compact
    def __call__(self, maps: jax.Array, *, mask: jax.Array | None = None) -> Normalized:
        shape = maps.shape[:1]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)

        if self.use_running_average:
            mean, var = running_mean.value, running_var.value
        else:
            mean, var = _moments(maps, mask, self.axis_name)
            if not self.is_initializing():
                for running, value in ((running_mean, mean), (running_var, var)):
                    running.value = self.momentum * running.value + (1 - self.momentum) * value
        gain = scale * jax.lax.rsqrt(var + self.epsilon)
        return Normalized(maps, gain, bias - mean * gain)


@jax.jit(static_argnums=2)  # layers of one shape are traced once
def _moments(
    maps: jax.Array, mask: jax.Array | None, axis_name: str | None
) -> tuple[jax.Array, jax.Array]:
    rows = maps.reshape(len(maps), -1).astype(jnp.promote_types(maps.dtype, jnp.float32))
    if mask is not None:
        mask = jnp.broadcast_to(mask, maps.shape[1:]).reshape(-1)
    return _row_moments(rows, mask, axis_name)


def _row_means(rows: jax.Array, mask: jax.Array | None, axis_name: str | None) -> jax.Array:
    total = jnp.sum(rows if mask is None else jnp.where(mask, rows, 0), axis=1)
    count = rows.shape[1] if mask is None else jnp.sum(mask, dtype=rows.dtype)
    if axis_name is not None:
        total, count = jax.lax.psum((total, count), axis_name)
    return total / count


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _row_moments(
    rows: jax.Array, mask: jax.Array | None, axis_name: str | None
) -> tuple[jax.Array, jax.Array]:
    mean = _row_means(rows, mask, axis_name)
    return mean, _row_means((rows - mean[:, None]) ** 2, mask, axis_name)


@_row_moments.defjvp
def _row_moments_jvp(axis_name: str | None, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Without the centred rows: XLA makes those inside their sum, unless they have another use."""
    (rows, mask), (d_rows, _) = primals, tangents
    mean, var = _row_moments(rows, mask, axis_name)
    d_mean = _row_means(d_rows, mask, axis_name)
    d_var = 2 * (_row_means(d_rows * rows, mask, axis_name) - mean * d_mean)
    return (mean, var), (d_mean, d_var)

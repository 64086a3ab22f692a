"""ResNeXt's layers as matrix products on maps laid out `[C, H, W, N]`.

With channels first and examples last, a 1x1 convolution, a grouped convolution and batch norm all
see the same buffer as a matrix: no activation is transposed.
"""

import functools

import flax.linen as nn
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
    taps = []
    for row in _windows(maps, 1, size, stride):
        taps += _windows(row, 2, size, stride)
    patches = jnp.stack(taps, axis=1).reshape(groups, fan_in * size**2, -1)
    matrices = kernel.reshape(size**2, fan_in, groups, -1).transpose(2, 3, 1, 0)
    return matrices.reshape(groups, -1, fan_in * size**2) @ patches


def _reads(length: int, size: int, stride: int) -> np.ndarray:
    """Whether `[tap, output]` reads `[input]`, along one axis."""
    taps, outputs, inputs = np.ogrid[:size, : _strided(length, stride), :length]
    return outputs * stride + taps - size // 2 == inputs


def _windows(maps: jax.Array, axis: int, size: int, stride: int) -> list[jax.Array]:
    """What each of `size` taps sees along one axis."""
    padding = [(size // 2, size // 2) if i == axis else (0, 0) for i in range(maps.ndim)]
    padded = jnp.pad(maps, padding)
    length = maps.shape[axis]
    return [jax.lax.slice_in_dim(padded, tap, tap + length, stride, axis) for tap in range(size)]


def _strided(length: int, stride: int) -> int:
    return -(-length // stride)


class ExamplesLastBatchNorm(nn.Module):
    """`nn.BatchNorm`'s variables and results on `[C, H, W, N]`, with the derivative written out.

    `mask` is `[N]`. Devices may hold different numbers of unmasked examples.
    """

    use_running_average: bool
    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: str | None = None

    @nn.compact
    def __call__(self, maps: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        shape = maps.shape[:1]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)

        rows = maps.reshape(len(maps), -1).astype(jnp.promote_types(maps.dtype, jnp.float32))
        if self.use_running_average:
            gain = scale * jax.lax.rsqrt(running_var.value + self.epsilon)
            rows = (rows - running_mean.value[:, None]) * gain[:, None] + bias[:, None]
            return rows.reshape(maps.shape).astype(maps.dtype)

        if mask is not None:
            mask = jnp.broadcast_to(mask, maps.shape[1:]).reshape(-1)
        rows, mean, var = _jitted(rows, scale, bias, mask, self.epsilon, self.axis_name)
        if not self.is_initializing():
            for running, value in ((running_mean, mean), (running_var, var)):
                running.value = self.momentum * running.value + (1 - self.momentum) * value
        return rows.reshape(maps.shape).astype(maps.dtype)


def _row_means(rows: jax.Array, mask: jax.Array | None, axis_name: str | None) -> jax.Array:
    total = jnp.sum(rows if mask is None else jnp.where(mask, rows, 0), axis=1)
    count = rows.shape[1] if mask is None else jnp.sum(mask, dtype=rows.dtype)
    if axis_name is not None:
        total, count = jax.lax.psum((total, count), axis_name)
    return total / count


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _normalize(
    rows: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mask: jax.Array | None,
    epsilon: float,
    axis_name: str | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    mean = _row_means(rows, mask, axis_name)
    centred = rows - mean[:, None]
    var = _row_means(centred**2, mask, axis_name)
    gain = scale * jax.lax.rsqrt(var + epsilon)
    return centred * gain[:, None] + bias[:, None], mean, var


_jitted = jax.jit(_normalize, static_argnums=(4, 5))  # layers of one shape are traced once


@_normalize.defjvp
def _normalize_jvp(
    epsilon: float, axis_name: str | None, primals: tuple, tangents: tuple
) -> tuple[tuple, tuple]:
    rows, scale, bias, mask = primals
    d_rows, d_scale, d_bias, _ = tangents
    outputs = _, mean, var = _normalize(rows, scale, bias, mask, epsilon, axis_name)
    centred = rows - mean[:, None]
    inverse_std = jax.lax.rsqrt(var + epsilon)
    gain = scale * inverse_std
    d_mean = _row_means(d_rows, mask, axis_name)
    d_var = 2 * _row_means(d_rows * centred, mask, axis_name)
    d_gain = inverse_std * (d_scale - 0.5 * gain * inverse_std * d_var)
    # From `rows`, not `centred`: XLA would keep both until the backward pass, a third more memory.
    d_shift = d_bias - gain * d_mean - mean * d_gain
    d_outputs = d_rows * gain[:, None] + rows * d_gain[:, None] + d_shift[:, None]
    return outputs, (d_outputs, d_mean, d_var)

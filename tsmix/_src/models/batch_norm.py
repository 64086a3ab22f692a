"""Batch norm for maps laid out `[C, H, W, N]`, with its derivative written out."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp


class ExamplesLastBatchNorm(nn.Module):
    """`nn.BatchNorm`'s variables and results, on `[C, H, W, N]`.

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

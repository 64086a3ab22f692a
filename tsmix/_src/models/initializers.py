"""PyTorch's default initialisation, from which the paper's networks start."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


def uniform_by_fan_in(fan_in: int) -> Callable[..., jax.Array]:
    """Uniform within ±1/sqrt(fan_in)."""
    return functools.partial(_uniform, 1 / math.sqrt(fan_in))


@jax.jit(static_argnums=(0, 2, 3))  # Flax traces it again on each call of a layer, for its shape
def _uniform(
    bound: float, key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32
) -> jax.Array:
    # XLA compiles a flat draw far faster than one of rank four.
    return jax.random.uniform(key, (math.prod(shape),), dtype, -bound, bound).reshape(shape)


def dense(inputs: jax.Array, features: int, name: str, dtype: Any = None) -> jax.Array:
    """A dense layer of the calling module, initialised in that way."""
    initialize = uniform_by_fan_in(inputs.shape[-1])
    return nn.Dense(features, dtype=dtype, kernel_init=initialize, bias_init=initialize, name=name)(
        inputs
    )

"""Tells XLA's CPU compiler which arrays to store and which to compute again. No value changes.

Left alone, it repeats a chain of cheap operations for each of its users, and merges the work that
`jax.checkpoint` repeats. It drops barriers before either, but not a call that it may not inline.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

_barrier = jax.jit(jax.lax.optimization_barrier)


def stored(array: jax.Array) -> jax.Array:
    """The array is computed once, and so is its gradient. Neither is copied."""
    with set_xla_metadata(inlineable="false"):
        return _barrier(array)


@jax.custom_jvp
def relu(maps: jax.Array) -> jax.Array:
    """Stores its result, and the gradient once it is masked."""
    return stored(jnp.maximum(maps, 0))


@relu.defjvp
def _relu_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    outputs = relu(*primals)
    return outputs, jnp.where(outputs > 0, stored(*tangents), 0)


def recomputed(function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """The backward pass keeps only the arguments, and finds all their gradients in one call.

    So weights are updated after their last use, which needs no copy of them.
    """

    def call(*arguments: Any) -> jax.Array:
        with set_xla_metadata(inlineable="true"):  # or each function inside would be such a call
            return jax.checkpoint(function, prevent_cse=False)(*arguments)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(call)(*arguments)

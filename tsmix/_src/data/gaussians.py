"""Section 5.1's two overlapping Gaussians."""

import functools
import math

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.logits import logits_from_binary


def sample_gaussians(
    key: jax.Array, num_examples: int, *, mu: jax.typing.ArrayLike, dim: int = 300
) -> tuple[jax.Array, jax.Array]:
    """Draws from two equally likely classes: class 0 is N(0, I), and class 1 is N(mu 1, I).

    Args:
      key: A random key.
      num_examples: N.
      mu: The shift of class 1 along every axis.
      dim: The number of axes.

    Returns:
      Float32 inputs `[N, dim]` and int32 labels `[N]`.

    Raises:
      ValueError: If a size is out of range, or `mu` is not finite.

    Example:
      >>> import jax, tsmix
      >>> inputs, labels = tsmix.data.sample_gaussians(jax.random.key(0), 8, mu=0.25)
      >>> inputs.shape, labels.shape
      ((8, 300), (8,))
    """
    shape = (
        arguments.require_int("num_examples", num_examples, 0),
        arguments.require_int("dim", dim, 1),
    )
    return _sample(key, arguments.bounded_scalar("mu", mu, -math.inf), shape)


def gaussian_posterior_logits(inputs: ArrayLike, *, mu: jax.typing.ArrayLike) -> jax.Array:
    """The true class probabilities of `sample_gaussians`, which no model can beat.

    Args:
      inputs: `[..., dim]`.
      mu: As for `sample_gaussians`.

    Returns:
      Their logits `[..., 2]`.

    Raises:
      ValueError: If `mu` is not finite.

    Example:
      >>> import tsmix
      >>> tsmix.data.gaussian_posterior_logits([1.0, 1.0], mu=1.0).tolist()
      [0.0, 1.0]
    """
    points = arguments.widen(jnp.asarray(arguments.as_floats("inputs", inputs)))
    shift = arguments.bounded_scalar("mu", mu, -math.inf).astype(points.dtype)
    return logits_from_binary(shift * (points - shift / 2).sum(-1))


@functools.partial(jax.jit, static_argnames="shape")
def _sample(key: jax.Array, mu: jax.Array, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.randint(label_key, shape[:1], 0, 2, jnp.int32)
    noise = jax.random.normal(noise_key, shape, jnp.float32)
    return noise + jnp.where(labels == 1, mu.astype(jnp.float32), 0)[:, None], labels

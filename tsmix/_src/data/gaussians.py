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
    """Inputs `[N, dim]` and labels `[N]`: equally likely, class 0 is N(0, I), class 1 N(mu 1, I).

    >>> import jax, tsmix.data
    >>> inputs, labels = tsmix.data.sample_gaussians(jax.random.key(0), 8, mu=0.25)
    >>> inputs.shape, tsmix.data.gaussian_posterior_logits(inputs, mu=0.25).shape
    ((8, 300), (8, 2))
    """
    shape = (
        arguments.require_int("num_examples", num_examples, 0),
        arguments.require_int("dim", dim, 1),
    )
    return _sample(key, arguments.bounded_scalar("mu", mu, -math.inf), shape)


def gaussian_posterior_logits(inputs: ArrayLike, *, mu: jax.typing.ArrayLike) -> jax.Array:
    """The logits `[..., 2]` of the true class probabilities at inputs `[..., dim]`."""
    points = arguments.widen(jnp.asarray(arguments.as_floats("inputs", inputs)))
    shift = arguments.bounded_scalar("mu", mu, -math.inf).astype(points.dtype)
    return logits_from_binary(shift * (points - shift / 2).sum(-1))


@functools.partial(jax.jit, static_argnames="shape")
def _sample(key: jax.Array, mu: jax.Array, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.randint(label_key, shape[:1], 0, 2, jnp.int32)
    noise = jax.random.normal(noise_key, shape, jnp.float32)
    return noise + jnp.where(labels == 1, mu.astype(jnp.float32), 0)[:, None], labels

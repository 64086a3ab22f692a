"""Overlap made to order: Section 5.1's two Gaussians, and Section 5.2's label noise."""

import functools
import math

import jax
import jax.numpy as jnp

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.conversions import logits_from_binary
from tsmix._src.core.sharding import kernel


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


def paired_label_noise(
    key: jax.Array, labels: ArrayLike, *, num_classes: int, rate: jax.typing.ArrayLike
) -> jax.Array:
    """Changes each label, with probability `rate`, to its class's partner.

    Each class's partner is one other class, drawn at random; the pairing need not be mutual. With
    one key, every rate has the same partners, and a higher rate flips the lower one's rows too.

    Args:
      key: A random key.
      labels: Integers of any shape. One outside `[0, num_classes)` stays, for the loss to report.
      num_classes: The number of classes.
      rate: From 0 to 1. A traced value outside that makes every label -1.

    Returns:
      Int32 labels of the same shape.

    Raises:
      ValueError: If `rate` or `num_classes` is out of range.
      TypeError: If `labels` are not integers.

    Example:
      >>> import jax, tsmix
      >>> tsmix.data.paired_label_noise(jax.random.key(0), [0, 1], num_classes=2, rate=1).tolist()
      [1, 0]
    """
    arguments.require_int("num_classes", num_classes, 2)
    share = arguments.bounded_scalar("rate", rate, 0, 1)
    given = arguments.as_array("labels", labels)
    if not arguments.is_integral(given):
        raise TypeError(f"labels must be integers, not {given.dtype}")
    return _add_noise(key, arguments.as_indices(given), share, num_classes)


@kernel(static_argnums=3, like=lambda _, labels, *__: labels)
def _add_noise(key: jax.Array, labels: jax.Array, share: jax.Array, num_classes: int) -> jax.Array:
    classes = labels.astype(jnp.int32)
    partner_key, flip_key = jax.random.split(key)
    offsets = jax.random.randint(partner_key, (num_classes,), 1, num_classes, jnp.int32)
    flip = jax.random.uniform(flip_key, classes.shape, jnp.float32) < share
    flip &= validity.in_range(classes, num_classes)
    noisy = jnp.where(flip, (classes + offsets[classes]) % num_classes, classes)
    return jnp.where((share >= 0) & (share <= 1), noisy, -1)

"""Section 5.2's label noise, which makes each class overlap with one other."""

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.sharding import kernel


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

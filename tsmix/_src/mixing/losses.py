"""The cross-entropy."""

import jax
import jax.numpy as jnp

from tsmix._src.core import arguments, formulas, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.formulas import label_gap, soft_labels
from tsmix._src.core.intake import prepare
from tsmix._src.core.jax_arrays import row_sums
from tsmix._src.core.predictions import Predictions, blank_masked
from tsmix._src.core.sharding import kernel


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    label_smoothing: jax.typing.ArrayLike = 0.0,
) -> jax.Array:
    """The loss `-sum_k y_k log softmax(z)_k` of each example, in nats.

    Args:
      logits: `[..., K]`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      mask: Booleans `[...]`. Where it is false, the loss and its gradient are 0.
      label_smoothing: The share of each label that is spread evenly over all K classes.

    Returns:
      Losses `[...]`, float32 or wider; NaN for a row with a bad value.

    Raises:
      ValueError: If the shapes do not fit, or `label_smoothing` is outside `[0, 1]`.
      TypeError: For an array of the wrong dtype.

    Example:
      >>> import tsmix
      >>> losses = tsmix.softmax_cross_entropy([[0.0, 0.0], [9.0, 1.0]], [1, 0], mask=[True, False])
      >>> [round(float(loss), 4) for loss in losses]
      [0.6931, 0.0]
    """
    smoothing = arguments.bounded_scalar("label_smoothing", label_smoothing, 0, 1)
    unsmoothed = arguments.is_concrete(smoothing) and smoothing == 0
    examples = prepare(logits, labels, mask, kinds=("logits",))
    return _softmax_cross_entropy(examples, None if unsmoothed else smoothing)


@kernel(like=lambda examples, _: examples.scores)
def _softmax_cross_entropy(examples: Predictions, smoothing: jax.Array | None) -> jax.Array:
    logits = blank_masked(examples.scores, examples.mask)
    labels = blank_masked(examples.labels, examples.mask)
    valid = validity.valid_labels(labels, examples.num_classes)
    if smoothing is not None:
        targets = soft_labels(labels, examples.num_classes, arguments.wide_dtype(logits, labels))
        share = smoothing.astype(targets.dtype)
        labels = (1 - share) * targets + share / examples.num_classes
        valid &= (share >= 0) & (share <= 1)
    losses = validity.poison(cross_entropy(logits, labels), valid)
    return losses if examples.mask is None else jnp.where(examples.mask, losses, 0)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The bare formula, with a quicker gradient."""
    if arguments.is_floating(labels):
        return formulas.cross_entropy(logits, labels)
    return _of_hard_labels(arguments.widen(logits), labels)


_of_hard_labels = jax.custom_jvp(formulas.cross_entropy)


@_of_hard_labels.defjvp
def _of_hard_labels_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Written out, the gradient is one pass over the logits, with no scatter."""
    logits, labels = primals
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    masses = jnp.exp(logits - top)
    (norm,) = row_sums(masses)
    slope = masses * (1 / norm)[..., None] - soft_labels(labels, logits.shape[-1], logits.dtype)
    return jnp.log(norm) + label_gap(logits, top, labels), jnp.sum(slope * tangents[0], axis=-1)

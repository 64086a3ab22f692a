"""What training minimises: the cross-entropy, or the loss of any `Objective`."""

import dataclasses
from collections.abc import Callable
from typing import Any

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
    if arguments.is_floating(labels):
        losses = formulas.cross_entropy(logits, labels)
    else:
        losses = _of_hard_labels(arguments.widen(logits), labels)
    losses = validity.poison(losses, valid)
    return losses if examples.mask is None else jnp.where(examples.mask, losses, 0)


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


@dataclasses.dataclass(frozen=True)
class Objective:
    """A training method: change the batch, apply the model, and minimise the mean loss of its rows.

    The default is ERM. Both functions are traced by JAX, and see the whole batch on any number of
    devices.

    Attributes:
      transform: `(key, inputs, soft_labels) -> (inputs, soft_labels)`, with soft labels
        `[N, ..., K]` and a new key at each step. It may change the number of rows. None changes
        nothing.
      loss: `(logits, soft_labels) -> losses`, one for each soft label that `transform` returned.

    Raises:
      TypeError: If either cannot be called.

    Example:
      >>> import functools, jax, tsmix
      >>> def brier(logits, soft_labels):
      ...     return ((jax.nn.softmax(logits) - soft_labels) ** 2).sum(-1)
      >>> mix = functools.partial(tsmix.mixup, num_classes=10, d=4)
      >>> objective = tsmix.training.Objective(mix, brier)
    """

    transform: Callable[[jax.Array, Any, jax.Array], tuple[Any, jax.Array]] | None = None
    loss: Callable[[jax.Array, jax.Array], jax.Array] = softmax_cross_entropy

    def __post_init__(self) -> None:
        if not (self.transform is None or callable(self.transform)) or not callable(self.loss):
            raise TypeError(f"transform and loss must be functions, not as in {self!r}")


def transformed(
    objective: Objective, key: jax.Array, inputs: Any, targets: jax.Array
) -> tuple[Any, jax.Array]:
    if objective.transform is None:
        return inputs, targets
    batch = objective.transform(key, inputs, targets)
    count, *rest = targets.shape
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, targets = jax.tree.map(jnp.asarray, batch[0]), jnp.asarray(batch[1])
        fitting = {(*leaf.shape[:1], *rest) for leaf in jax.tree.leaves(inputs)}
        has_rows = targets.ndim > len(rest) and (targets.size > 0 or count == 0)
        if has_rows and fitting == {targets.shape}:
            return inputs, targets if arguments.is_floating(targets) else arguments.widen(targets)
    raise ValueError(
        "the objective's transform must return inputs [M, ...] and soft labels "
        f"[M, {', '.join(map(str, rest))}], with M > 0, not shapes {jax.tree.map(jnp.shape, batch)}"
    )


def row_losses(objective: Objective, logits: jax.Array, targets: jax.Array) -> jax.Array:
    if logits.shape != targets.shape:
        hint = "; pass the labels of exactly num_classes tokens through jax.nn.one_hot"
        raise ValueError(
            f"the model's logits must have shape {targets.shape}, (rows, num_classes), "
            f"not {logits.shape}" + (hint if logits.shape[:-1] == targets.shape else "")
        )
    losses = objective.loss(arguments.widen(logits), targets)
    if getattr(losses, "shape", None) != targets.shape[:-1]:
        raise ValueError(
            f"the objective's loss must return one loss a row, of shape {targets.shape[:-1]}, not "
            f"{jax.tree.map(jnp.shape, losses)}; sum over the classes, but not over the rows"
        )
    # A loss that takes the labels' argmax would hide a bad one.
    return validity.poison(arguments.widen(losses), ~jnp.isnan(targets).any(-1))

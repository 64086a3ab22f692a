"""What a training step minimises."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.core import arguments, validity
from tsmix._src.mixing.losses import softmax_cross_entropy

_ONE_HOT = "; give the labels of exactly num_classes tokens as jax.nn.one_hot(labels, num_classes)"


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
    batch, (count, *rest) = objective.transform(key, inputs, targets), targets.shape
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, targets = jax.tree.map(jnp.asarray, batch[0]), jnp.asarray(batch[1])
        rows = {(*leaf.shape[:1], *rest) for leaf in jax.tree.leaves(inputs)}
        if rows == {targets.shape} and targets.ndim > len(rest) and (targets.size or not count):
            return inputs, targets if arguments.is_floating(targets) else arguments.widen(targets)
    raise ValueError(
        "the objective's transform must return inputs [M, ...] and soft labels "
        f"[M, {', '.join(map(str, rest))}], with M > 0, not shapes {jax.tree.map(jnp.shape, batch)}"
    )


def row_losses(objective: Objective, logits: jax.Array, targets: jax.Array) -> jax.Array:
    if logits.shape != targets.shape:
        raise ValueError(
            f"the model's logits must have shape {targets.shape}, (rows, num_classes), "
            f"not {logits.shape}" + (_ONE_HOT if logits.shape[:-1] == targets.shape else "")
        )
    losses = objective.loss(arguments.widen(logits), targets)
    if getattr(losses, "shape", None) != targets.shape[:-1]:
        raise ValueError(
            f"the objective's loss must return one loss a row, of shape {targets.shape[:-1]}, not "
            f"{jax.tree.map(jnp.shape, losses)}; sum over the classes, but not over the rows"
        )
    # A loss that takes the labels' argmax would hide a bad one.
    return validity.poison(arguments.widen(losses), ~jnp.isnan(targets).any(-1))

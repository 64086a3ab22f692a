"""What a model is told of a forward pass, and how Flax's modules of either kind heed it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

Variables: TypeAlias = dict[str, Any]

# The usual names of a module's mode flag, with each one's value in training.
MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """What an apply function `(variables, inputs, forward) -> (logits, updates)` is told.

    `updates` maps the names of the collections that changed, such as `"batch_stats"`, to their
    new values.

    Attributes:
      mode: `"train"`; `"eval"`, with stored statistics; or `"batch_stats"`, which normalises and
        updates statistics as in training, but without dropout.
      key: This device's random key.
      axis_name: The axis over which to synchronise batch statistics; None on one device.
      mask: Booleans `[N]`, false for rows that only pad this device's share; None if none do.
    """

    mode: Literal["train", "eval", "batch_stats"]
    key: jax.Array
    axis_name: str | None = None
    mask: jax.Array | None = None


def mode_flags(module: Any, train: bool) -> dict[str, Any]:
    accepted = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in MODE_FLAGS.items() if name in accepted}


def on_whole_batch(
    forward: ForwardPass, call: Callable, x: jax.Array, *args: Any, mask: Any = None, **kwargs: Any
) -> jax.Array:
    """Flax's batch norm weighs devices equally, which is wrong when they keep unequal shares."""
    if forward.axis_name is None or (forward.mask is None and mask is None):
        return call(x, *args, mask=mask, **kwargs)
    kept = jnp.broadcast_to(True if mask is None else mask, x.shape)
    if forward.mask is not None:
        if len(x) % len(forward.mask):
            raise ValueError(
                f"batch norm got shape {x.shape}, whose first axis is not the batch; "
                "use a batch size that the number of devices divides"
            )
        rows = jnp.repeat(forward.mask, len(x) // len(forward.mask))
        kept &= rows.reshape(-1, *(1,) * (x.ndim - 1))
    whole, kept = jax.lax.all_gather((x, kept), forward.axis_name, tiled=True)
    outputs = call(whole, *args, mask=kept, **kwargs)
    start = jax.lax.axis_index(forward.axis_name) * len(x)
    return jax.lax.dynamic_slice_in_dim(outputs, start, len(x))

"""The one way in which training calls a model, its adapter for Linen, and `predict`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments
from tsmix._src.models.layers import ExamplesLastBatchNorm
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import Share, as_devices, outside_mesh, replicate, replicated_map

Variables: TypeAlias = dict[str, Any]

# The usual names of a module's mode flag, with each one's value in training.
_MODE_FLAGS = {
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


ApplyFn: TypeAlias = Callable[[Variables, Any, ForwardPass], tuple[jax.Array, Variables]]
Model: TypeAlias = nn.Module | ApplyFn


def as_apply_fn(model: Model) -> ApplyFn:
    """The function through which training calls a model, to wrap it or to look at it.

    Equal modules give equal functions, so they share their compiled steps.

    Args:
      model: As for `make_train_step`.

    Returns:
      `(variables, inputs, forward) -> (logits, updates)`; see `ForwardPass`.

    Raises:
      TypeError: If `model` is neither a Linen module nor such a function.

    Example:
      >>> import jax, numpy as np
      >>> from tsmix import models, training
      >>> apply_fn = training.as_apply_fn(models.MLP(2, widths=()))
      >>> params = {"head": {"kernel": np.ones((4, 2)), "bias": np.zeros(2)}}
      >>> forward = training.ForwardPass("eval", jax.random.key(0))
      >>> apply_fn({"params": params}, np.ones((1, 4)), forward)[0].tolist()
      [[4.0, 4.0]]
    """
    if isinstance(model, nn.Module):
        return _LinenApply(model if _has_hash(model) else id(model), model)
    if not callable(model) or hasattr(model, "iter_modules"):
        raise TypeError(
            "model must be a Flax Linen module or a function (variables, inputs, forward) -> "
            f"(logits, updates), not {type(model).__name__}"
        )
    return hashable(model)


def hashable(function: Any) -> Any:
    """A function without a hash may be changed later, so it shares no compiled program."""
    return function if _has_hash(function) else functools.partial(function)


def mode_flags(module: Any, train: bool) -> dict[str, Any]:
    accepted = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in _MODE_FLAGS.items() if name in accepted}


@dataclasses.dataclass(frozen=True)
class _LinenApply:
    identity: Any
    module: nn.Module = dataclasses.field(compare=False)

    def __call__(
        self, variables: Variables, inputs: Any, forward: ForwardPass
    ) -> tuple[jax.Array, Variables]:
        train = forward.mode != "eval"
        with nn.intercept_methods(functools.partial(_adapt_layer, forward)):
            logits, updates = self.module.apply(
                variables,
                inputs,
                **mode_flags(self.module, train),
                rngs={"dropout": forward.key, "params": jax.random.fold_in(forward.key, 1)},
                mutable=[name for name in variables if train and name != "params"],
            )
        return logits, dict(updates)


def _has_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:  # a list among its attributes, say
        return False
    return True


def _adapt_layer(
    forward: ForwardPass, call: Callable, args: tuple, kwargs: dict, context: Any
) -> Any:
    """Makes the layers of any module heed the forward pass, though it knows nothing of it."""
    layer = context.module
    if context.method_name != "__call__" or forward.mode == "eval":
        return call(*args, **kwargs)
    if isinstance(layer, nn.Dropout) and forward.mode == "batch_stats":
        return args[0] if args else kwargs["inputs"]
    if not isinstance(layer, nn.BatchNorm | ExamplesLastBatchNorm):
        return call(*args, **kwargs)

    if layer.axis_name != forward.axis_name:
        # A twin on the same variables, whose call comes back here.
        assert layer.scope is not None
        twin = layer.clone(parent=layer.scope.rewound(), axis_name=forward.axis_name)
        return twin(*args, **kwargs)
    if isinstance(layer, ExamplesLastBatchNorm):
        return call(*args, **{**kwargs, "mask": forward.mask})
    even = forward.axis_name is None or (forward.mask is None and kwargs.get("mask") is None)
    if even or context.orig_method.func is not inspect.unwrap(nn.BatchNorm.__call__):
        return call(*args, **kwargs)  # a subclass comes back here through super()
    return _on_whole_batch(forward, call, *args, **kwargs)


def _on_whole_batch(
    forward: ForwardPass, call: Callable, x: jax.Array, *args: Any, mask: Any = None, **kwargs: Any
) -> jax.Array:
    """`nn.BatchNorm` weighs devices equally, which is wrong when they keep unequal shares."""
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
    start = jax.lax.axis_index(forward.axis_name) * len(x)  # type: ignore[arg-type]
    return jax.lax.dynamic_slice_in_dim(outputs, start, len(x))


@outside_mesh
def predict(
    model: Model,
    variables: Mapping[str, Any],
    inputs: Any,
    *,
    batch_size: int = 500,
    use_batch_stats: bool = False,
    devices: Sequence[jax.Device] | None = None,
) -> np.ndarray:
    """Applies a model to a whole data set, a batch at a time, across devices.

    Args:
      model: As for `make_train_step`.
      variables: The model's.
      inputs: As for `train`.
      batch_size: Rows at a time, over all devices together.
      use_batch_stats: Normalise with the statistics of each batch, not the stored ones. A
        prediction then depends on the other rows of its batch.
      devices: By default, every local device.

    Returns:
      The logits `[N, K]` of every row, in order.

    Raises:
      ValueError: If `inputs` is empty, or its arrays differ in length.

    Example:
      >>> import numpy as np
      >>> from tsmix import models, training
      >>> params = {"head": {"kernel": np.ones((4, 2)), "bias": np.zeros(2)}}
      >>> training.predict(models.MLP(2, widths=()), {"params": params}, np.ones((1, 4))).tolist()
      [[4.0, 4.0]]
    """
    count = count_rows(inputs)
    size = min(arguments.require_int("batch_size", batch_size, 1), count)
    mode = "batch_stats" if use_batch_stats else "eval"
    program = one_pass(as_apply_fn(model), mode, as_devices(devices), logits=True)
    variables = replicate(dict(variables), as_devices(devices))
    logits = []
    for start in range(0, count, size):
        # Where rows do not affect each other, a full last batch spares a compilation.
        stop = min(start + size, count) if use_batch_stats else start + size
        logits.append(program(variables, take_rows(inputs, np.arange(start, stop) % count)))
    return np.concatenate(logits)[:count]


@functools.lru_cache(maxsize=32)
def one_pass(
    apply_fn: ApplyFn, mode: Any, devices: tuple[jax.Device, ...], *, logits: bool
) -> Callable[[Variables, Any], Any]:
    """A pass outside training, which gives a batch's logits or else the model's updates."""

    def run(variables: Variables, inputs: Any) -> Any:
        share = Share(count_rows(inputs), len(devices))
        forward = ForwardPass(mode, jax.random.key(0), share.axis_name, share.mask)
        outputs, updates = apply_fn(variables, share.take(inputs), forward)
        return share.gather(outputs) if logits else share.average(updates)

    return replicated_map(run, devices)

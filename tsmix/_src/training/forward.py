"""The one way in which training calls a model of any kind, and `predict`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

from tsmix._src.core import arguments
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import Share, as_devices, outside_mesh, replicate, replicated_map
from tsmix._src.training.linen_modules import LinenApply
from tsmix._src.training.nnx_modules import NnxApply, variables_of
from tsmix._src.training.passes import ForwardPass, Variables

ApplyFn: TypeAlias = Callable[[Variables, Any, ForwardPass], tuple[jax.Array, Variables]]
Model: TypeAlias = nn.Module | nnx.Module | ApplyFn


def as_apply_fn(model: Model) -> ApplyFn:
    """The function through which training calls a model, to wrap it or to look at it.

    Equal modules give equal functions, so they share their compiled steps.

    Args:
      model: As for `make_train_step`.

    Returns:
      `(variables, inputs, forward) -> (logits, updates)`; see `ForwardPass`.

    Raises:
      TypeError: If `model` is neither a Flax module nor such a function.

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
        return LinenApply(model if _has_hash(model) else id(model), model)
    if isinstance(model, nnx.Module):
        return hashable(NnxApply.of(model))
    if not callable(model):
        raise TypeError(
            "model must be a Flax module or a function (variables, inputs, forward) -> "
            f"(logits, updates), not {type(model).__name__}"
        )
    return hashable(model)


def hashable(function: Any) -> Any:
    """A function without a hash may be changed later, so it shares no compiled program."""
    return function if _has_hash(function) else functools.partial(function)


def _has_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:  # a list among its attributes, say
        return False
    return True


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
      variables: The model's, as in `TrainState`. For an NNX module, `nnx.state(model)` serves too.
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
    if isinstance(model, nnx.Module) and isinstance(variables, nnx.State):
        variables = variables_of(model, variables)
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

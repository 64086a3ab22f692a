"""A model's logits for a whole data set."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import Share, as_devices, outside_mesh, replicate, replicated_map
from tsmix._src.training.forward import ApplyFn, Model, Variables, apply_to_share, as_apply_fn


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
    program = _logits_program(as_apply_fn(model), mode, as_devices(devices))
    variables = replicate(dict(variables), as_devices(devices))
    logits = []
    for start in range(0, count, size):
        # Where rows do not affect each other, a full last batch spares a compilation.
        stop = min(start + size, count) if use_batch_stats else start + size
        logits.append(program(variables, take_rows(inputs, np.arange(start, stop) % count)))
    return np.concatenate(logits)[:count]


@functools.lru_cache(maxsize=16)
def _logits_program(
    apply_fn: ApplyFn, mode: str, devices: tuple[jax.Device, ...]
) -> Callable[..., jax.Array]:
    def logits(variables: Variables, inputs: Any) -> jax.Array:
        share = Share(count_rows(inputs), len(devices))
        return share.gather(apply_to_share(apply_fn, mode, share, variables, inputs)[0])

    return replicated_map(logits, devices)

"""Forward passes over a whole data set: predictions, and fresh batch-norm statistics."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import Share, as_devices, outside_mesh, replicate, replicated_map
from tsmix._src.training.forward import ApplyFn, ForwardPass, Model, Variables, as_apply_fn

_HUGE = 2.0**50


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


@outside_mesh
def reestimate_batch_stats(
    model: Model,
    variables: Mapping[str, Any],
    inputs: Any,
    *,
    batch_size: int = 500,
    devices: Sequence[jax.Device] | None = None,
) -> Variables:
    """Measures batch norm's statistics afresh on a whole data set.

    Call it with the clean training inputs after Mixup. The running averages describe mixed
    inputs, whose variance is smaller, and with them a model can score at chance.

    Args:
      model: As for `make_train_step`.
      variables: The model's.
      inputs: As for `train`.
      batch_size: The rows are shuffled into batches of nearly equal size, at most this.
      devices: By default, every local device.

    Returns:
      `variables` with new `"batch_stats"`: each layer's `mean` and `var` pooled over the batches,
      whatever its momentum. A frozen layer keeps its own.

    Raises:
      ValueError: If `inputs` is empty, or its arrays differ in length.

    Example:
      >>> import flax.linen as nn, jax, numpy as np
      >>> from tsmix import training
      >>> norm, x = nn.BatchNorm(), np.float32([[1], [3]])
      >>> variables = norm.init(jax.random.key(0), x, use_running_average=True)
      >>> fresh = training.reestimate_batch_stats(norm, variables, x)
      >>> round(float(fresh["batch_stats"]["mean"][0]), 3)
      2.0
    """
    count = count_rows(inputs)
    num_batches = -(-count // arguments.require_int("batch_size", batch_size, 1))
    variables = dict(variables)
    if not jax.tree.leaves(variables.get("batch_stats")):
        return variables
    program = _statistics_program(as_apply_fn(model), as_devices(devices))
    on_device = replicate(variables, as_devices(devices))
    batches = np.array_split(np.random.default_rng(0).permutation(count), num_batches)
    old = jax.tree.map(np.asarray, variables["batch_stats"])

    def filled(frozen: Any, value: float) -> Variables:
        """The variables, with all statistics but the frozen ones at `value`."""
        start = jax.tree.map(lambda f, x: np.where(f, x, value).astype(x.dtype), frozen, old)
        return on_device | {"batch_stats": replicate(start, as_devices(devices))}

    def update(start: Variables, rows: np.ndarray) -> Any:
        stats = program(start, take_rows(inputs, rows))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), stats)

    # A layer stores m * old + (1 - m) * measured, so a huge old value shows its momentum m. A
    # frozen layer has m = 1; it must then be left alone, since later ones measure its outputs.
    probe = update(filled(jax.tree.map(lambda _: False, old), _HUGE), batches[0])
    frozen = jax.tree.map(lambda x: np.abs(x / _HUGE - 1) < 1e-6, probe)
    if any(map(np.any, jax.tree.leaves(frozen))):
        probe = update(filled(frozen, _HUGE), batches[0])
    shares = jax.tree.map(lambda f, x: np.where(f, 1, 1 - x / _HUGE), frozen, probe)

    zeroed, pooled, seen = filled(frozen, 0), None, 0
    for rows in batches:
        measured = jax.tree.map(np.divide, update(zeroed, rows), shares)
        seen += len(rows)
        pooled = measured if pooled is None else _pool(pooled, measured, len(rows) / seen)
    variables["batch_stats"] = jax.tree.map(
        lambda old, new: jnp.asarray(new, old.dtype), on_device["batch_stats"], pooled
    )
    return variables


def _pool(pooled: Any, new: Any, weight: float) -> Any:
    def is_layer(node: Any) -> bool:
        return isinstance(node, Mapping) and set(node) == {"mean", "var"}

    def pool(a: Any, b: Any) -> Any:
        if not is_layer(a):
            return a + weight * (b - a)
        between = weight * (1 - weight) * (b["mean"] - a["mean"]) ** 2
        return type(a)(mean=pool(a["mean"], b["mean"]), var=pool(a["var"], b["var"]) + between)

    return jax.tree.map(pool, pooled, new, is_leaf=is_layer)


def _forward(
    apply_fn: ApplyFn, mode: Any, share: Share, variables: Variables, inputs: Any
) -> tuple[jax.Array, Variables]:
    forward = ForwardPass(mode, jax.random.key(0), share.axis_name, share.mask)
    return apply_fn(variables, share.take(inputs), forward)


@functools.lru_cache(maxsize=16)
def _logits_program(
    apply_fn: ApplyFn, mode: str, devices: tuple[jax.Device, ...]
) -> Callable[..., jax.Array]:
    def logits(variables: Variables, inputs: Any) -> jax.Array:
        share = Share(count_rows(inputs), len(devices))
        return share.gather(_forward(apply_fn, mode, share, variables, inputs)[0])

    return replicated_map(logits, devices)


@functools.lru_cache(maxsize=16)
def _statistics_program(apply_fn: ApplyFn, devices: tuple[jax.Device, ...]) -> Callable[..., Any]:
    def statistics(variables: Variables, inputs: Any) -> Any:
        share = Share(count_rows(inputs), len(devices))
        _, updates = _forward(apply_fn, "batch_stats", share, variables, inputs)
        return share.average(updates["batch_stats"])

    return replicated_map(statistics, devices)

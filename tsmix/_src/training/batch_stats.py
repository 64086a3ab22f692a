"""Measures batch norm's statistics afresh, on a whole data set."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.training import nnx_modules
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import Share, as_devices, outside_mesh, replicate, replicated_map
from tsmix._src.training.forward import ApplyFn, Model, Variables, apply_to_share, as_apply_fn

if TYPE_CHECKING:
    from flax import nnx

_HUGE = 2.0**50


@outside_mesh
def reestimate_batch_stats(
    model: "Model | nnx.Module",
    variables: Mapping[str, Any],
    inputs: Any,
    *,
    batch_size: int = 500,
    devices: Sequence[jax.Device] | None = None,
) -> Variables:
    """Measures batch norm's statistics afresh on a whole data set.

    Call it with the clean training inputs after a Mixup loop of your own; `train` does so itself.
    The running averages describe mixed inputs, whose variance is smaller.

    Args:
      model: As for `make_train_step`, or an NNX module, which is updated in place.
      variables: The model's; for an NNX module, `nnx.state(model)`.
      inputs: As for `train`.
      batch_size: The rows are shuffled into batches of nearly equal size, at most this.
      devices: By default, every local device. An NNX module runs on the first of them.

    Returns:
      `variables` with new `"batch_stats"`: each layer's `mean` and `var` pooled over the batches,
      whatever its momentum. A frozen layer keeps its own. For an NNX module, its new state.

    Raises:
      ValueError: If `inputs` is empty, or its arrays differ in length. Also if the model has
        statistics that cannot be measured, as when every layer is frozen.
      TypeError: If `model` is of another type.

    Example:
      >>> import flax.linen as nn, jax, numpy as np
      >>> from tsmix import training
      >>> norm, x = nn.BatchNorm(), np.float32([[1], [3]])
      >>> variables = norm.init(jax.random.key(0), x, use_running_average=True)
      >>> fresh = training.reestimate_batch_stats(norm, variables, x)
      >>> round(float(fresh["batch_stats"]["mean"][0]), 3)
      2.0
    """
    batches = shuffled_batches(inputs, arguments.require_int("batch_size", batch_size, 1))
    chosen = as_devices(devices)
    if nnx_modules.is_module(model):
        apply_fn, own = nnx_modules.as_function(model, variables)
        # Its layers know nothing of our device axis, nor of padded rows.
        fresh = _reestimate(apply_fn, own, inputs, batches, chosen[:1])
        return nnx_modules.update(model, fresh["batch_stats"])
    return _reestimate(as_apply_fn(model), dict(variables), inputs, batches, chosen)


def shuffled_batches(inputs: Any, batch_size: int) -> list[np.ndarray]:
    count = count_rows(inputs)
    return np.array_split(np.random.default_rng(0).permutation(count), -(-count // batch_size))


def has_batch_stats(variables: Variables) -> bool:
    return bool(jax.tree.leaves(variables.get("batch_stats")))


def measure(
    apply_fn: ApplyFn,
    variables: Variables,
    inputs: Any,
    batches: list[np.ndarray],
    devices: tuple[jax.Device, ...],
) -> Any:
    """New `"batch_stats"` from those batches of rows; None if the model updates no average."""
    program = _statistics_program(apply_fn, devices)
    on_device = replicate(variables, devices)
    old = jax.tree.map(np.asarray, variables["batch_stats"])

    def filled(kept: Any, value: float) -> Variables:
        """The variables, with all statistics but the kept ones at `value`."""
        start = jax.tree.map(lambda k, x: np.where(k, x, value).astype(x.dtype), kept, old)
        return on_device | {"batch_stats": replicate(start, devices)}

    def update(start: Variables, rows: np.ndarray) -> Any:
        stats = program(start, take_rows(inputs, rows))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), stats)

    # A layer stores m * old + (1 - m) * measured, so a huge old value shows its momentum m. A
    # frozen layer has m = 1; it must then be left alone, since later ones measure its outputs.
    counters = jax.tree.map(lambda x: not arguments.is_floating(x), old)
    probe = update(filled(counters, _HUGE), batches[0])
    kept = jax.tree.map(np.logical_or, counters, _is_no_average(probe))
    if all(map(np.all, jax.tree.leaves(kept))):
        return None
    if any(map(np.any, jax.tree.leaves(kept))):
        probe = update(filled(kept, _HUGE), batches[0])
    shares = jax.tree.map(lambda k, x: np.where(k, 1, 1 - x / _HUGE), kept, probe)

    zeroed, pooled, seen = filled(kept, 0), None, 0
    for rows in batches:
        measured = jax.tree.map(np.divide, update(zeroed, rows), shares)
        if pooled is None:
            _require_running_averages(old, update(on_device, rows), measured, shares, kept)
        seen += len(rows)
        pooled = measured if pooled is None else _pool(pooled, measured, len(rows) / seen)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(pooled)):
        raise ValueError(
            "the measured statistics are not finite; check that the inputs and the variables are "
            "finite, and keep the statistics in float32"
        )
    return jax.tree.map(
        lambda k, x, new: jnp.asarray(np.where(k, x, new), jnp.result_type(x)), kept, old, pooled
    )


def _reestimate(
    apply_fn: ApplyFn,
    variables: Variables,
    inputs: Any,
    batches: list[np.ndarray],
    devices: tuple[jax.Device, ...],
) -> Variables:
    if not has_batch_stats(variables):
        _require_no_other_statistics(apply_fn, variables, take_rows(inputs, batches[0]))
        return variables
    stats = measure(apply_fn, variables, inputs, batches, devices)
    if stats is None and _holds_a_layer(variables["batch_stats"]):
        raise ValueError(
            "no batch norm layer updated its statistics, so none can be measured; pass the model "
            "as it is built for training, or give its call a flag named `train`"
        )
    return variables if stats is None else variables | {"batch_stats": stats}


def _require_no_other_statistics(apply_fn: ApplyFn, variables: Variables, batch: Any) -> None:
    """Tracing the model also lets Linen say that a collection is missing."""
    share = Share(count_rows(batch), 1)
    trace = functools.partial(apply_to_share, apply_fn, "batch_stats", share, variables)
    _, updates = jax.eval_shape(trace, batch)
    others = [tree for name, tree in variables.items() if name != "params"]
    if has_batch_stats(updates) or _holds_a_layer([others, updates]):
        raise ValueError(
            'the model has batch statistics, but variables holds none under "batch_stats" (its '
            f"keys are {list(variables)}); keep them there, or pass an NNX module itself as model"
        )


def _require_running_averages(old: Any, new: Any, measured: Any, shares: Any, kept: Any) -> None:
    """What a layer measures must not depend on what it stores, as in batch renormalisation."""
    trees = map(jax.tree.leaves, (old, new, measured, shares, kept))
    for before, after, value, share, is_kept in zip(*trees, strict=True):
        error = np.where(is_kept, 0, after - (1 - share) * before - share * value)
        rounding = 8 * float(jnp.finfo(jnp.result_type(before, float)).eps) * np.abs(after)
        if np.any(np.abs(error) > rounding + 0.01 * share * (np.abs(value).max() + 1e-3)):
            raise ValueError(
                "the model reads its stored statistics while it trains, or they are no running "
                "averages, so they cannot be measured afresh; update them in training mode on "
                "clean batches instead"
            )


def _is_no_average(probe: Any) -> Any:
    """What is frozen, or keeps nothing of its old value, as spectral norm's vector does."""

    def judge(node: Any) -> Any:
        if _is_layer(node):
            return jax.tree.map(lambda x: np.abs(x / _HUGE - 1) < 1e-6, node)
        return (np.abs(node / _HUGE - 1) < 1e-6) | (np.abs(node / _HUGE) < 1e-6)

    return jax.tree.map(judge, probe, is_leaf=_is_layer)


def _is_layer(node: Any) -> bool:
    return isinstance(node, Mapping) and set(node) == {"mean", "var"}


def _holds_a_layer(tree: Any) -> bool:
    return any(map(_is_layer, jax.tree.leaves(tree, is_leaf=_is_layer)))


def _pool(pooled: Any, new: Any, weight: float) -> Any:
    def pool(a: Any, b: Any) -> Any:
        if not _is_layer(a):
            return a + weight * (b - a)
        between = weight * (1 - weight) * (b["mean"] - a["mean"]) ** 2
        return type(a)(
            {"mean": pool(a["mean"], b["mean"]), "var": pool(a["var"], b["var"]) + between}
        )

    return jax.tree.map(pool, pooled, new, is_leaf=_is_layer)


@functools.lru_cache(maxsize=16)
def _statistics_program(apply_fn: ApplyFn, devices: tuple[jax.Device, ...]) -> Callable[..., Any]:
    def statistics(variables: Variables, inputs: Any) -> Any:
        share = Share(count_rows(inputs), len(devices))
        _, updates = apply_to_share(apply_fn, "batch_stats", share, variables, inputs)
        return share.average(updates.get("batch_stats", variables["batch_stats"]))

    return replicated_map(statistics, devices)

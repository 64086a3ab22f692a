"""Batch norm's statistics of clean inputs, in place of running averages of mixed ones."""

import contextvars
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tsmix._src.core import arguments
from tsmix._src.mixing.losses import transformed
from tsmix._src.mixing.mixup import as_batch_labels, as_targets
from tsmix._src.mixing.neighbors import Neighborhoods
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import as_devices, outside_mesh, replicate
from tsmix._src.training.forward import ApplyFn, Model, as_apply_fn, one_pass
from tsmix._src.training.nnx_modules import put_batch_stats, require_own_state, variables_of
from tsmix._src.training.passes import Variables
from tsmix._src.training.step import CALLS, Outcome, Recipe, Step, TrainState, recipe_of

_HUGE = 2.0**50
_MEAN, _VAR, _COUNTER, _OTHER = range(4)  # what a stored value is
_LEAST_VALUES_COMPARED = 32
_REMEDY = (
    'or pass `batch_stats="running"`, and call reestimate_batch_stats with inputs as the model '
    "gets them in use"
)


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

    Call it with the clean training inputs after a Mixup loop of your own; `train` does so itself.
    The running averages describe mixed inputs, whose variance is smaller.

    Args:
      model: As for `make_train_step`.
      variables: The model's, as in `TrainState`. Or `nnx.state(model)`: that NNX module is then
        updated in place.
      inputs: As for `train`.
      batch_size: The rows are shuffled into batches of nearly equal size, at most this.
      devices: By default, every local device.

    Returns:
      `variables` with new `"batch_stats"`: each layer's `mean` and `var` pooled over the batches,
      whatever its momentum. A frozen layer keeps its own. For an NNX state, the new one.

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
    batches = _shuffled_batches(inputs, arguments.require_int("batch_size", batch_size, 1))
    apply_fn, devices = as_apply_fn(model), as_devices(devices)
    is_state = isinstance(variables, nnx.State) or "params" not in variables
    if not (isinstance(model, nnx.Module) and is_state):
        return _reestimate(apply_fn, dict(variables), inputs, batches, devices)
    require_own_state(model, variables)
    fresh = _reestimate(apply_fn, variables_of(model), inputs, batches, devices)
    put_batch_stats(model, fresh.get("batch_stats", {}))
    return nnx.state(model)  # type: ignore[return-value]


def has_batch_stats(variables: Variables) -> bool:
    return bool(jax.tree.leaves(variables.get("batch_stats")))


class CleanStats:
    """Gives `train`'s states those statistics, if its first step shows that the inputs change."""

    def __init__(self, step: Step, inputs: Any, batch_size: int, *, is_wanted: bool) -> None:
        self._step = step
        self._inputs = _own_rows(inputs)
        self._batch_size = batch_size
        self._recipe: Recipe | None = None  # of a step that changes the inputs
        self.awaits_a_step = is_wanted

    def step(self, state: TrainState, batch: Any, key: jax.Array) -> Outcome:
        if not self.awaits_a_step:
            return self._step(state, batch, key)
        self.awaits_a_step = False
        calls: list[tuple[Recipe, Any]] = []
        context = contextvars.copy_context()
        context.run(CALLS.set, calls)
        state, metrics = context.run(self._step, state, batch, key)
        # A wrapper may hide the recipe, or prepare the batch. Under `jit`, its batch is not seen.
        recipe, given = calls[0] if calls else (recipe_of(self._step), batch)
        if not all(map(arguments.is_concrete, jax.tree.leaves(given))):
            given = batch
        if recipe is not None and math.isfinite(metrics["loss"]):
            changed = _changed_inputs(recipe, given, key)
            if changed is not None:
                self._recipe = recipe
                self._require_measurable(state, _own_rows(batch[0]), _own_rows(changed))
        return state, metrics

    def renew(self, state: TrainState, num_batches: int | None = None) -> TrainState:
        """The state with the statistics of so many batches, if the running ones do not serve."""
        if self._recipe is None:
            return state
        batches = _shuffled_batches(self._inputs, self._batch_size)[:num_batches]
        apply_fn, devices = self._recipe.apply_fn, self._recipe.devices
        variables = _measured(apply_fn, state.variables, self._inputs, batches, devices)
        if variables is state.variables:
            return state
        return dataclasses.replace(state, variables=replicate(variables, devices))

    def _require_measurable(self, state: TrainState, clean: Any, changed: Any) -> None:
        """Now, and not once the training is over."""
        try:
            is_frozen = self.renew(state, 1) is state
        except Exception as error:  # a model refuses inputs in its own way
            cause = str(error).partition("\n")[0]
            raise ValueError(
                f"batch norm's statistics cannot be measured on the clean inputs ({cause}); give "
                f"train inputs that the model takes as they are, {_REMEDY}"
            ) from error
        if is_frozen:
            self._recipe = None
        elif jax.tree.structure(clean) == jax.tree.structure(changed):  # type: ignore[operator]
            jax.tree.map(_require_same_scale, clean, changed)


def _own_rows(inputs: Any) -> Any:
    return inputs.inputs if isinstance(inputs, Neighborhoods) else inputs


def _changed_inputs(recipe: Recipe, batch: tuple[Any, Any], key: jax.Array) -> Any:
    """Inputs on the scale that the model trains on; None if the objective leaves them alone."""
    inputs, labels = jax.device_get(batch)
    if recipe.keywords:
        return inputs if recipe.keywords["d"] else None
    labels = as_batch_labels(labels, count_rows(inputs), recipe.num_classes)
    transform = functools.partial(transformed, recipe.objective)
    arrays = key, inputs, as_targets(labels, recipe.num_classes)
    # By the program, since a transform may spare any one batch.
    program = jax.make_jaxpr(transform)(*arrays).jaxpr
    if program.invars[1:-1] == program.outvars[:-1]:
        return None
    return jax.jit(transform)(*arrays)[0]


def _require_same_scale(clean: jax.Array, changed: jax.Array) -> None:
    """A transform that also normalises leaves no way to know the inputs that the model will get."""
    before, after = np.asarray(clean, np.float32), np.asarray(changed, np.float32)
    if min(before.size, after.size) < _LEAST_VALUES_COMPARED or not before.std():
        return
    chance = 5 * after.std() / math.sqrt(after.size)
    is_moved = abs(after.mean() - before.mean()) > before.std() + chance
    if is_moved or not 1 / 20 < after.std() / before.std() < 10:
        raise ValueError(
            f"the step rescales its inputs, from {before.mean():.3g} ± {before.std():.3g} to "
            f"{after.mean():.3g} ± {after.std():.3g}, so batch norm's statistics cannot be "
            f"measured on them; rescale them before train or in the model, {_REMEDY}"
        )


def _shuffled_batches(inputs: Any, batch_size: int) -> list[np.ndarray]:
    count = count_rows(inputs)
    order = np.random.default_rng(0).permutation(count)
    return np.array_split(order, math.ceil(count / batch_size))


def _reestimate(
    apply_fn: ApplyFn, variables: Variables, inputs: Any, batches: list[np.ndarray], devices: tuple
) -> Variables:
    """As `_measured`, but batch norm that it would leave as it is gets an error."""
    if has_batch_stats(variables):
        fresh = _measured(apply_fn, variables, inputs, batches, devices)
        if fresh is variables and _holds_a_layer(variables["batch_stats"]):
            raise ValueError(
                "no batch norm layer updated its statistics, so none can be measured; pass the "
                "model as it is built for training, or give its call a flag named `train`"
            )
        return fresh
    # Calling the model also lets Linen say that a collection is missing.
    program = one_pass(apply_fn, "batch_stats", devices, logits=False)
    updates = program(variables, take_rows(inputs, batches[0]))
    if has_batch_stats(updates) or _holds_a_layer([variables | {"params": None}, updates]):
        raise ValueError(
            'the model has batch statistics, but variables holds none under "batch_stats" (its '
            f"keys are {list(variables)}); keep them there, or pass an NNX module itself as model"
        )
    return variables


def _measured(
    apply_fn: ApplyFn, variables: Variables, inputs: Any, batches: list[np.ndarray], devices: tuple
) -> Variables:
    """The variables with those rows' statistics; the very same if the model updates no average."""
    program = one_pass(apply_fn, "batch_stats", devices, logits=False)
    on_device = replicate(variables, devices)
    stats = variables["batch_stats"]
    old = _joined(stats)
    roles = _joined(jax.tree.map(_roles, stats, is_leaf=_is_layer))

    def update(start: np.ndarray, rows: np.ndarray) -> np.ndarray:
        current = on_device | {"batch_stats": _split(start, stats)}
        return _joined({**current, **program(current, take_rows(inputs, rows))}["batch_stats"])

    # A layer stores m * old + (1 - m) * measured, so a huge old value shows its momentum m. A
    # frozen layer has m = 1; it must then be left alone, since later ones measure its outputs.
    momentum = update(np.where(roles == _COUNTER, old, _HUGE), batches[0]) / _HUGE
    kept = (roles == _COUNTER) | (np.abs(momentum - 1) < 1e-6)
    kept |= (roles == _OTHER) & (np.abs(momentum) < 1e-6)  # as spectral norm's vector: no average
    if kept.all():
        return variables
    if kept.any():
        momentum = update(np.where(kept, old, _HUGE), batches[0]) / _HUGE
    shares = np.where(kept, 1, 1 - momentum)

    sums = np.zeros((2, len(old)))
    for rows in batches:
        measured = np.where(kept, old, update(np.where(kept, old, 0), rows) / shares)
        sums += len(rows) * np.stack([measured, measured**2])
    pooled, squares = sums / sum(map(len, batches))
    pooled[roles == _VAR] += np.maximum(squares - pooled**2, 0)[roles == _MEAN]  # between batches
    if not np.isfinite(pooled).all():
        raise ValueError(
            "the measured statistics are not finite; check that the inputs and the variables are "
            "finite, and keep the statistics in float32"
        )

    # What a layer measures must not depend on what it stores, as in batch renormalisation.
    error = np.abs(update(old, batches[-1]) - momentum * old - shares * measured)
    scale = np.abs(measured) + np.median(np.abs(measured)) + 1e-3
    if np.any(~kept & (error > 1e-6 * np.abs(old) + 0.01 * shares * scale)):
        raise ValueError(
            "the model reads its stored statistics while it trains, or they are no running "
            "averages in float32, so they cannot be measured afresh; update them in training mode "
            "on clean batches instead"
        )
    fresh = _split(np.where(kept, old, pooled), stats)
    return variables | {"batch_stats": jax.tree.map(jnp.asarray, fresh)}


def _joined(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def _split(values: np.ndarray, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(values, np.cumsum([np.size(x) for x in leaves])[:-1])
    pairs = zip(parts, leaves, strict=True)
    shaped = [part.reshape(np.shape(x)).astype(jnp.result_type(x)) for part, x in pairs]
    return jax.tree.unflatten(structure, shaped)


def _roles(node: Any) -> Any:
    if _is_layer(node):
        return np.repeat([_MEAN, _VAR], np.size(node["mean"]))
    is_floating = jnp.issubdtype(jnp.result_type(node), jnp.floating)
    return np.full(np.size(node), _OTHER if is_floating else _COUNTER)


def _is_layer(node: Any) -> bool:
    return isinstance(node, Mapping) and set(node) == {"mean", "var"}


def _holds_a_layer(tree: Any) -> bool:
    return any(map(_is_layer, jax.tree.leaves(tree, is_leaf=_is_layer)))

"""Gives the states that `train` hands out the batch statistics of clean inputs."""

import dataclasses
import functools
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.mixing import as_batch_labels, as_targets
from tsmix._src.neighbors.neighborhoods import Neighborhoods
from tsmix._src.objective import transformed
from tsmix._src.training.batch_stats import measure, shuffled_batches
from tsmix._src.training.batches import count_rows
from tsmix._src.training.devices import replicate
from tsmix._src.training.state import TrainState
from tsmix._src.training.step import Recipe, Step, recorded_calls

_LEAST_VALUES_COMPARED = 32
_REMEDY = (
    'or pass `batch_stats="running"`, and call reestimate_batch_stats with inputs as the model '
    "gets them in use"
)
_running_stats: dict[int, tuple[Any, Any]] = {}


class CleanStats:
    """Learns from a run's first step whether its objective changes the inputs."""

    def __init__(self, step: Step, inputs: Any, batch_size: int, *, is_wanted: bool) -> None:
        self._step, self._inputs = step, _own_rows(inputs)
        self._batches = shuffled_batches(self._inputs, batch_size) if is_wanted else []
        self._recipe: Recipe | None = None  # of a step that changes the inputs
        self.awaits_a_step = is_wanted

    def step(
        self, state: TrainState, batch: tuple[Any, Any], key: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        if not self.awaits_a_step:
            return self._step(state, batch, key)
        self.awaits_a_step = False
        with recorded_calls() as calls:
            state, metrics = self._step(state, batch, key)
        # A wrapper may hide the recipe, or prepare the batch. Under `jit`, its batch is not seen.
        recipe, given = calls[0] if calls else (getattr(self._step, "tsmix_recipe", None), batch)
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
        batches, devices = self._batches[:num_batches], self._recipe.devices
        stats = measure(self._recipe.apply_fn, state.variables, self._inputs, batches, devices)
        if stats is None:
            return state
        stats = replicate(stats, devices)
        return dataclasses.replace(state, variables=state.variables | {"batch_stats": stats})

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
        elif jax.tree.structure(clean) == jax.tree.structure(changed):
            jax.tree.map(_require_same_scale, clean, changed)


def remember_running_stats(renewed: TrainState, running: Any) -> None:
    """Beside the pytree, so that all the states of a run have one structure."""
    _running_stats[id(renewed)] = renewed.variables["batch_stats"], running
    weakref.finalize(renewed, _running_stats.pop, id(renewed))


def with_running_stats(state: TrainState) -> TrainState:
    """The state as its last step left it, if `train` returned it and it is unchanged."""
    if id(state) not in _running_stats:
        return state
    clean, running = _running_stats[id(state)]
    if state.variables.get("batch_stats") is not clean:
        return state
    return dataclasses.replace(state, variables=state.variables | {"batch_stats": running})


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
    before, after = (np.asarray(jnp.asarray(x, jnp.float32)) for x in (clean, changed))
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

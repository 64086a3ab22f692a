"""One optimiser step on a mixed batch, across devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from tsmix._src.checks import arguments
from tsmix._src.checks.examples import as_labels
from tsmix._src.losses import softmax_cross_entropy
from tsmix._src.mixing import concatenate, mixup
from tsmix._src.training.batches import count_rows
from tsmix._src.training.devices import AXIS, Share, as_devices, replicated_map
from tsmix._src.training.forward import ApplyFn, ForwardPass, Model, as_apply_fn
from tsmix._src.training.state import TrainState

# These values of d are branches of one program, so the paper's methods compile once.
_SHARED_DS = (0, 1, 2, 3, 4)

Step = Callable[[TrainState, tuple[Any, Any], jax.Array], tuple[TrainState, dict[str, jax.Array]]]


@dataclasses.dataclass(frozen=True)
class Objective:
    num_classes: int
    alpha: float
    per_example: bool
    regmixup: bool
    label_smoothing: float


def make_train_step(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    num_classes: int,
    d: int = 1,
    alpha: float = 1.0,
    per_example: bool = False,
    regmixup: bool = False,
    label_smoothing: float = 0.0,
    devices: Sequence[jax.Device] | None = None,
) -> Step:
    """Builds the pmap'd `step(state, (inputs, labels), key) -> (state, {"loss": ...})`.

    The step mixes the whole batch, then splits it over the devices; its size need not be a
    multiple of their number. Batch norm is synchronised, so any number of devices gives the same
    result up to rounding (dropout masks excepted). The step number is folded into `key`, so one
    key serves a whole run. The state passed in is donated: do not use it again.

    Args:
      model: A Linen module, or an apply function (see `ForwardPass`). A module is called as
        `module(inputs)`, with `train=`, `training=`, `is_training=`, `deterministic=` or
        `use_running_average=` if it takes them.
      optimizer: An optax optimiser.
      num_classes: The number of logits.
      d: Partners per example: 0 is ERM, 1 is Mixup.
      alpha: As for `tsmix.mixup`.
      per_example: As for `tsmix.mixup`.
      regmixup: As for `tsmix.mixup_loss`.
      label_smoothing: As for `tsmix.softmax_cross_entropy`.
      devices: By default, every local device. After `jax.distributed.initialize`, pass
        `jax.devices()`, and call the step with the same arguments in every process.
    """
    arguments.positive_scalar("alpha", alpha)
    arguments.bounded_scalar("label_smoothing", label_smoothing, 0, 1)
    objective = Objective(
        arguments.require_int("num_classes", num_classes, 2),
        float(alpha),
        bool(per_example),
        bool(regmixup),
        float(label_smoothing),
    )
    d = arguments.require_int("d", d, 0)
    return MixupStep(as_apply_fn(model), optimizer, objective, d, as_devices(devices))


@dataclasses.dataclass(frozen=True)
class MixupStep:
    apply_fn: ApplyFn
    optimizer: optax.GradientTransformation
    objective: Objective
    d: int
    devices: tuple[jax.Device, ...]

    def __call__(
        self, state: TrainState, batch: tuple[Any, Any], key: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        inputs, labels = batch
        shape = count_rows(inputs), self.objective.num_classes
        labels = as_labels(labels, shape, "(batch size, num_classes)")
        # Unmixed integers stay integers (they may be tokens), so they cannot share a program.
        floating = all(map(arguments.is_floating, jax.tree.leaves(inputs)))
        ds = _SHARED_DS if floating and self.d in _SHARED_DS else (self.d,)
        program = _program(self.apply_fn, self.optimizer, self.objective, ds, self.devices)
        return program(state, inputs, labels, key, np.int32(ds.index(self.d)))


@functools.lru_cache(maxsize=16)
def _program(
    apply_fn: ApplyFn,
    optimizer: optax.GradientTransformation,
    objective: Objective,
    ds: tuple[int, ...],
    devices: tuple[jax.Device, ...],
) -> Callable[..., Any]:
    def step(
        state: TrainState, inputs: Any, labels: jax.Array, key: jax.Array, branch: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        mixing_key, model_key = jax.random.split(jax.random.fold_in(key, state.step))
        mixers = [functools.partial(_training_batch, objective, d) for d in ds]
        batch = jax.lax.switch(branch, mixers, mixing_key, inputs, labels)

        share = Share(len(batch[1]), len(devices))
        own_inputs, targets = share.take(batch)
        model_key = jax.random.fold_in(model_key, jax.lax.axis_index(AXIS))
        forward = ForwardPass("train", model_key, share.axis_name, share.mask)

        def own_loss(params: Any) -> tuple[jax.Array, Any]:
            logits, updates = apply_fn({**state.variables, "params": params}, own_inputs, forward)
            losses = softmax_cross_entropy(
                logits, targets, mask=forward.mask, label_smoothing=objective.label_smoothing
            )
            return losses.sum() / len(labels), updates

        params = state.variables["params"]
        (loss, updates), gradients = jax.value_and_grad(own_loss, has_aux=True)(params)
        loss, gradients = share.total((loss, gradients))
        changes, opt_state = optimizer.update(gradients, state.opt_state, params)
        variables = {**state.variables, **share.average(updates)}
        variables["params"] = optax.apply_updates(params, changes)
        return TrainState(state.step + 1, variables, opt_state), {"loss": loss}

    return replicated_map(step, devices, donate_first=True)


def _training_batch(
    objective: Objective, d: int, key: jax.Array, inputs: Any, labels: jax.Array
) -> tuple[Any, jax.Array]:
    mix = functools.partial(mixup, key, inputs, labels, num_classes=objective.num_classes)
    clean = inputs, mix(d=0)[1]
    batch = mix(d=d, alpha=objective.alpha, per_example=objective.per_example) if d else clean
    return concatenate(clean, batch) if objective.regmixup else batch

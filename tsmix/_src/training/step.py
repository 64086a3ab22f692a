"""The state of training, and one optimiser step on an objective, across devices."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tsmix._src.core import arguments
from tsmix._src.mixing.losses import Objective, row_losses, transformed
from tsmix._src.mixing.mixup import as_batch_labels, as_targets, default_alpha, mixup_objective
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.devices import AXIS, Share, as_devices, outside_mesh, replicated_map
from tsmix._src.training.forward import ApplyFn, Model, as_apply_fn, hashable
from tsmix._src.training.nnx_modules import variables_of
from tsmix._src.training.passes import ForwardPass, Variables, mode_flags

# These values of d are branches of one program, so the paper's methods compile once.
_SHARED_DS = (0, 1, 2, 3, 4)
_built_in = functools.lru_cache(maxsize=256)(mixup_objective)  # the same object, the same program


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Everything that changes during training, as a pytree.

    Attributes:
      step: The number of steps taken.
      variables: The model's. `"params"` are trained; the model updates others, such as
        `"batch_stats"`.
      opt_state: The optimiser's state.
    """

    step: jax.Array
    variables: Variables
    opt_state: optax.OptState

    @classmethod
    def create(
        cls, variables: Mapping[str, Any], optimizer: optax.GradientTransformation
    ) -> "TrainState":
        """Starts from variables that you have, such as saved ones.

        Args:
          variables: The model's, with `"params"`. They are copied, so they outlive training.
          optimizer: An optax optimiser.

        Returns:
          The state at step 0.

        Raises:
          ValueError: If there are no `"params"`.

        Example:
          >>> import numpy as np, optax
          >>> from tsmix import training
          >>> int(training.TrainState.create({"params": np.zeros(2)}, optax.sgd(0.1)).step)
          0
        """
        if "params" not in variables:
            raise ValueError(f"variables must hold 'params', but its keys are {list(variables)}")
        copies = jax.tree.map(jnp.array, dict(variables))
        return cls(jnp.zeros((), jnp.int32), copies, optimizer.init(copies["params"]))


def init_state(
    key: jax.Array,
    model: nn.Module | nnx.Module,
    optimizer: optax.GradientTransformation,
    inputs: Any,
) -> TrainState:
    """Initialises a Flax module and its optimiser.

    An NNX module has its weights already. They are copied, and training leaves the module as it is:
    `nnx.update(model, *state.variables.values())` puts the trained ones into it.

    Args:
      key: A random key, for a Linen module's weights.
      model: The module; see `make_train_step` for how it is called.
      optimizer: An optax optimiser.
      inputs: An array `[N, ...]` or a pytree of them. Only the first row is looked at.

    Returns:
      The state at step 0.

    Raises:
      TypeError: If `model` is no Flax module; `TrainState.create` serves any other.

    Example:
      >>> import jax, numpy as np, optax
      >>> from tsmix import models, training
      >>> model = models.MLP(2, widths=())
      >>> state = training.init_state(jax.random.key(0), model, optax.sgd(0.1), np.eye(4))
      >>> state.variables["params"]["head"]["kernel"].shape
      (4, 2)
    """
    if isinstance(model, nnx.Module):
        return TrainState.create(variables_of(model), optimizer)
    if not isinstance(model, nn.Module):
        raise TypeError("model must be a Flax module; otherwise use TrainState.create")
    first = jax.tree.map(lambda leaf: take_rows(leaf, np.arange(leaf.shape[0])[:1]), inputs)
    return _init_state(key, first, as_apply_fn(model), optimizer)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _init_state(
    key: jax.Array, inputs: Any, apply_fn: Any, optimizer: optax.GradientTransformation
) -> TrainState:
    module = apply_fn.module
    return TrainState.create(module.init(key, inputs, **mode_flags(module, False)), optimizer)


Outcome = tuple[TrainState, dict[str, jax.Array]]
Step = Callable[[TrainState, tuple[Any, Any], jax.Array], Outcome]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a step was made from. It is the step's attribute, so `functools.wraps` hands it on."""

    apply_fn: ApplyFn
    optimizer: optax.GradientTransformation
    objective: Objective
    keywords: dict[str, Any]  # of a built-in objective; empty for the user's own
    num_classes: int
    devices: tuple[jax.Device, ...]


# To a list that `train` sets here, a step adds its recipe and batch, however it is wrapped.
CALLS: contextvars.ContextVar[list[tuple[Recipe, Any]]] = contextvars.ContextVar("calls")


def recipe_of(step: Step) -> Recipe | None:
    return getattr(step, "tsmix_recipe", None)


def make_train_step(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    num_classes: int,
    objective: Objective | None = None,
    d: int | None = None,
    alpha: float | None = None,
    per_example: bool = False,
    regmixup: bool = False,
    label_smoothing: float = 0.0,
    devices: Sequence[jax.Device] | None = None,
) -> Step:
    """Builds a data-parallel training step, for Mixup or an objective of your own.

    The step transforms the whole batch, then splits it over the devices; its size need not be a
    multiple of their number. Batch norm is synchronised, so any number of devices gives the same
    result up to rounding (dropout masks excepted).

    Args:
      model: A Linen or NNX module, or an apply function (see `ForwardPass`). A module is called as
        `module(inputs)`, with `train=`, `training=`, `is_training=`, `deterministic=` or
        `use_running_average=` if it takes them, and an NNX one also with `rngs=`.
      optimizer: An optax optimiser.
      num_classes: The number of logits.
      objective: What to minimise, in place of the five arguments that follow.
      d: Partners per example: 0 is ERM, and the default of 1 is Mixup.
      alpha: As for `tsmix.mixup_loss`.
      per_example: As for `tsmix.mixup`.
      regmixup: As for `tsmix.mixup_loss`.
      label_smoothing: As for `tsmix.softmax_cross_entropy`.
      devices: By default, every local device. After `jax.distributed.initialize`, pass
        `jax.devices()`, and call the step with the same arguments in every process.

    Returns:
      `step(state, (inputs, labels), key) -> (state, {"loss": ...})`. The step number is folded
      into `key`, so one key serves a whole run. The state is donated: do not use it again.
      The batch may be sharded, on any mesh of this process's devices.

    Raises:
      ValueError: If an option is out of range, or is given beside `objective`. From the step, if
        the batch, the logits or what the objective returns has the wrong shape.
      TypeError: If `model` or `objective` is of another type.

    Example:
      >>> import optax
      >>> from tsmix import models, training
      >>> step = training.make_train_step(models.MLP(10), optax.adam(1e-3), num_classes=10, d=4)
    """
    if objective is None:
        alpha = default_alpha(regmixup) if alpha is None else alpha
        keywords: dict[str, Any] = {
            "d": 1 if d is None else arguments.require_int("d", d, 0),
            "alpha": float(alpha),
            "per_example": bool(per_example),
            "regmixup": bool(regmixup),
            "label_smoothing": float(label_smoothing),
        }
        objective = _built_in(**keywords)
        family = tuple(_built_in(**keywords | {"d": other}) for other in _SHARED_DS)
    elif not isinstance(objective, Objective):
        raise TypeError(f"objective must be a tsmix.training.Objective, not {objective!r}")
    elif d is not None or alpha not in (None, 1) or per_example or regmixup or label_smoothing:
        raise ValueError(
            "`objective` replaces `d`, `alpha`, `per_example`, `regmixup` and `label_smoothing`, "
            "so leave those out; to mix, call tsmix.mixup in its transform"
        )
    else:
        objective = Objective(hashable(objective.transform), hashable(objective.loss))
        keywords, family = {}, ()
    apply_fn = as_apply_fn(model)
    classes = arguments.require_int("num_classes", num_classes, 2)
    recipe = Recipe(apply_fn, optimizer, objective, keywords, classes, as_devices(devices))

    @outside_mesh
    def step(state: TrainState, batch: tuple[Any, Any], key: jax.Array) -> Outcome:
        CALLS.get([]).append((recipe, batch))
        inputs, labels = batch
        labels = as_batch_labels(labels, count_rows(inputs), classes)
        # Unmixed integers stay integers (they may be tokens), so they cannot share a program.
        floating = all(map(arguments.is_floating, jax.tree.leaves(inputs)))
        branches = family if floating and objective in family else (objective,)
        program = _program(apply_fn, optimizer, branches, classes, recipe.devices)
        return program(state, inputs, labels, key, np.int32(branches.index(objective)))

    step.tsmix_recipe = recipe  # type: ignore[attr-defined]
    return step


@functools.lru_cache(maxsize=16)
def _program(
    apply_fn: ApplyFn,
    optimizer: optax.GradientTransformation,
    branches: tuple[Objective, ...],  # they differ in their transforms alone
    num_classes: int,
    devices: tuple[jax.Device, ...],
) -> Callable[..., Any]:
    def step(state: TrainState, inputs: Any, labels: Any, key: jax.Array, branch: Any) -> Outcome:
        batch_key, model_key = jax.random.split(jax.random.fold_in(key, state.step))
        transforms = [functools.partial(transformed, objective) for objective in branches]
        inputs, targets = jax.lax.switch(
            branch, transforms, batch_key, inputs, as_targets(labels, num_classes)
        )
        share = Share(len(targets), len(devices))
        own_inputs = share.take(inputs)
        model_key = jax.random.fold_in(model_key, jax.lax.axis_index(AXIS))
        forward = ForwardPass("train", model_key, share.axis_name, share.mask)

        def own_loss(params: Any) -> tuple[jax.Array, Any]:
            logits, updates = apply_fn({**state.variables, "params": params}, own_inputs, forward)
            # On the whole batch, without padding: a row's loss may depend on the other rows.
            losses = row_losses(branches[0], share.gather(logits), targets)
            losses = losses.mean(tuple(range(1, losses.ndim)))  # of a row's tokens or pixels
            return share.take(losses).sum(where=share.mask) / share.count, updates

        params = state.variables["params"]
        (loss, updates), gradients = jax.value_and_grad(own_loss, has_aux=True)(params)
        loss, gradients = share.total((loss, gradients))
        changes, opt_state = optimizer.update(gradients, state.opt_state, params)
        variables = {**state.variables, **share.average(updates)}
        variables["params"] = optax.apply_updates(params, changes)
        return TrainState(state.step + 1, variables, opt_state), {"loss": loss}

    return replicated_map(step, devices, donate_first=True)

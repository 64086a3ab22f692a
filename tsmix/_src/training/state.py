"""Everything that changes during training."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from tsmix._src.training.forward import Variables, as_apply_fn, mode_flags


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """The number of steps taken, the model's `variables`, and the optimiser's state.

    `variables["params"]` is trained; other collections, such as `"batch_stats"`, are the model's.
    """

    step: jax.Array
    variables: Variables
    opt_state: optax.OptState

    @classmethod
    def create(
        cls, variables: Mapping[str, Any], optimizer: optax.GradientTransformation
    ) -> "TrainState":
        """The state at step 0. It holds copies, so training leaves `variables` usable."""
        if "params" not in variables:
            raise ValueError(f"variables must hold 'params', but its keys are {list(variables)}")
        copies = jax.tree.map(jnp.array, dict(variables))
        return cls(jnp.zeros((), jnp.int32), copies, optimizer.init(copies["params"]))


def init_state(
    key: jax.Array, model: nn.Module, optimizer: optax.GradientTransformation, inputs: Any
) -> TrainState:
    """Initialises a Linen module and its optimiser. Only the first row of `inputs` is looked at."""
    if not isinstance(model, nn.Module):
        raise TypeError("model must be a Flax Linen module; otherwise use TrainState.create")
    first = jax.tree.map(lambda leaf: leaf[:1], inputs)
    return _init_state(key, first, as_apply_fn(model), optimizer)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _init_state(
    key: jax.Array, inputs: Any, apply_fn: Any, optimizer: optax.GradientTransformation
) -> TrainState:
    module = apply_fn.module
    return TrainState.create(module.init(key, inputs, **mode_flags(module, False)), optimizer)

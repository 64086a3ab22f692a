"""Everything that changes during training."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tsmix._src.training.batches import take_rows
from tsmix._src.training.forward import Variables, as_apply_fn, mode_flags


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
    key: jax.Array, model: nn.Module, optimizer: optax.GradientTransformation, inputs: Any
) -> TrainState:
    """Initialises a Linen module and its optimiser.

    Args:
      key: A random key.
      model: The module; see `make_train_step` for how it is called.
      optimizer: An optax optimiser.
      inputs: An array `[N, ...]` or a pytree of them. Only the first row is looked at.

    Returns:
      The state at step 0.

    Raises:
      TypeError: If `model` is no Linen module; `TrainState.create` serves any other.

    Example:
      >>> import jax, numpy as np, optax
      >>> from tsmix import models, training
      >>> model = models.MLP(2, widths=())
      >>> state = training.init_state(jax.random.key(0), model, optax.sgd(0.1), np.eye(4))
      >>> state.variables["params"]["head"]["kernel"].shape
      (4, 2)
    """
    if not isinstance(model, nn.Module):
        raise TypeError("model must be a Flax Linen module; otherwise use TrainState.create")
    first = jax.tree.map(lambda leaf: take_rows(leaf, np.arange(leaf.shape[0])[:1]), inputs)
    return _init_state(key, first, as_apply_fn(model), optimizer)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _init_state(
    key: jax.Array, inputs: Any, apply_fn: Any, optimizer: optax.GradientTransformation
) -> TrainState:
    module = apply_fn.module
    return TrainState.create(module.init(key, inputs, **mode_flags(module, False)), optimizer)

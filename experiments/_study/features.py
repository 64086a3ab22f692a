"""The features of a trained model, for `auto` to use beside its logits."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

_BATCH = 500


def last_hidden_layer(model: Any, variables: Any, inputs: Any) -> np.ndarray:
    """What the model's last `nn.Dense` is given."""

    @jax.jit
    def of_batch(variables: Any, batch: jax.Array) -> jax.Array:
        seen = []

        def watch(call: Any, arguments: tuple, options: dict, context: Any) -> Any:
            if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
                seen.append(arguments[0])
            return call(*arguments, **options)

        if isinstance(model, nn.Module):
            with nn.intercept_methods(watch):
                model.apply(variables, batch)
        if not seen:
            raise ValueError("--calibrators auto-features needs a Linen model with an nn.Dense")
        return seen[-1]

    starts = range(0, inputs.shape[0], _BATCH)
    return np.concatenate([of_batch(variables, inputs[x : x + _BATCH]) for x in starts])

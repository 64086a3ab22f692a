"""The features of a trained model, for `auto` to use beside its logits."""

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

from tsmix import training

_BATCH = 500


def last_hidden_layer(model: Any, variables: Any, inputs: Any) -> np.ndarray:
    """What the model's last `nn.Dense` or `nnx.Linear` is given."""
    seen = []

    def watch_linen(call: Any, arguments: tuple, options: dict, context: Any) -> Any:
        if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
            seen.append(arguments[0])
        return call(*arguments, **options)

    def watch_nnx(product: Any, hidden: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
        seen.append(hidden)
        return product(hidden, *arguments, **options)

    if isinstance(model, nnx.Module):
        model = nnx.clone(model)
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.Linear):
                layer.dot_general = functools.partial(watch_nnx, layer.dot_general)

    @jax.jit
    def of_batch(variables: Any, batch: jax.Array) -> jax.Array:
        forward = training.ForwardPass("eval", jax.random.key(0))
        with nn.intercept_methods(watch_linen):
            training.as_apply_fn(model)(variables, batch, forward)
        if not seen:
            raise ValueError("--calibrators auto-features needs a model with a dense layer")
        return seen[-1]

    starts = range(0, inputs.shape[0], _BATCH)
    return np.concatenate([of_batch(variables, inputs[x : x + _BATCH]) for x in starts])

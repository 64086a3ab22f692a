"""A multilayer perceptron."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from tsmix._src.models.layers import dense


class MLP(nn.Module):
    """Maps inputs `[N, ...]`, flattened, to logits through ReLU layers of the given widths.

    Attributes:
      num_classes: The number of logits.
      widths: The units of each hidden layer.
      dtype: Of the hidden layers, as for `ResNeXt`.

    Example:
      >>> import jax, numpy as np, tsmix
      >>> model, inputs = tsmix.models.MLP(10), np.ones((8, 300))
      >>> logits, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), inputs)
      >>> logits.shape
      (8, 10)
    """

    num_classes: int
    widths: tuple[int, ...] = (256, 256)
    dtype: Any = None

    @nn.compact
    def __call__(self, inputs: jax.Array, *, train: bool = False) -> jax.Array:
        hidden = inputs.reshape(len(inputs), -1)
        hidden = hidden.astype(jnp.promote_types(hidden.dtype, jnp.float32))
        for layer, width in enumerate(self.widths):
            hidden = nn.relu(dense(hidden, width, f"hidden{layer + 1}", self.dtype))
        return dense(hidden, self.num_classes, "head")

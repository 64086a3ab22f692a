"""ResNeXt (Xie et al., arXiv 1611.05431) in its ImageNet form, and a multilayer perceptron."""

import functools
import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from tsmix._src.core import arguments
from tsmix._src.models import fences, layers


class ResNeXt(nn.Module):
    """Maps images `[N, H, W, C]` to logits. The defaults are ResNeXt-50 (32x4d).

    Called with `train=True`, it normalises by the batch and updates `"batch_stats"`.

    Attributes:
      num_classes: The number of logits.
      depths: Bottleneck blocks in each stage. Each later stage halves the map and
        doubles the channels.
      groups: Groups in each 3x3 convolution.
      group_width: Channels per group in the first stage.
      stem_width: Channels of the stem. The first stage puts out four times as many.
      convolutions: `"native"` is XLA's convolution, `"matmul"` the formulation as matrix
        products, and `"auto"` takes the latter on the CPU only, unless the batch is sharded
        over an Explicit mesh. All share their variables.
      axis_name: The mapped axis over which batch norm is synchronised, for a `pmap` of your
        own. `tsmix.training` does not need it.
      dtype: Of the convolutions and activations, such as bfloat16; by default float32 or wider.
        Parameters, batch statistics and logits stay float32.

    Example:
      >>> import jax, numpy as np, tsmix
      >>> model, images = tsmix.models.ResNeXt(10, depths=(1,)), np.ones((8, 32, 32, 3))
      >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), images)
      >>> logits.shape, sorted(variables)
      ((8, 10), ['batch_stats', 'params'])
    """

    num_classes: int
    depths: tuple[int, ...] = (3, 4, 6, 3)
    groups: int = 32
    group_width: int = 4
    stem_width: int = 64
    convolutions: Literal["auto", "matmul", "native"] = "auto"
    axis_name: str | None = None
    dtype: Any = None

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool = False) -> jax.Array:
        if images.ndim != 4:
            raise ValueError(f"images must have shape [N, H, W, C], not {images.shape}")
        matmul = self._uses_matmul(images)
        unit = functools.partial(_ConvNorm, matmul=matmul, train=train, axis_name=self.axis_name)

        maps = images.astype(self.dtype or jnp.promote_types(images.dtype, jnp.float32))
        if matmul:
            maps = fences.stored(maps.transpose(3, 1, 2, 0))
        maps = unit(self.stem_width, size=7, stride=2, name="stem")(maps)
        if matmul:
            maps = layers.max_pool(maps)
        else:
            maps = nn.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))
        relu = fences.relu if matmul else nn.relu
        maps = relu(maps)  # the same as before the pooling, on a quarter of the values

        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                maps = _Bottleneck(
                    unit,
                    relu,
                    width=self.groups * self.group_width * 2**stage,
                    features=4 * self.stem_width * 2**stage,
                    groups=self.groups,
                    stride=2 if stage > 0 and block == 0 else 1,
                    project=block == 0,
                    name=f"stage{stage + 1}_block{block + 1}",
                )(maps)

        if maps.dtype.itemsize < 4:
            # JAX 0.12's CPU compiler gives garbage if it fuses this cast into the mean.
            maps = jax.lax.optimization_barrier(maps.astype(jnp.float32))
        pooled = maps.mean(axis=(1, 2))
        return _dense(pooled.T if matmul else pooled, self.num_classes, "head")

    def _uses_matmul(self, images: jax.Array) -> bool:
        arguments.require_choice("convolutions", self.convolutions, ("auto", "matmul", "native"))
        if self.convolutions == "auto":
            # The products merge the batch axis with others, which an Explicit mesh refuses.
            return jax.default_backend() == "cpu" and not any(jax.typeof(images).sharding.spec)
        return self.convolutions == "matmul"


class _Bottleneck(nn.Module):
    unit: Any
    relu: Any
    width: int
    features: int
    groups: int
    stride: int
    project: bool

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        inner = functools.partial(self.unit, self.width, is_inner=True)
        branch = inner(name="reduce")(maps)
        branch = inner(3, self.stride, self.groups, name="grouped")(branch)
        branch = self.unit(self.features, name="expand")(branch)
        if self.project:
            maps = self.unit(self.features, stride=self.stride, name="shortcut")(maps)
        return self.relu(maps + branch)


class _ConvNorm(nn.Module):
    features: int
    size: int = 1
    stride: int = 1
    groups: int = 1
    is_inner: bool = False  # a ReLU follows, and then only another of these
    matmul: bool = False
    train: bool = False
    axis_name: str | None = None

    @nn.compact
    def __call__(self, maps: Any) -> Any:
        channels = jax.tree.leaves(maps)[0].shape[0 if self.matmul else -1] // self.groups
        kernel = _Kernel((self.size, self.size, channels, self.features), name="conv")()
        options: Any = {"momentum": 0.9, "axis_name": self.axis_name, "name": "norm"}
        if self.matmul:
            maps = layers.convolve(maps, kernel, stride=self.stride, groups=self.groups)
            normalized = layers.ExamplesLastBatchNorm(not self.train, **options)(maps)
            return normalized if self.is_inner else normalized.compute()
        maps = jax.lax.conv_general_dilated(
            maps,
            kernel.astype(maps.dtype),
            (self.stride, self.stride),
            [(self.size // 2, self.size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
        )
        norm = nn.BatchNorm(not self.train, use_fast_variance=False, dtype=maps.dtype, **options)
        return nn.relu(norm(maps)) if self.is_inner else norm(maps)


class _Kernel(nn.Module):
    """A module of its own, so that the variables are laid out as `nn.Conv`'s are."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> jax.Array:
        initialize = functools.partial(_uniform, math.prod(self.shape[:-1]))
        return self.param("kernel", initialize, self.shape, jnp.float32)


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
            hidden = nn.relu(_dense(hidden, width, f"hidden{layer + 1}", self.dtype))
        return _dense(hidden, self.num_classes, "head")


def _dense(inputs: jax.Array, features: int, name: str, dtype: Any = None) -> jax.Array:
    """A dense layer of the calling module."""
    initialize = functools.partial(_uniform, inputs.shape[-1])
    layer = nn.Dense(features, dtype=dtype, kernel_init=initialize, bias_init=initialize, name=name)
    return layer(inputs)


@jax.jit(static_argnums=(0, 2, 3))  # Flax traces it again on each call of a layer, for its shape
def _uniform(fan_in: int, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Every weight starts uniform within ±1/sqrt(fan_in)."""
    bound = 1 / math.sqrt(fan_in)
    # XLA compiles a flat draw far faster than one of rank four.
    return jax.random.uniform(key, (math.prod(shape),), dtype, -bound, bound).reshape(shape)

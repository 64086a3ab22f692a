"""A Linen module as an apply function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from tsmix._src.models.layers import ExamplesLastBatchNorm
from tsmix._src.training.passes import ForwardPass, Variables, mode_flags, on_whole_batch


@dataclasses.dataclass(frozen=True)
class LinenApply:
    identity: Any
    module: nn.Module = dataclasses.field(compare=False)

    def __call__(
        self, variables: Variables, inputs: Any, forward: ForwardPass
    ) -> tuple[jax.Array, Variables]:
        train = forward.mode != "eval"
        with nn.intercept_methods(functools.partial(_adapt_layer, forward)):
            logits, updates = self.module.apply(
                variables,
                inputs,
                **mode_flags(self.module, train),
                rngs={"dropout": forward.key, "params": jax.random.fold_in(forward.key, 1)},
                mutable=[name for name in variables if train and name != "params"],
            )
        return logits, dict(updates)


def _adapt_layer(
    forward: ForwardPass, call: Callable, args: tuple, kwargs: dict, context: Any
) -> Any:
    """Makes the layers of any module heed the forward pass, though it knows nothing of it."""
    layer = context.module
    if context.method_name != "__call__" or forward.mode == "eval":
        return call(*args, **kwargs)
    if isinstance(layer, nn.Dropout) and forward.mode == "batch_stats":
        return args[0] if args else kwargs["inputs"]
    if not isinstance(layer, nn.BatchNorm | ExamplesLastBatchNorm):
        return call(*args, **kwargs)

    if layer.axis_name != forward.axis_name:
        # A twin on the same variables, whose call comes back here.
        assert layer.scope is not None
        twin = layer.clone(parent=layer.scope.rewound(), axis_name=forward.axis_name)
        return twin(*args, **kwargs)
    if isinstance(layer, ExamplesLastBatchNorm):
        return call(*args, **{**kwargs, "mask": forward.mask})
    if context.orig_method.func is not inspect.unwrap(nn.BatchNorm.__call__):
        return call(*args, **kwargs)  # a subclass comes back here through super()
    return on_whole_batch(forward, call, *args, **kwargs)

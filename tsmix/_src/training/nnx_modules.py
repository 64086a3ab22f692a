"""An NNX module as the apply function and the variables with which statistics are measured."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.training.forward import ApplyFn, ForwardPass, Variables, mode_flags


def is_module(model: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # whoever has such a module has imported it
    return nnx is not None and isinstance(model, nnx.Module)


def as_function(module: Any, given_state: Any) -> tuple[ApplyFn, Variables]:
    """For the mode `"batch_stats"` on one device. It works on copies of the module."""
    from flax import nnx

    _require_own_state(nnx.state(module), given_state)
    graph, stats, others = nnx.split(module, nnx.BatchStat, ...)

    def apply(variables: Variables, inputs: Any, _: ForwardPass) -> tuple[jax.Array, Variables]:
        copy = nnx.merge(graph, stats, variables["params"], copy=True)
        nnx.update(copy, variables["batch_stats"])
        _set_to_measure(copy)
        logits = copy(inputs, **mode_flags(copy, True))
        return logits, {"batch_stats": nnx.to_pure_dict(nnx.state(copy, nnx.BatchStat))}

    return apply, {"params": others, "batch_stats": nnx.to_pure_dict(stats)}


def update(module: Any, batch_stats: Any) -> Any:
    """The module's state, once it holds those statistics where it held the old ones."""
    from flax import nnx

    def placed(old: Any, new: jax.Array) -> jax.Array:
        return jax.device_put(new, old.sharding) if getattr(old, "committed", False) else new

    old = nnx.to_pure_dict(nnx.state(module, nnx.BatchStat))
    nnx.update(module, jax.tree.map(placed, old, batch_stats))
    return nnx.state(module)


def _set_to_measure(module: Any) -> None:
    from flax import nnx

    layers = [layer for _, layer in nnx.iter_modules(module)]
    norms = [layer for layer in layers if hasattr(layer, "use_running_average")]
    # All of them use their averages after `eval()`; if only some do, those are frozen.
    is_evaluating = all(norm.use_running_average for norm in norms)
    for norm in norms:
        norm.use_running_average = bool(norm.use_running_average) and not is_evaluating
    for layer in layers:
        if isinstance(layer, nnx.BatchNorm):
            layer.axis_name = None
        elif isinstance(layer, nnx.Dropout):
            layer.rate = 0.0  # a flag in the call would overrule `deterministic`
        elif isinstance(layer, nnx.MultiHeadAttention):
            layer.dropout_rate = 0.0


def _require_own_state(own: Any, given: Any) -> None:
    """Statistics of other weights must not end up in the module."""
    arrays = jax.tree.leaves(own)
    identities = set(map(id, arrays))
    for leaf in jax.tree.leaves(given):
        alike = (x for x in arrays if x.shape == leaf.shape and x.dtype == leaf.dtype)
        if id(leaf) not in identities and not any(jnp.all(x == leaf) for x in alike):
            raise ValueError(
                "an NNX module is measured with the variables that it holds, but variables has "
                "others; call nnx.update(model, variables) first, or pass nnx.state(model)"
            )

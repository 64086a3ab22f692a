"""An NNX module as an apply function, and its arrays as variables in Linen's layout."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tsmix._src.training.passes import (
    MODE_FLAGS,
    ForwardPass,
    Variables,
    mode_flags,
    on_whole_batch,
)

# The first that matches takes an array. Random streams are in none: each pass seeds them anew.
_COLLECTIONS: dict[str, Any] = {
    "params": nnx.Param,
    "batch_stats": nnx.BatchStat,
    "state": nnx.Variable,
    "constants": ...,
}
_SWITCHES = ("deterministic", "use_running_average")  # what `eval()` turns on


def variables_of(module: nnx.Module, state: nnx.State | None = None) -> Variables:
    """Its arrays by collection; where `state` has others, those."""
    if state is not None:
        module = nnx.clone(module)
        nnx.update(module, state)
    _, *parts = nnx.state(module, nnx.RngState, *_COLLECTIONS.values())
    arrays = jax.tree.map(_storable, [nnx.to_pure_dict(part) for part in parts])
    return {name: x for name, x in zip(_COLLECTIONS, arrays, strict=True) if x or name == "params"}


def _storable(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


@dataclasses.dataclass(frozen=True)
class NnxApply:
    """Holds a module's structure and none of its arrays, so equal modules share their programs."""

    graph: Any
    structure: Any  # of the random streams, and then of the collections
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "NnxApply":
        graph, *parts = nnx.split(module, nnx.RngState, *_COLLECTIONS.values())
        leaves, structure = jax.tree.flatten(parts)
        return cls(graph, structure, tuple(map(np.shape, leaves)))

    def __call__(
        self, variables: Variables, inputs: Any, forward: ForwardPass
    ) -> tuple[jax.Array, Variables]:
        rngs = nnx.Rngs(forward.key)
        module = self._build(variables, rngs)
        _set_mode(module, forward)
        flags = mode_flags(module, forward.mode != "eval")
        if "rngs" in inspect.signature(module.__call__).parameters:
            flags["rngs"] = rngs
        logits = module(inputs, **flags)
        changing = () if forward.mode == "eval" else {"batch_stats", "state"} & set(variables)
        new = variables_of(module)
        return logits, {name: _filled(variables[name], new.get(name), name) for name in changing}

    def _build(self, variables: Variables, rngs: nnx.Rngs) -> Any:
        blanks = (jax.ShapeDtypeStruct(shape, jnp.uint32) for shape in self.shapes)
        streams, *parts = jax.tree.unflatten(self.structure, blanks)
        keys, counts = nnx.split_state(streams, nnx.RngKey, ...)
        keys = jax.tree.map(lambda blank: jax.random.split(rngs(), blank.shape), keys)
        counts = jax.tree.map(jnp.zeros_like, counts)
        named = zip(_COLLECTIONS, parts, strict=True)
        parts = [_filled(part, variables.get(name), name) for name, part in named]
        return nnx.merge(self.graph, keys, counts, *parts)


def _filled(like: Any, arrays: Any, collection: str) -> Any:
    """`like`, with the arrays of the same names. A checkpoint has made strings of list indices."""

    def name(path: tuple) -> str:
        keys = [key for key in path if not isinstance(key, jax.tree_util.GetAttrKey)]
        return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")

    found = {name(path): leaf for path, leaf in jax.tree.leaves_with_path(arrays)}

    def take(path: tuple, _: Any) -> jax.Array:
        if name(path) not in found:
            raise ValueError(
                f"variables[{collection!r}] does not fit the NNX module, at {name(path)}; "
                "take the variables from init_state or train"
            )
        return jnp.asarray(found[name(path)])

    return jax.tree.map_with_path(take, like)


def _set_mode(module: nnx.Module, forward: ForwardPass) -> None:
    """After `eval()` every switch is on, and the module trains. If only some are, they stay on."""
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(module)]
    switches = [getattr(x, name) for x in layers for name in _SWITCHES if hasattr(x, name)]
    if forward.mode == "eval":
        type(module).eval(module)
    elif all(switch is not False for switch in switches):
        type(module).train(module)

    for layer in layers:
        for name, in_training in MODE_FLAGS.items():
            value = getattr(layer, name, "absent")
            if value is None or (isinstance(value, bool) and name not in _SWITCHES):
                setattr(layer, name, in_training == (forward.mode != "eval"))
        if isinstance(layer, nnx.BatchNorm) and forward.mode != "eval":
            _synchronise(layer, forward)
        if forward.mode == "batch_stats":
            _stop_dropout(layer)


def _stop_dropout(layer: Any) -> None:
    if hasattr(layer, "deterministic"):
        layer.deterministic = True
    # A flag in the call would overrule that.
    if isinstance(layer, nnx.Dropout):
        layer.rate = 0.0
    elif isinstance(layer, nnx.MultiHeadAttention):
        layer.dropout_rate = 0.0


def _synchronise(layer: Any, forward: ForwardPass) -> None:
    layer.axis_name, layer.axis_index_groups = forward.axis_name, None
    if forward.axis_name is not None:
        # A function is static to NNX, so `nnx.scan` over stacked layers leaves the mask whole.
        layer.on_whole_batch = functools.partial(on_whole_batch, forward)
        layer.__class__ = _synchronised(layer.__class__)


class _WholeBatchNorm(nnx.BatchNorm):
    on_whole_batch: Any

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return self.on_whole_batch(super().__call__, *args, **kwargs)


@functools.cache
def _synchronised(kind: type) -> type:
    """NNX cannot intercept a call. In this order, a subclass comes to ours through `super()`."""
    bases = (_WholeBatchNorm,) if kind is nnx.BatchNorm else (kind, _WholeBatchNorm)
    return type(kind.__name__, bases, {})


def put_batch_stats(module: nnx.Module, stats: Any) -> None:
    """Each goes on the devices that held the old one."""

    def placed(old: Any, new: jax.Array) -> jax.Array:
        return jax.device_put(new, old.sharding) if getattr(old, "committed", False) else new

    nnx.update(module, jax.tree.map(placed, variables_of(module).get("batch_stats", {}), stats))


def require_own_state(module: nnx.Module, given: Any) -> None:
    """Statistics of other weights must not end up in the module."""
    arrays = jax.tree.leaves(nnx.state(module))
    identities = set(map(id, arrays))
    for leaf in jax.tree.leaves(given):
        alike = (x for x in arrays if x.shape == leaf.shape and x.dtype == leaf.dtype)
        if id(leaf) not in identities and not any(jnp.all(x == leaf) for x in alike):
            raise ValueError(
                "an NNX module is measured with the variables that it holds, but variables has "
                "others; call nnx.update(model, variables) first, or pass nnx.state(model)"
            )

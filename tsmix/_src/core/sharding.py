"""`jax.jit` for kernels that are written for one device, and run on a mesh of either kind.

On Explicit axes JAX wants to be told the sharding of every gather, scatter and sort. A kernel runs
with those axes made Auto, where the compiler works it out, and only its results are told.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec


def kernel(*, like: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """A decorator: `jax.jit` with these options.

    The results are replicated. For results that have rows, `like` maps the positional arguments to
    the array whose sharding they keep, or to a tree of arrays, one for each part of the results.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def on_any_mesh(*args: Any, **kwargs: Any) -> Any:
            mesh = mesh_of((args, kwargs))
            if not mesh.explicit_axes:
                return function(*args, **kwargs)
            models = like(*args) if like else 0
            auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
            with jax.sharding.use_abstract_mesh(auto):
                args, kwargs = _place(auto, 0, (args, kwargs))
                results = function(*args, **kwargs)
            return jax.tree.map(functools.partial(_place, mesh), models, results)

        return jax.jit(on_any_mesh, **options)

    return decorate


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in force, or else the one that these arrays lie on. It may be empty."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def may_be_sharded(array: jax.Array) -> bool:
    mesh = mesh_of(array)
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def _place(mesh: AbstractMesh, model: Any, tree: Any) -> Any:
    """Splits each array's leading axes as the model's are split, where their sizes allow."""
    splits = jax.typeof(model).sharding.spec

    def fits(size: int, names: Any) -> bool:
        names = [names] if isinstance(names, str) else names or []
        return size % math.prod(mesh.shape[name] for name in names) == 0

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):  # a static argument
            return leaf
        spec = (x if fits(size, x) else None for size, x in zip(leaf.shape, splits, strict=False))
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, tree)

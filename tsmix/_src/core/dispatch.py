"""Where a computation runs: in JAX if it is given a JAX array, and otherwise in NumPy.

Whoever has a JAX array has imported JAX. Nothing here imports it first.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.pytrees import tree_leaves, tree_map


def is_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def jax_leaves(tree: Any) -> list[Any]:
    return list(filter(is_jax, tree_leaves(tree)))


def on_host(*trees: Any) -> bool:
    return "jax" not in sys.modules or not jax_leaves(trees)


def is_concrete(tree: Any) -> bool:
    """Whether its values can be seen, as they cannot under a trace."""
    jax = sys.modules.get("jax")
    return jax is None or not any(isinstance(x, jax.core.Tracer) for x in tree_leaves(tree))


def on_one_device(tree: Any) -> bool:
    """Whether none of its arrays is traced or sharded."""
    return all(is_concrete(x) and len(x.devices()) == 1 for x in jax_leaves(tree))


def to_host(tree: Any) -> Any:
    return tree_map(np.asarray, tree)


def arrays_of(*arrays: Any) -> Any:
    """The `xp` of these arrays."""
    if not any(map(is_jax, arrays)):
        return NUMPY
    from tsmix._src.core.jax_arrays import JAX

    return JAX


def array_function(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for a function over `xp`. With a JAX array it is a `sharding.kernel`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled() -> Callable[..., Any]:
            from tsmix._src.core.sharding import kernel

            return kernel(**options)(function)

        @functools.wraps(function)
        def anywhere(*args: Any) -> Any:
            if not on_host(args):
                return compiled()(*args)
            with np.errstate(all="ignore"):  # as in JAX, infinities and NaN are values
                return function(*args)

        return anywhere

    return decorate

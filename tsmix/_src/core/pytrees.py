"""Dataclasses that are JAX pytrees, and walks over them, without importing JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import wrapt

Class = TypeVar("Class", bound=type)
STATIC = {"static": True}  # the metadata of a field that is no leaf
DROPPED = STATIC | {"dropped": True}  # and of one that does not pass through JAX


def pytree(cls: Class) -> Class:
    """Registers a dataclass as soon as anybody imports JAX, which may be after it is used."""
    fields = dataclasses.fields(cls)
    kinds = [[x.name for x in fields if x.metadata == kind] for kind in ({}, STATIC, DROPPED)]
    wrapt.register_post_import_hook(
        lambda jax: jax.tree_util.register_dataclass(cls, *kinds), "jax"
    )
    return cls


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """As `jax.tree.map`, over tuples, lists, dictionaries and dataclasses."""
    if tree is None:
        return None
    if isinstance(tree, tuple | list):
        parts = [tree_map(function, *items) for items in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", type(tree))(parts)
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(x[key] for x in others)) for key in tree}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree) if not field.metadata]
        fields = [{name: getattr(x, name) for name in names} for x in (tree, *others)]
        return dataclasses.replace(tree, **tree_map(function, *fields))
    return function(tree, *others)


def tree_leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree):
        tree = [getattr(tree, x.name) for x in dataclasses.fields(tree) if not x.metadata]
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in tree_leaves(item)]
    return [] if tree is None else [tree]

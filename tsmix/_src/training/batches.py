"""Batches from a data set: a pytree of arrays, or of anything that is indexed like one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tsmix._src.core.sharding import kernel
from tsmix._src.data.dataset import NormalizedImages, stored_form
from tsmix._src.training.devices import replicate

_SHARE_OF_MEMORY = 0.25


def count_rows(dataset: Any) -> int:
    leaves = jax.tree.leaves(dataset)
    if not all(getattr(leaf, "shape", None) for leaf in leaves):
        raise TypeError("inputs and labels must be arrays with a batch axis, or pytrees of them")
    lengths = [leaf.shape[0] for leaf in leaves]
    if len(set(lengths)) != 1:
        raise ValueError(f"inputs and labels must have one length, not the lengths {lengths}")
    if lengths[0] == 0:
        raise ValueError("inputs is empty; pass at least one row")
    return lengths[0]


def take_rows(dataset: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: _take(x, rows) if isinstance(x, jax.Array) else x[rows], dataset)


@kernel()
def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array[rows]


def make_feed(
    dataset: Any, devices: tuple[jax.Device, ...], on_device: bool | None
) -> Callable[[np.ndarray], Any]:
    """A function from row indices to a batch, from the host or from a copy on the devices."""
    leaves, structure = jax.tree.flatten(dataset)
    if on_device is None:
        on_device = _fits_accelerator(leaves, devices)
    if not on_device:
        return functools.partial(take_rows, dataset)
    stored = [stored_form(x) if isinstance(x, NormalizedImages) else (x[:],) for x in leaves]
    resident = replicate(stored, devices)
    return lambda rows: jax.tree.unflatten(structure, _take_stored(resident, rows.astype(np.int32)))


def _fits_accelerator(leaves: list[Any], devices: tuple[jax.Device, ...]) -> bool:
    device = next(x for x in devices if x.process_index == jax.process_index())
    known = all(isinstance(x, np.ndarray | jax.Array | NormalizedImages) for x in leaves)
    if device.platform == "cpu" or not known:
        return False
    size = sum(math.prod(x.shape) if isinstance(x, NormalizedImages) else x.nbytes for x in leaves)
    return size <= _SHARE_OF_MEMORY * (device.memory_stats() or {}).get("bytes_limit", 0)


@jax.jit
def _take_stored(stored: list[tuple[jax.Array, ...]], rows: jax.Array) -> list[jax.Array]:
    def take(values: jax.Array, gain: Any = None, shift: Any = None) -> jax.Array:
        if gain is None:
            return values[rows]
        return values[rows].astype(gain.dtype) * gain[None] + shift[None]

    return [take(*parts) for parts in stored]

"""Independent pieces of JAX work, side by side. Compiling and small programs each use one core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 4  # tracing holds Python's lock, so more gain little


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """As `map`. Each thread gets the caller's precision and device, which JAX keeps by thread."""
    wide, device = jax.enable_x64.value, jax.default_device.value

    def as_caller(item: Item) -> Result:
        with jax.enable_x64(wide), jax.default_device(device):
            return function(item)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from pool.map(as_caller, items)

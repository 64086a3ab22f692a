"""Batches of any length, cut into blocks of one shape, so that one compiled program takes all."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.alignment import require_aligned
from tsmix._src.core.dispatch import on_host, to_host
from tsmix._src.core.intake import prepare
from tsmix._src.core.predictions import Predictions


def prepare_view(logits: Any, labels: Any, mask: Any = None, weights: Any = None) -> Predictions:
    """As `prepare`, but a tensor of logits is not copied: `take_rows` does that, piece by piece."""
    examples = prepare(arguments.from_torch("logits", logits, copy=False), labels, mask, weights)
    arrays = examples.scores, examples.labels, examples.mask
    is_readable = all(on_host(x) or _readable_now(x) for x in arrays)
    if examples.scores.ndim > 2 and is_readable and not on_host(arrays):
        require_aligned(*to_host(arrays))  # views
    return examples


def block_rows(num_classes: int, values: int) -> int:
    """The rows of a block of about that many values. An accelerator needs more to be kept busy."""
    rows = min(max(1, values // num_classes), 2**12)
    return rows if jax.default_backend() == "cpu" else 16 * rows


def kept_rows(examples: Predictions) -> np.ndarray:
    """The flat numbers of the rows that a mask on the host keeps."""
    if examples.mask is None:
        return np.arange(math.prod(examples.batch_shape))
    return np.flatnonzero(examples.mask)


def take_rows(examples: Predictions, numbers: np.ndarray) -> Predictions:
    """A copy of those rows on the host. Flattening first would copy all of a sliced batch."""
    index = np.unravel_index(numbers, (1, *examples.batch_shape))
    return jax.tree.map(lambda leaf: leaf[None][index], examples)


def equal_blocks(examples: Predictions, size: int) -> Iterator[Predictions]:
    """Blocks of `size` rows, the last filled up with masked ones. It never waits for a device.

    A traced or sharded batch stays whole: its shape and its layout are the caller's.
    """
    leaves = jax.tree.leaves(examples)
    on_devices = [leaf for leaf in leaves if not on_host(leaf)]
    if not all(arguments.is_concrete(x) and len(x.devices()) == 1 for x in on_devices):
        yield examples
    elif all(map(_readable_now, on_devices)):
        examples = jax.tree.map(np.asarray, examples)  # views
        numbers = kept_rows(examples)
        for start in range(0, len(numbers), size):
            chosen = numbers[start : start + size]
            block = take_rows(examples, np.pad(chosen, (0, size - len(chosen)), mode="edge"))
            yield jax.device_put(dataclasses.replace(block, mask=np.arange(size) < len(chosen)))
    else:
        examples = jax.tree.map(lambda x: jax.device_put(x.copy()) if on_host(x) else x, examples)
        for start in range(0, math.prod(examples.batch_shape), size):
            yield _cut(examples, jax.device_put(np.int32(start)), size)


def _readable_now(array: jax.Array) -> bool:
    if not arguments.is_concrete(array) or len(array.devices()) > 1:
        return False
    return next(iter(array.devices())).platform == "cpu" and array.is_ready()  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=2)
def _cut(examples: Predictions, start: jax.Array, size: int) -> Predictions:
    """This does compile for each shape, but far faster than a metric."""
    flat = examples.flat()
    numbers = start + jnp.arange(size, dtype=start.dtype)
    block = jax.tree.map(lambda leaf: jnp.take(leaf, numbers, axis=0, mode="clip"), flat)
    inside = numbers < len(flat.scores)
    return dataclasses.replace(block, mask=inside if block.mask is None else inside & block.mask)

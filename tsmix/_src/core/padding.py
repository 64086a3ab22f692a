"""Rows brought to one of a few shapes, so that JAX does not compile for each number of them.

A sample is filled up to one of a few lengths. A stream's batches, of any length, are cut into
blocks of one shape, so that one compiled program takes all.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import (
    array_function,
    arrays_of,
    jax_leaves,
    on_host,
    on_one_device,
    to_host,
)
from tsmix._src.core.intake import prepare
from tsmix._src.core.lookalikes import require_aligned
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import tree_map

_FEWEST_ROWS = 1024
_SMALL, _MAX_VALUES = 2**20, 2**22  # past the second, a copy costs more than it saves


def padded(examples: Predictions) -> Predictions:
    """The examples along one axis, and then copies of the last that weigh nothing.

    A traced, sharded or very large batch stays as it is, and so does one that is all NumPy's.
    """
    on_devices = jax_leaves(examples)
    if not (on_devices and on_one_device(on_devices) and 0 < examples.scores.size <= _MAX_VALUES):
        return examples
    import jax

    count, flat = math.prod(examples.batch_shape), to_host(examples).flat()
    length = _padded_length(count, examples.scores.size // count)
    weights = np.zeros(length, arguments.wide_dtype(examples.scores, on_devices[0]))
    with np.errstate(over="ignore"):  # the kernel reports a weight that has become infinite
        weights[:count] = 1 if flat.weights is None else flat.weights
    longer = tree_map(lambda leaf: _filled_up(leaf, length), flat)
    mask = None if flat.mask is None else np.pad(flat.mask, (0, length - count))
    result = dataclasses.replace(longer, mask=mask, weights=weights)
    return jax.device_put(result, next((x.sharding for x in on_devices if x.committed), None))


def _padded_length(count: int, width: int) -> int:
    """A power of four while that is small, and then of two."""
    bits = (count - 1).bit_length()
    power_of_four = max(_FEWEST_ROWS, 2 ** (bits + bits % 2))
    return power_of_four if power_of_four * width <= _SMALL else 2**bits


def _filled_up(array: np.ndarray, length: int) -> np.ndarray:
    longer = np.empty((length, *array.shape[1:]), array.dtype)
    longer[: len(array)], longer[len(array) :] = array, array[-1]
    return longer


def prepare_view(logits: Any, labels: Any, mask: Any = None, weights: Any = None) -> Predictions:
    """As `prepare`, but a tensor of logits is not copied: `take_rows` does that, piece by piece."""
    examples = prepare(arguments.from_torch("logits", logits, copy=False), labels, mask, weights)
    arrays = examples.scores, examples.labels, examples.mask
    if examples.scores.ndim > 2 and not on_host(arrays) and _readable_now(arrays):
        require_aligned(*to_host(arrays))  # views
    return examples


def block_rows(num_classes: int, values: int) -> int:
    """The rows of a block of about that many values. An accelerator needs more to be kept busy."""
    import jax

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
    return tree_map(lambda leaf: leaf[None][index], examples)


def equal_blocks(examples: Predictions, size: int) -> Iterator[Predictions]:
    """Blocks of `size` rows, the last filled up with masked ones. It never waits for a device.

    A traced or sharded batch stays whole: its shape and its layout are the caller's.
    """
    import jax

    if not on_one_device(examples):
        yield examples
    elif _readable_now(examples):
        examples = to_host(examples)  # views
        numbers = kept_rows(examples)
        for start in range(0, len(numbers), size):
            chosen = numbers[start : start + size]
            block = take_rows(examples, np.pad(chosen, (0, size - len(chosen)), mode="edge"))
            yield jax.device_put(dataclasses.replace(block, mask=np.arange(size) < len(chosen)))
    else:
        examples = tree_map(lambda x: jax.device_put(x.copy()) if on_host(x) else x, examples)
        for start in range(0, math.prod(examples.batch_shape), size):
            yield _cut(examples, jax.device_put(np.int32(start)), size)


def _readable_now(tree: Any) -> bool:
    return on_one_device(tree) and all(
        next(iter(array.devices())).platform == "cpu" and array.is_ready()
        for array in jax_leaves(tree)
    )


@array_function(static_argnums=2)
def _cut(examples: Predictions, start: Array, size: int) -> Predictions:
    """This does compile for each shape, but far faster than a metric."""
    xp, flat = arrays_of(start), examples.flat()
    numbers = start + xp.arange(size, dtype=start.dtype)
    block = tree_map(lambda leaf: xp.take(leaf, numbers, axis=0, mode="clip"), flat)
    inside = numbers < len(flat.scores)
    return dataclasses.replace(block, mask=inside if block.mask is None else inside & block.mask)

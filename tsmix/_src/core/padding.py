"""Fills JAX arrays up to one of a few lengths, so that samples of similar sizes share a program."""

import dataclasses
import math

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.dispatch import is_concrete, is_jax, to_host
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import tree_leaves, tree_map

_FEWEST_ROWS = 1024
_SMALL, _MAX_VALUES = 2**20, 2**22  # past the second, a copy costs more than it saves


def padded(examples: Predictions) -> Predictions:
    """The examples along one axis, and then copies of the last that weigh nothing.

    A traced, sharded or very large batch stays as it is, and so does one that is all NumPy's.
    """
    on_devices = list(filter(is_jax, tree_leaves(examples)))
    if not (on_devices and is_concrete(examples) and 0 < examples.scores.size <= _MAX_VALUES):
        return examples
    if any(len(leaf.devices()) > 1 for leaf in on_devices):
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

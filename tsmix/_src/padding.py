"""Fills rows up to one of a few lengths, so that samples of similar sizes share a program."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples

_FEWEST_ROWS = 1024
# Past so many values, a copy costs more memory or time than it saves. The host's are copied anyway.
_MAX_ON_HOST, _MAX_ON_DEVICE = 2**24, 2**22


class Slack(NamedTuple):
    """Up to so many values, lengths are powers of four, then of two; then four to a doubling."""

    fours: int
    twos: int


# An added value costs a metric or a temperature nanoseconds, and a richer fit a microsecond.
CHEAP, COSTLY = Slack(2**20, 2**23), Slack(2**18, 2**19)


def padded_length(count: int, width: int, slack: Slack = CHEAP) -> int:
    bits = (count - 1).bit_length()
    if (four := max(_FEWEST_ROWS, 2 ** (bits + bits % 2))) * width <= slack.fours:
        return four
    step = 2 ** (bits if 2**bits * width <= slack.twos else max(bits - 3, 0))
    return -(-count // step) * step


def padded(examples: Examples, slack: Slack = CHEAP) -> Examples:
    """The examples along one axis, and then copies of the last that weigh nothing.

    A traced, sharded or very large batch stays as it is.
    """
    leaves, count = jax.tree.leaves(examples), math.prod(examples.batch_shape)
    on_devices = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if not all(arguments.is_concrete(x) and len(x.devices()) == 1 for x in on_devices):
        return examples
    limit = _MAX_ON_DEVICE if isinstance(examples.scores, jax.Array) else _MAX_ON_HOST
    if not 0 < examples.scores.size <= limit:
        return examples
    length = padded_length(count, examples.scores.size // count, slack)
    flat = jax.tree.map(np.asarray, jax.device_get(examples)).flat()
    weights = np.zeros(length, arguments.wide_dtype(examples.scores))
    with np.errstate(over="ignore"):  # the kernel reports a weight that has become infinite
        weights[:count] = 1 if flat.weights is None else flat.weights
    mask = None if flat.mask is None else np.pad(flat.mask, (0, length - count))
    scores, labels = (filled_up(x, length) for x in (flat.scores, flat.labels))
    result = dataclasses.replace(flat, scores=scores, labels=labels, mask=mask, weights=weights)
    if not on_devices:
        return result
    return jax.device_put(result, next((x.sharding for x in on_devices if x.committed), None))


def filled_up(array: np.ndarray, length: int) -> np.ndarray:
    """With copies of its last row."""
    longer = np.empty((length, *array.shape[1:]), array.dtype)
    longer[: len(array)], longer[len(array) :] = array, array[-1]
    return longer


def map_blocks(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """`function(*arrays)` on the host, for a compiled one that treats each row by itself.

    It sees one shape, whatever the number of rows.
    """
    count, size = len(arrays[0]), min(2**12, max(1, 2**18 // arrays[0][0].size))
    parts = [
        function(*(filled_up(x[start : start + size], size) for x in arrays))
        for start in range(0, count, size)
    ]
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *parts)

"""Arguments as float64 NumPy arrays.

With 1,024 classes the paper's points lie near 500,000, where float32 steps by 1/32 of an interval.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from tsmix._src.core import arguments

Predict: TypeAlias = Callable[[np.ndarray], Any]


def as_points(name: str, value: Any, dim: int | None = None) -> np.ndarray:
    """`[N, D]`: further axes are flattened, and `[N]` is N points on a line."""
    array = as_inputs(name, value)
    points = array.reshape(len(array), -1)
    if dim not in (None, points.shape[1]):
        raise ValueError(f"{name} has {points.shape[1]} dimensions, but the inputs have {dim}")
    return points


def as_inputs(name: str, value: Any) -> np.ndarray:
    array = np.asarray(arguments.as_array(name, value), np.float64)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have shape [N, ...] and not be empty, not {array.shape}")
    bad = np.flatnonzero(~np.isfinite(array.reshape(len(array), -1)).all(axis=1))
    if bad.size:
        raise ValueError(f"{name} is not finite in row {bad[0]}; fix that row, or leave it out")
    return array


def as_classes(labels: Any, count: int, num_classes: int) -> np.ndarray:
    classes = as_indices("labels", labels, arguments.require_int("num_classes", num_classes, 2))
    arguments.require_shape("labels", classes, (count,))
    return classes


def as_indices(name: str, value: Any, size: int) -> np.ndarray:
    array = np.asarray(arguments.as_array(name, value))
    if not arguments.is_integral(array):
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    bad = np.argwhere(np.atleast_1d((array < 0) | (array >= size)))
    if bad.size:
        found = np.atleast_1d(array)[tuple(bad[0])]
        raise ValueError(f"{name} has {found} in row {bad[0, 0]}, outside 0 to {size - 1}")
    return array.astype(np.intp)


def as_limit(name: str, value: Any) -> float:
    """A positive number; infinity is no limit."""
    return math.inf if value == math.inf else float(arguments.positive_scalar(name, value))


def as_logits(value: Any, count: int | None = None) -> np.ndarray:
    logits = np.asarray(arguments.as_array("logits", value), np.float64)
    if logits.ndim != 2 or logits.shape[1] < 2 or len(logits) != max(count or len(logits), 1):
        raise ValueError(f"logits must have shape [{count or 'N'}, K >= 2], not {logits.shape}")
    bad = np.flatnonzero(~np.isfinite(logits.max(axis=1)))
    if bad.size:
        raise ValueError(f"logits has NaN, +inf or only -inf in row {bad[0]}")
    return logits


def generator(key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())

"""Checks of values inside a kernel. They give flags, and never synchronise with the host."""

from typing import Any

import ml_dtypes
import numpy as np

from tsmix._src.core.arguments import is_floating, widen
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.core.pytrees import tree_map
from tsmix._src.core.status import FitStatus


def simplex_tolerance(dtype: Any) -> float:
    """How far from 1 a row of probabilities may sum: files round them, and so do narrow dtypes."""
    # In exp(log_softmax(z)), a logarithm down to -16 is rounded by up to 4 eps.
    return max(1.001e-3, 4.5 * float(ml_dtypes.finfo(dtype).eps))


def on_simplex(probs: Array) -> Array:
    wide = widen(probs)
    sums_to_one = abs(wide.sum(-1) - 1) <= simplex_tolerance(probs.dtype)
    return sums_to_one & (wide.min(-1) >= 0)


def in_unit_interval(values: Array) -> Array:
    return (values >= 0) & (widen(values) <= 1 + simplex_tolerance(values.dtype))


def valid_labels(labels: Array, num_classes: int) -> Array:
    if is_floating(labels):
        return on_simplex(labels)
    return in_range(labels, num_classes)


def in_range(indices: Array, size: int) -> Array:
    if indices.dtype.itemsize < 4:  # `size` may not fit the dtype
        indices = indices.astype(np.int32)
    return (indices >= 0) & (indices < size)


def valid_logits(logits: Array) -> Array:
    return arrays_of(logits).isfinite(logits.max(-1)) & (logits == logits).all(-1)


def is_positive(value: Array) -> Array:
    return (value > 0) & (value < np.inf)


def count_bad(valid_rows: Array, weights: Array) -> Array:
    return (~(valid_rows & (weights >= 0))).sum(dtype=np.int32)


def all_valid(bad_rows: Array, total_weight: Array) -> Array:
    """Whether no row or weight is bad, and some example is left."""
    return (bad_rows == 0) & is_positive(total_weight)


def poison(tree: Any, valid: Array) -> Any:
    """Makes floating leaves NaN where not valid; by a product, so that gradients are NaN too."""

    def spoil(leaf: Array) -> Array:
        if not is_floating(leaf):
            return leaf
        flags = np.reshape(valid, np.shape(valid) + (1,) * (leaf.ndim - np.ndim(valid)))
        return arrays_of(leaf, valid).nan_unless(flags, leaf)

    return tree_map(spoil, tree)


def first_status(*cases: tuple[Array, FitStatus], default: FitStatus | Array) -> Array:
    """The status of the first case that holds."""
    xp = arrays_of(default, *(holds for holds, _ in cases))
    status = xp.asarray(default, np.int32)
    for holds, value in reversed(cases):
        status = xp.where(holds, np.int32(value), status)
    return status[()]

"""The cross-entropy and the weighted mean, from which the losses, fits and metrics are made."""

from typing import Any

import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of


def cross_entropy(logits: Array, labels: Array) -> Array:
    """The bare formula. Bad logits give NaN by themselves; the caller checks the labels."""
    xp = arrays_of(logits, labels)
    logits = xp.astype(logits, arguments.wide_dtype(logits, labels))
    top = xp.stop_gradient(logits.max(-1, keepdims=True))
    log_norm = xp.log(xp.row_sums(xp.exp(logits - top))[0])
    if arguments.is_floating(labels):
        log_norm = log_norm * xp.astype(labels, logits.dtype).sum(-1)
    return log_norm + label_gap(logits, top, labels)


def label_gap(logits: Array, top: Array, labels: Array) -> Array:
    """How far the label's logit lies below `top`, which is `[..., 1]`."""
    xp = arrays_of(logits, labels)
    if not arguments.is_floating(labels):
        return top[..., 0] - xp.pick(logits, labels)
    gaps = xp.where((labels == 0) & (logits - top == -np.inf), 0, top - logits)
    return xp.row_dot(xp.astype(labels, gaps.dtype), gaps)


def soft_labels(labels: Array, num_classes: int, dtype: Any) -> Array:
    xp = arrays_of(labels)
    if arguments.is_floating(labels):
        return xp.astype(labels, dtype)
    return xp.one_hot(labels, num_classes, dtype)


def weighted_sum(values: Array, weights: Array) -> Array:
    """A row of weight 0 counts for nothing, even if its value is infinite."""
    xp = arrays_of(values, weights)
    values = xp.where((weights == 0) & xp.isinf(values), 0, values)
    return (values * xp.astype(weights, values.dtype)).sum()


def weighted_mean(values: Array, weights: Array) -> Array:
    return weighted_sum(values, weights / weights.sum())

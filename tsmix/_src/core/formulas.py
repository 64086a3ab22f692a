"""What the losses, fits and metrics are made of: the cross-entropy, masks and weighted means."""

from typing import Any

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of

LEAST_MASK_GAP = 900.0  # below a row's top logit
_CHASM = 10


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


def mask_gap(logits: Array) -> Array:
    """For `[N, K]` logits: the gap below its row's top from which one is a mask, or infinity.

    A model may mask a class with a huge negative logit, such as -1e4, and not with `-inf`. Taken at
    its word, one true class so masked would decide a temperature alone. A mask is told from a logit
    of a large scale by the chasm between it and all the others.
    """
    xp, dtype = arrays_of(logits), arguments.wide_dtype(logits)

    def beside_the_cut(block: Array) -> tuple[Array, ...]:
        gaps = -xp.below_top(arguments.widen(block))
        far = gaps >= LEAST_MASK_GAP
        return xp.row_maxima(xp.where(far, 0, gaps), xp.where(far, -gaps, -np.inf))

    def has_chasm() -> Array:
        near, far = (x.max() for x in xp.map_rows(beside_the_cut, xp.stop_gradient(logits)))
        return (near > 0) & (-far >= _CHASM * near) & (-far < np.inf)

    with np.errstate(all="ignore"):
        is_wide = xp.astype(logits.max(), dtype) - xp.astype(logits.min(), dtype) >= LEAST_MASK_GAP
        found = xp.cond(is_wide, has_chasm, lambda: is_wide)
    return xp.astype(xp.where(found, LEAST_MASK_GAP, np.inf), dtype)


def without_masks(logits: Array) -> Array:
    """On the host: the same array, or a copy with `-inf` for each mask."""
    gap = mask_gap(logits) if logits.size else np.inf
    if gap == np.inf:
        return logits
    xp = arrays_of(logits)
    with np.errstate(all="ignore"):
        return xp.map_rows(lambda block: xp.masked(arguments.widen(block), gap), logits)


def weighted_sum(values: Array, weights: Array) -> Array:
    """A row of weight 0 counts for nothing, even if its value is infinite."""
    xp = arrays_of(values, weights)
    values = xp.where_any((weights == 0) & xp.isinf(values), lambda: 0, values)
    return (values * xp.astype(weights, values.dtype)).sum()


def weighted_mean(values: Array, weights: Array) -> Array:
    return weighted_sum(values, weights / weights.sum())

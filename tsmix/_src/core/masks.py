"""Classes that a model has masked with a huge negative logit, such as -1e4, and not with `-inf`.

Taken at its word, one true class so masked would decide a temperature alone. A mask is told from a
logit of a large scale by the chasm between it and all the others.
"""

import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of

LEAST_GAP = 900.0  # below a row's top logit
_CHASM = 10


def mask_gap(logits: Array) -> Array:
    """For `[N, K]` logits: the gap below its row's top from which one is a mask, or infinity."""
    xp, dtype = arrays_of(logits), arguments.wide_dtype(logits)

    def beside_the_cut(block: Array) -> tuple[Array, ...]:
        gaps = -xp.below_top(arguments.widen(block))
        far = gaps >= LEAST_GAP
        return xp.row_maxima(xp.where(far, 0, gaps), xp.where(far, -gaps, -np.inf))

    def has_chasm() -> Array:
        near, far = (x.max() for x in xp.map_rows(beside_the_cut, xp.stop_gradient(logits)))
        return (near > 0) & (-far >= _CHASM * near) & (-far < np.inf)

    with np.errstate(all="ignore"):
        is_wide = xp.astype(logits.max(), dtype) - xp.astype(logits.min(), dtype) >= LEAST_GAP
        found = xp.cond(is_wide, has_chasm, lambda: is_wide)
    return xp.astype(xp.where(found, LEAST_GAP, np.inf), dtype)


def without_masks(logits: Array) -> Array:
    """On the host: the same array, or a copy with `-inf` for each mask."""
    gap = mask_gap(logits) if logits.size else np.inf
    if gap == np.inf:
        return logits
    xp = arrays_of(logits)
    with np.errstate(all="ignore"):
        return xp.map_rows(lambda block: xp.masked(arguments.widen(block), gap), logits)

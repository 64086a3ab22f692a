"""Passes over a large host array, a block of rows at a time."""

from collections.abc import Iterator

import numpy as np


def row_blocks(array: np.ndarray) -> Iterator[slice]:
    """Slices small enough for their temporaries not to count."""
    size = max(1, 2**20 * len(array) // array.size)
    return (slice(start, start + size) for start in range(0, len(array), size))

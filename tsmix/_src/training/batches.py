"""Row selection from a data set: a pytree of arrays, or of anything that is indexed like one."""

from typing import Any

import jax
import numpy as np

from tsmix._src.sharding import kernel


def count_rows(dataset: Any) -> int:
    leaves = jax.tree.leaves(dataset)
    if not all(getattr(leaf, "shape", None) for leaf in leaves):
        raise TypeError("inputs and labels must be arrays with a batch axis, or pytrees of them")
    lengths = [leaf.shape[0] for leaf in leaves]
    if len(set(lengths)) != 1:
        raise ValueError(f"inputs and labels must have one length, not the lengths {lengths}")
    if lengths[0] == 0:
        raise ValueError("inputs is empty; pass at least one row")
    return lengths[0]


def take_rows(dataset: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: _take(x, rows) if isinstance(x, jax.Array) else x[rows], dataset)


@kernel()
def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array[rows]

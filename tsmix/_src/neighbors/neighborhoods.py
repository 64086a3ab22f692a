"""A training set in which each row comes with its nearest neighbours."""

import dataclasses
from typing import Any

import jax
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.mixing import is_list_of_numbers
from tsmix._src.neighbors.search import nearest_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Neighborhoods:
    """Rows with their k nearest neighbours, from `find_neighbors`.

    Index it with a slice or an array of rows, outside `jit`, to get a batch for `neighbor_mixup`.
    The batch is a pytree of arrays. `tsmix.training.train` takes the whole in place of inputs.

    Attributes:
      inputs: The rows themselves, `[N, ...]` or a pytree of such.
      indices: Int32 `[N, k]`: their neighbours' rows in the whole set, nearest first.
      neighbor_inputs: `[N, k, ...]`. They are looked up only as a batch is taken.
      neighbor_labels: `[N, k, ...]`, likewise.
    """

    inputs: Any
    indices: Any
    neighbor_inputs: Any
    neighbor_labels: Any

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> "Neighborhoods":
        rows = rows if isinstance(rows, slice) else arguments.as_array("rows", rows)
        if not arguments.is_concrete(rows):
            raise TypeError("take the batch of neighbourhoods outside jit, and pass that in")
        if not isinstance(rows, slice) and rows.ndim != 1:
            raise ValueError(f"rows must be a slice or have one axis, not the shape {rows.shape}")
        rows = jax.device_get(rows)
        return jax.tree.map(lambda leaf: leaf[rows], self)


class _LookedUp:
    """`array[indices]`, of which only the rows asked for are ever made."""

    def __init__(self, array: Any, indices: np.ndarray) -> None:
        self._array, self._indices = array, indices
        self.shape = (*indices.shape, *array.shape[1:])

    def __getitem__(self, rows: Any) -> np.ndarray:
        indices = self._indices[rows]
        return self._array[indices.ravel()].reshape(*indices.shape, *self.shape[2:])


def find_neighbors(
    inputs: Any, labels: ArrayLike, *, num_neighbors: int = 10, features: Any = None
) -> Neighborhoods:
    """Finds each row's nearest neighbours in the whole training set, for `neighbor_mixup`.

    The search is exact, by Euclidean distance, and runs on the host. It pays no heed to labels, and
    no row is its own neighbour. Memory grows linearly with the rows. Time grows with their square,
    unless a row has at most 8 values.

    Args:
      inputs: An array `[N, ...]`, or a pytree of them. A memory map or `data.NormalizedImages` is
        read in blocks, and never copied whole.
      labels: Integers `[N, ...]` or soft labels `[N, ..., K]`, as for `mixup`.
      num_neighbors: How many to find for each row.
      features: `[N, ...]`, such as embeddings, in which to measure distances in place of `inputs`.

    Returns:
      The `Neighborhoods` of all N rows. They refer to `inputs` and `labels`, and copy neither.

    Raises:
      ValueError: If the lengths differ, a value is not finite, or `num_neighbors` is not from 1 to
        N - 1.
      TypeError: If an array does not hold numbers, or is traced.

    Example:
      >>> import tsmix
      >>> found = tsmix.find_neighbors([0, 1, 3, 9], [0, 0, 1, 1], num_neighbors=2)
      >>> found.indices.tolist()
      [[1, 2], [0, 2], [1, 0], [2, 1]]
      >>> found[2:].neighbor_inputs.tolist()
      [[1, 0], [3, 1]]
    """
    count = arguments.require_int("num_neighbors", num_neighbors, 1)
    inputs, labels = _on_host("inputs", inputs), _host_array("labels", labels)
    name = "inputs" if features is None else "features"
    points = inputs if features is None else _on_host(name, features)
    given = {"inputs": inputs, "labels": labels, name: points}
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(given)}
    if len(lengths) != 1 or () in lengths or not jax.tree.leaves(inputs):
        shapes = jax.tree.map(lambda leaf: leaf.shape, given)
        raise ValueError(f"the arrays must share their first axis, but have the shapes {shapes}")
    if count >= len(labels):
        raise ValueError(f"num_neighbors must be less than the {len(labels)} rows, not {count}")
    indices = nearest_rows(name, jax.tree.leaves(points), count)
    looked_up = jax.tree.map(lambda leaf: _LookedUp(leaf, indices), (inputs, labels))
    return Neighborhoods(inputs, indices, *looked_up)


def _on_host(name: str, tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        is_lazy = hasattr(leaf, "shape") and not hasattr(leaf, "__array__")
        return leaf if is_lazy else _host_array(name, leaf)

    return jax.tree.map(convert, tree, is_leaf=is_list_of_numbers)


def _host_array(name: str, value: Any) -> np.ndarray:
    array = arguments.as_array(name, value)
    if not arguments.is_concrete(array):
        raise TypeError(f"{name} is traced; find the neighbours once, before training, outside jit")
    return np.asarray(array)

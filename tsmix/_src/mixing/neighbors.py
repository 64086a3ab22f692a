"""d-Mixup in which each row's partners are among its nearest neighbours, and their search."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

from tsmix._src.core import arguments
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.sharding import kernel
from tsmix._src.mixing.mixup import as_batch, as_mixable, combine, map_arrays
from tsmix._src.mixing.simplex import Recipe

_TREE_DIMENSIONS = 8  # with more, a tree is slower than comparing every pair
_BLOCK_ROWS = 1024
_BLOCK_VALUES = 2**23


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
    inputs, labels = map_arrays(_on_host, "inputs", inputs), _host_array("labels", labels)
    name = "inputs" if features is None else "features"
    points = inputs if features is None else map_arrays(_on_host, name, features)
    given = {"inputs": inputs, "labels": labels, name: points}
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(given)}
    if len(lengths) != 1 or () in lengths or not jax.tree.leaves(inputs):
        shapes = jax.tree.map(lambda leaf: leaf.shape, given)
        raise ValueError(f"the arrays must share their first axis, but have the shapes {shapes}")
    if count >= len(labels):
        raise ValueError(f"num_neighbors must be less than the {len(labels)} rows, not {count}")
    indices = _nearest_rows(name, jax.tree.leaves(points), count)
    looked_up = jax.tree.map(lambda leaf: _LookedUp(leaf, indices), (inputs, labels))
    return Neighborhoods(inputs, indices, *looked_up)


def _on_host(name: str, leaf: Any) -> Any:
    is_lazy = hasattr(leaf, "shape") and not hasattr(leaf, "__array__")
    return leaf if is_lazy else _host_array(name, leaf)


def _host_array(name: str, value: Any) -> np.ndarray:
    array = arguments.as_array(name, value)
    if not arguments.is_concrete(array):
        raise TypeError(f"{name} is traced; find the neighbours once, before training, outside jit")
    return np.asarray(array)


def neighbor_mixup(
    key: jax.Array,
    batch: Neighborhoods,
    labels: ArrayLike,
    *,
    num_classes: int,
    d: int = 1,
    alpha: jax.typing.ArrayLike = 1.0,
    per_example: bool = False,
) -> tuple[Any, jax.Array]:
    """Mixes each example with `d` of its nearest neighbours in the whole training set.

    Theorem 4.6 is about mixing points that are near each other, where `mixup` pairs them at random.
    Each row draws its own partners, without replacement. The theorem's bound on the angles between
    them is not enforced; `theory.sample_mixing_set` does that.

    Args:
      key: A random key.
      batch: Some rows of what `find_neighbors` returned: `neighborhoods[rows]`.
      labels: Those rows' labels, as for `mixup`.
      num_classes: K.
      d: Partners per example, from 0 to the number of neighbours.
      alpha: As for `mixup`.
      per_example: As for `mixup`.

    Returns:
      The mixed inputs and soft labels, as `mixup` returns them. A bad label makes NaN of the soft
      labels that it goes into.

    Raises:
      ValueError: If the shapes do not fit, or `d` or `alpha` is out of range.
      TypeError: If `batch` is no batch of `Neighborhoods`, or as `mixup` does.

    Example:
      In a loop of your own, index outside `jit`, and mix inside or outside it:

      >>> import functools, jax, numpy as np, optax, tsmix
      >>> key, x, y = jax.random.key(0), np.float32([[0], [1], [8], [9]]), np.array([0, 0, 1, 1])
      >>> near = tsmix.find_neighbors(x, y, num_neighbors=1)
      >>> mixed, targets = tsmix.neighbor_mixup(key, near[1:3], y[1:3], num_classes=2)
      >>> mixed.astype(int).tolist(), targets.round(3).tolist()
      ([[0], [8]], [[1.0, 0.0], [0.0, 1.0]])

      In `tsmix.training` it is a transform. `train` alone gets the neighbourhoods in place of the
      inputs; `init_state`, `predict` and the rest get plain inputs:

      >>> from tsmix import models, training
      >>> mix = training.Objective(functools.partial(tsmix.neighbor_mixup, num_classes=2, d=1))
      >>> model, sgd = models.MLP(2, widths=()), optax.sgd(0.1)
      >>> step = training.make_train_step(model, sgd, num_classes=2, objective=mix)
      >>> state = training.init_state(key, model, sgd, x)
      >>> int(training.train(key, step, state, near, y, epochs=3).step)
      3
    """
    if not isinstance(batch, Neighborhoods):
        raise TypeError(
            "batch must be rows of what tsmix.find_neighbors returned, not "
            f"{type(batch).__name__}; tsmix.training.train takes that in place of the inputs"
        )
    if not hasattr(batch.neighbor_labels, "dtype"):
        raise TypeError("batch is the whole training set; take some rows of it, or all with [:]")
    inputs, labels = as_batch(batch.inputs, labels, num_classes)
    count, size = batch.indices.shape
    recipe = Recipe.of(alpha, d, per_example)
    if recipe.d > size:
        raise ValueError(f"d must be at most the {size} neighbours that each row has, not {d}")
    their_inputs, their_labels = jax.tree.map(
        lambda leaf: leaf.reshape(count * size, *leaf.shape[2:]),
        (batch.neighbor_inputs, batch.neighbor_labels),
    )
    others = as_batch(their_inputs, their_labels, num_classes)
    return _mix(key, inputs, labels, others, recipe, num_classes, size)


@kernel(static_argnames=("num_classes", "size"), like=lambda _, x, y, *__: (x, y))
def _mix(
    key: jax.Array,
    inputs: Any,
    labels: jax.Array,
    others: tuple[Any, jax.Array],  # each row's `size` neighbours in turn
    recipe: Recipe,
    num_classes: int,
    size: int,
) -> tuple[Any, jax.Array]:
    count = labels.shape[0]
    weight_key, partner_key = jax.random.split(key)
    weights = recipe.draw_weights(weight_key, count)
    ranks = jax.random.uniform(partner_key, (count, size), jnp.float32)
    _, columns = jax.lax.top_k(ranks, recipe.d)

    def pick(leaf: jax.Array, column: jax.Array) -> jax.Array:
        # Row by row, so that a device needs only its own share of the neighbours.
        return jax.vmap(lambda row, i: row[i])(leaf.reshape(count, size, *leaf.shape[1:]), column)

    def mix(own: jax.Array, theirs: jax.Array) -> jax.Array:
        return combine(own, lambda column: pick(theirs, column), columns.T, weights)

    def their_targets(column: jax.Array) -> jax.Array:
        theirs = as_mixable(pick(others[1], column), num_classes)
        if theirs.shape != targets.shape:
            raise ValueError(
                f"labels give targets of shape {targets.shape}, and those that find_neighbors got "
                f"{theirs.shape}; give both the same labels"
            )
        return theirs

    targets = as_mixable(labels, num_classes)
    return jax.tree.map(mix, inputs, others[0]), combine(targets, their_targets, columns.T, weights)


def _nearest_rows(name: str, arrays: Sequence[Any], count: int) -> np.ndarray:
    """`[N, count]`, nearest first. A point is a row of each of `arrays`, flattened and joined."""
    dimensions = sum(math.prod(array.shape[1:]) for array in arrays)
    if dimensions == 0:
        raise ValueError(f"{name} has rows without values, so they have no distances")
    if dimensions <= _TREE_DIMENSIONS:
        return _by_tree(_points(name, arrays, slice(0, None)), count)
    return _by_blocks(name, arrays, count, max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // dimensions)))


def _points(name: str, arrays: Sequence[Any], rows: slice) -> np.ndarray:
    parts = [np.asarray(array[rows], np.float64) for array in arrays]
    points = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
    bad = np.flatnonzero(~(np.abs(points).max(1) < 1e150))  # whose square is finite
    if bad.size:
        raise ValueError(
            f"{name} must be finite and below 1e150, but row {rows.start + bad[0]} is not; "
            "drop that row, or fill it in"
        )
    return points


def _by_tree(points: np.ndarray, count: int) -> np.ndarray:
    _, found = KDTree(points).query(points, count + 1, workers=-1)
    # Among copies of a point, the row itself need not come first, nor be found at all.
    itself = found == np.arange(len(points))[:, None]
    itself[:, -1] |= ~itself.any(1)
    return found[~itself].reshape(-1, count).astype(np.int32)


def _by_blocks(name: str, arrays: Sequence[Any], count: int, size: int) -> np.ndarray:
    total = arrays[0].shape[0]
    blocks = [slice(start, min(start + size, total)) for start in range(0, total, size)]
    nearest = np.zeros((total, count), np.int32)
    distances = np.full((total, count), np.inf)
    # Far from the origin, |a|² + |b|² - 2ab would cancel.
    centre = np.median(_points(name, arrays, blocks[0]), axis=0)

    def keep_nearest(rows: slice, others: slice, squares: np.ndarray) -> None:
        known = np.concatenate([distances[rows], squares], axis=1)
        places = np.argpartition(known, count - 1, axis=1)[:, :count]
        old = np.take_along_axis(nearest[rows], np.minimum(places, count - 1), 1)
        nearest[rows] = np.where(places < count, old, others.start + places - count)
        distances[rows] = np.take_along_axis(known, places, 1)

    for index, rows in enumerate(blocks):
        first = _points(name, arrays, rows) - centre
        for others in blocks[index:]:
            second = _points(name, arrays, others) - centre
            squares = -2 * first @ second.T
            squares += np.vecdot(first, first)[:, None]
            squares += np.vecdot(second, second)
            if others == rows:
                np.fill_diagonal(squares, np.inf)
            else:
                keep_nearest(others, rows, squares.T)
            keep_nearest(rows, others, squares)
    return np.take_along_axis(nearest, np.lexsort((nearest, distances)), 1)

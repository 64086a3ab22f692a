"""d-Mixup in which each row's partners are among its nearest neighbours."""

from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.mixing import as_batch, as_targets, combine
from tsmix._src.neighbors.neighborhoods import Neighborhoods
from tsmix._src.sharding import kernel
from tsmix._src.simplex import as_concentration, draw_weights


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
    if arguments.require_int("d", d, 0) > size:
        raise ValueError(f"d must be at most the {size} neighbours that each row has, not {d}")
    flat_inputs, flat_labels = jax.tree.map(
        lambda leaf: leaf.reshape(count * size, *leaf.shape[2:]),
        (batch.neighbor_inputs, batch.neighbor_labels),
    )
    others = as_batch(flat_inputs, flat_labels, num_classes)
    return _mix(
        key,
        inputs,
        labels,
        others,
        as_concentration(alpha),
        num_classes=num_classes,
        size=size,
        d=d,
        per_example=bool(per_example),
    )


@kernel(
    static_argnames=("num_classes", "size", "d", "per_example"), like=lambda _, x, y, *__: (x, y)
)
def _mix(
    key: jax.Array,
    inputs: Any,
    labels: jax.Array,
    others: tuple[Any, jax.Array],  # each row's `size` neighbours in turn
    alpha: jax.Array | None,
    *,
    num_classes: int,
    size: int,
    d: int,
    per_example: bool,
) -> tuple[Any, jax.Array]:
    count = labels.shape[0]
    weight_key, partner_key = jax.random.split(key)
    weights = draw_weights(weight_key, alpha, (count if per_example else 1, d + 1))
    _, columns = jax.lax.top_k(jax.random.uniform(partner_key, (count, size), jnp.float32), d)

    def pick(leaf: jax.Array, column: jax.Array) -> jax.Array:
        # Row by row, so that a device needs only its own share of the neighbours.
        return jax.vmap(lambda row, i: row[i])(leaf.reshape(count, size, *leaf.shape[1:]), column)

    def mix(own: jax.Array, theirs: jax.Array) -> jax.Array:
        return combine(own, lambda column: pick(theirs, column), columns.T, weights)

    def their_targets(column: jax.Array) -> jax.Array:
        theirs = as_targets(pick(others[1], column), num_classes)
        if theirs.shape != targets.shape:
            raise ValueError(
                f"labels give targets of shape {targets.shape}, and those that find_neighbors got "
                f"{theirs.shape}; give both the same labels"
            )
        return theirs

    targets = as_targets(labels, num_classes)
    return jax.tree.map(mix, inputs, others[0]), combine(targets, their_targets, columns.T, weights)

"""Labels as a few classes a row, and what their weights count."""

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples

_MAX_ENTRIES = 8


def label_entries(rows: Examples) -> tuple[jax.Array, jax.Array]:
    """`[N, L]` classes, and their shares of the label.

    A soft label over many classes keeps its largest ones. The rest goes to one of the others,
    drawn in proportion, so that sums over the rows stay unbiased.
    """
    if not arguments.is_floating(rows.labels):
        return rows.labels.astype(jnp.int32)[:, None], jnp.ones_like(rows.weights)[:, None]
    labels = rows.labels.astype(rows.weights.dtype)
    if rows.num_classes <= _MAX_ENTRIES:
        return jax.lax.broadcasted_iota(jnp.int32, labels.shape, 1), labels
    shares, classes = jax.lax.top_k(labels, _MAX_ENTRIES - 1)
    reached = jnp.put_along_axis(labels, classes, 0, axis=1, inplace=False).cumsum(1)
    draws = jax.random.uniform(jax.random.key(0), (len(labels), 1), labels.dtype)
    drawn = jnp.argmax(reached > draws * reached[:, -1:], axis=1, keepdims=True)
    return jnp.hstack([classes, drawn.astype(classes.dtype)]), jnp.hstack([shares, reached[:, -1:]])


def are_counts(weights: jax.Array | np.ndarray) -> jax.Array | np.bool_:
    return (weights == weights.round()).all()


def one_row(weights: jax.Array) -> jax.Array:
    """The weight that leaving a row out takes away: one of its repeats, or else all of it."""
    return jnp.where(are_counts(weights) & (weights > 1), 1, weights)


def effective_rows(weights: np.ndarray) -> float:
    """Kish's count: how many rows of equal weight would be as informative."""
    return float(weights.sum() ** 2 / np.sum(weights**2))

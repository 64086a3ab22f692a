"""Checks of values inside a kernel. They give flags, and never synchronise with the host."""

from typing import Any

import jax
import jax.numpy as jnp

from tsmix._src.checks.arguments import is_floating, widen
from tsmix._src.status import FitStatus


def simplex_tolerance(dtype: Any) -> float:
    """How far from 1 a row of probabilities may sum: files round them, and so do narrow dtypes."""
    # In exp(log_softmax(z)), a logarithm down to -16 is rounded by up to 4 eps.
    return max(1.001e-3, 4.5 * float(jnp.finfo(dtype).eps))


def on_simplex(probs: jax.Array) -> jax.Array:
    wide = widen(probs)
    sums_to_one = jnp.abs(wide.sum(-1) - 1) <= simplex_tolerance(probs.dtype)
    return sums_to_one & (wide.min(-1) >= 0)


def in_unit_interval(values: jax.Array) -> jax.Array:
    return (values >= 0) & (widen(values) <= 1 + simplex_tolerance(values.dtype))


def valid_labels(labels: jax.Array, num_classes: int) -> jax.Array:
    if is_floating(labels):
        return on_simplex(labels)
    return in_range(labels, num_classes)


def in_range(indices: jax.Array, size: int) -> jax.Array:
    if indices.dtype.itemsize < 4:  # `size` may not fit the dtype
        indices = indices.astype(jnp.int32)
    return (indices >= 0) & (indices < size)


def valid_logits(logits: jax.Array) -> jax.Array:
    return (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)


def is_positive(value: jax.Array) -> jax.Array:
    return (value > 0) & (value < jnp.inf)


def count_bad(valid_rows: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(~(valid_rows & (weights >= 0)), dtype=jnp.int32)


def all_valid(bad_rows: jax.Array, total_weight: jax.Array) -> jax.Array:
    """Whether no row or weight is bad, and some example is left."""
    return (bad_rows == 0) & is_positive(total_weight)


def poison(tree: Any, valid: jax.Array) -> Any:
    """Makes floating leaves NaN where not valid; by a product, so that gradients are NaN too."""

    def spoil(leaf: jax.Array) -> jax.Array:
        if not is_floating(leaf):
            return leaf
        factor = jnp.where(valid, 1, jnp.nan).astype(leaf.dtype)
        factor = factor.reshape(factor.shape + (1,) * (leaf.ndim - factor.ndim))
        return leaf * factor + (factor - 1)  # XLA turns a product with a one-hot 0 into plain 0

    return jax.tree.map(spoil, tree)


def first_status(*cases: tuple[jax.Array, FitStatus], default: FitStatus | jax.Array) -> jax.Array:
    """The status of the first case that holds."""
    status = jnp.asarray(default, jnp.int32)
    for holds, value in reversed(cases):
        status = jnp.where(holds, jnp.int32(value), status)
    return status

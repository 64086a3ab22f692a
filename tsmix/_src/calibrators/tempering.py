"""The temperature from which the richer fits start, and their labels of probability zero.

No function of the logits' sizes can move a probability of zero. So a fit leaves out the labels that
fall on one, and counts them, which gives the `smoothing` that a row with a zero gets.
"""

import dataclasses

import jax
import jax.numpy as jnp

from tsmix._src import temperature_solver
from tsmix._src.calibrators.kernels import JAX
from tsmix._src.calibrators.methods import _tempered
from tsmix._src.calibrators.record import Settings
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import pick
from tsmix._src.sharding import kernel
from tsmix._src.status import FitStatus


def log_probs(logits: jax.Array, unit: jax.Array) -> jax.Array:
    return _tempered.log_probs(JAX, arguments.widen(logits), unit)


def best_unit(possible: Examples) -> tuple[jax.Array, jax.Array]:
    """The temperature of rows from `without_impossible`, and its status."""
    temperature, _, status = temperature_solver.solve(possible)
    return temperature, status


@kernel(like=lambda rows, settings: rows.scores)
def without_impossible(rows: Examples, settings: Settings) -> tuple[Examples, jax.Array]:
    """The rows less the labels of probability zero, and the `smoothing` that makes up for them."""
    zero, top = jnp.isneginf(rows.scores), rows.scores.argmax(-1)
    if arguments.is_floating(rows.labels):
        labels = rows.labels.astype(rows.weights.dtype)
        left = jnp.where(zero, 0, labels)
        mass = left.sum(-1, keepdims=True)
        kept = mass[:, 0] / labels.sum(-1)
        fallback = jax.nn.one_hot(top, rows.num_classes, dtype=labels.dtype)
        labels = jnp.where(mass > 0, left / jnp.where(mass > 0, mass, 1), fallback)
    else:
        kept = jnp.where(pick(zero, rows.labels), 0, jnp.ones_like(rows.weights))
        labels = jnp.where(kept > 0, rows.labels.astype(top.dtype), top)
    weights = rows.weights * kept
    total, exposed = rows.weights.sum(), jnp.where(zero.any(-1), rows.weights, 0).sum()
    # The prior is one more such label among all the rows.
    prior = settings.regularization.astype(total.dtype)
    lost = jnp.sum(rows.weights - weights) + prior * (exposed + 1) / (total + 1)
    smoothing = jnp.minimum(lost / jnp.where(exposed + prior > 0, exposed + prior, 1), 1)
    # If no label is possible, every row counts as right, and a fit leaves the logits as they are.
    weights = jnp.where(weights.sum() > 0, weights, rows.weights)
    return dataclasses.replace(rows, labels=labels, weights=weights), smoothing


def settled(status: jax.Array, converged: jax.Array) -> jax.Array:
    """The status of a fit that began with a temperature of this status."""
    own = jnp.where(converged, FitStatus.CONVERGED, FitStatus.NOT_CONVERGED).astype(status.dtype)
    return jnp.where(status == FitStatus.CONVERGED, own, status)

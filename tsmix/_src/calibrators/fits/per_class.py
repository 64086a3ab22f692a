"""How far to trust a free curve for each class, by a leave-one-out NLL."""

import jax
import jax.numpy as jnp

from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.kernels import JAX
from tsmix._src.calibrators.labels import label_entries, one_row
from tsmix._src.calibrators.methods._per_class import normalised
from tsmix._src.calibrators.record import Fit, Params, Settings
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import soft_labels
from tsmix._src.status import FitStatus


def fit_blend(
    curves: Params, fitted: jax.Array, support: jax.Array, rows: Examples, settings: Settings
) -> Fit:
    """`fitted` is the curves' values at the rows, `[N, K]`; `support` is the weight behind each."""
    possible, _ = tempering.without_impossible(rows, settings)
    unit, _ = tempering.best_unit(possible)
    prior, total = settings.regularization.astype(unit.dtype), rows.weights.sum()
    smoothing = prior / (total + prior)

    own = one_row(rows.weights)[:, None] / jnp.where(support > 0, support, 1)
    outcomes = soft_labels(rows.labels, rows.num_classes, unit.dtype)
    left_out = jnp.maximum(fitted + own * (fitted * (1 - outcomes) - outcomes), 0)
    tempered = jnp.exp(tempering.log_probs(rows.scores, unit))
    labels, shares = label_entries(rows)
    rival, plain = (
        jnp.take_along_axis(probs, labels, axis=1, mode="clip") + 1 / (total + 1) / rows.num_classes
        for probs in (normalised(JAX, left_out, tempered), tempered)
    )

    def halve(step: jax.Array, low: jax.Array) -> jax.Array:
        middle = low + jnp.exp2(-1 - step.astype(low.dtype))
        gains = shares * (rival - plain) / (plain + middle * (rival - plain))
        return jnp.where(jnp.sum(rows.weights[:, None] * gains) > 0, middle, low)

    best = jax.lax.fori_loop(0, 24, halve, jnp.zeros_like(unit))
    trust = jnp.where(prior > 0, best / (best + prior * (1 - best)), 1)
    params = curves | {"smoothing": smoothing, "unit": unit, "trust": trust}
    return params, jnp.int32(FitStatus.CONVERGED)

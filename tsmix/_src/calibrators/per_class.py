"""What isotonic regression and histogram binning share: a free curve for each class.

The K curves' values are normalised to sum to 1. With few rows a class they are mostly noise, so
they get only the share `trust` of the prediction, which minimises a leave-one-out NLL; the rest is
a temperature's. A small `smoothing` share of the uniform prediction is then mixed in, since an
estimate of exactly 0 makes one new mistake cost an infinite NLL.
"""

import jax
import jax.numpy as jnp

from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.labels import label_entries, one_row
from tsmix._src.calibrators.record import Fit, Params, Settings, Stored, positive, share
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import soft_labels
from tsmix._src.status import FitStatus

# A file of format 1 has no temperature: its curves have all the trust.
BLEND_ARRAYS = {
    "smoothing": Stored(allows=share, since=1),
    "unit": Stored(allows=positive),
    "trust": Stored(allows=share),
}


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
        for probs in (_normalised(left_out, tempered), tempered)
    )

    def halve(step: jax.Array, low: jax.Array) -> jax.Array:
        middle = low + jnp.exp2(-1 - step.astype(low.dtype))
        gains = shares * (rival - plain) / (plain + middle * (rival - plain))
        return jnp.where(jnp.sum(rows.weights[:, None] * gains) > 0, middle, low)

    best = jax.lax.fori_loop(0, 24, halve, jnp.zeros_like(unit))
    trust = jnp.where(prior > 0, best / (best + prior * (1 - best)), 1)
    params = curves | {"smoothing": smoothing, "unit": unit, "trust": trust}
    return params, jnp.int32(FitStatus.CONVERGED)


def blend(params: Params, scores: jax.Array, logits: jax.Array) -> jax.Array:
    """The calibrated logits, from the curves' values."""
    probs = _normalised(scores, jax.nn.softmax(logits))
    if "trust" in params:
        tempered = jnp.exp(tempering.log_probs(logits, params["unit"]))
        probs = params["trust"] * probs + (1 - params["trust"]) * tempered
    smoothing = params["smoothing"]
    return jnp.log((1 - smoothing) * probs + smoothing / logits.shape[-1])


def _normalised(scores: jax.Array, otherwise: jax.Array) -> jax.Array:
    total = scores.sum(-1, keepdims=True)
    return jnp.where(total > 0, scores / jnp.where(total > 0, total, 1), otherwise)

"""Calibrators that are linear in the log-probabilities: class biases, vector and matrix scaling.

With `x = log_softmax(logits / unit)`, the new logits are

    scale * x + bias + max(x, -30) * diagonal + max(x, -30) @ matrix

where each method has the first few terms. `unit` is the typical margin of the model's mistakes, so
a fit depends neither on the logits' scale nor on a shift of a row. `scale` is free; the other terms
have Gaussian priors at zero, so with few rows every method falls back on one temperature.
"""

import jax
import jax.numpy as jnp

from tsmix._src import temperature_solver
from tsmix._src.calibrators.newton import minimise
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import cross_entropy
from tsmix._src.rowwise import weighted_mean
from tsmix._src.status import FitStatus, first_status
from tsmix._src.temperature import divide_logits

Params = dict[str, jax.Array]

TERMS = {
    "temperature_bias": ("bias",),
    "vector": ("bias", "diagonal"),
    "matrix": ("bias", "diagonal", "matrix"),
}
# Below this a log-probability says no more than "not this class".
_FEATURE_FLOOR = -30.0
_FINITE_FLOOR = -1e9
# Under this mean NLL the rows are separated, and only a lack of steps kept the fit finite.
_SEPARATED_NLL = 1e-5


def shapes(method: str, num_classes: int) -> dict[str, tuple[int, ...]]:
    ranks = {"bias": 1, "diagonal": 1, "matrix": 2}
    return {"unit": (), "scale": ()} | {
        name: (num_classes,) * ranks[name] for name in TERMS[method]
    }


def _prior_precisions(num_classes: int) -> dict[str, float]:
    # A new logit sums K matrix entries, so their variance shrinks with K.
    return {"scale": 0.0, "bias": 1.0, "diagonal": 10.0, "matrix": 10.0 * num_classes}


def fit(method: str, rows: Examples, regularization: jax.Array) -> tuple[Params, jax.Array]:
    survey = temperature_solver.survey_rows(rows)
    unit = temperature_solver.typical_gap(survey)
    log_probs = _log_probs(rows.scores, unit)
    shares = (rows.weights / rows.weights.sum())[:, None]
    # Centred, the features do not compete with the biases.
    centre = jnp.sum(shares * _features(log_probs), axis=0)
    features = _features(log_probs) - centre

    identity = {
        name: jnp.full(shape, name == "scale", unit.dtype)
        for name, shape in shapes(method, rows.num_classes).items()
        if name != "unit"
    }
    strength = regularization.astype(unit.dtype) / rows.weights.sum()
    priors = {name: strength * _prior_precisions(rows.num_classes)[name] for name in identity}

    def nll(params: Params) -> jax.Array:
        losses = cross_entropy(_transform(params, log_probs, features), rows.labels)
        return weighted_mean(losses.astype(unit.dtype), rows.weights)

    def objective(params: Params) -> jax.Array:
        return nll(params) + sum(priors[name] * jnp.sum(params[name] ** 2) for name in params) / 2

    def curvature(params: Params) -> Params:
        probs = jax.nn.softmax(_transform(params, log_probs, features))
        spread = shares * probs * (1 - probs)
        finite = jnp.maximum(log_probs, _FINITE_FLOOR)
        deviation = finite - jnp.sum(probs * finite, axis=1, keepdims=True)
        diagonal = {
            "scale": jnp.sum(shares * probs * deviation**2),
            "bias": spread.sum(0),
            "diagonal": jnp.sum(spread * features**2, axis=0),
            "matrix": (features**2).T @ spread,
        }
        return {name: diagonal[name] + priors[name] for name in params}

    params, converged = minimise(objective, curvature, identity)
    of_temperature = temperature_solver.classify(survey)
    status = first_status(
        (of_temperature == FitStatus.INVALID, FitStatus.INVALID),
        ((of_temperature == FitStatus.AT_ZERO) | (nll(params) < _SEPARATED_NLL), FitStatus.AT_ZERO),
        (~converged, FitStatus.NOT_CONVERGED),
        default=FitStatus.CONVERGED,
    )
    params["bias"] -= _class_terms(params, centre)
    identity["unit"], params["unit"] = jnp.ones_like(unit), unit
    unchanged = status == FitStatus.AT_ZERO
    return jax.tree.map(lambda a, b: jnp.where(unchanged, a, b), identity, params), status


def apply(params: Params, logits: jax.Array) -> jax.Array:
    log_probs = _log_probs(logits, params["unit"])
    return _transform(params, log_probs, _features(log_probs))


def _log_probs(logits: jax.Array, unit: jax.Array) -> jax.Array:
    logits = arguments.widen(logits)
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    return jax.nn.log_softmax(divide_logits(shifted, unit))


def _features(log_probs: jax.Array) -> jax.Array:
    return jnp.maximum(log_probs, _FEATURE_FLOOR)


def _transform(params: Params, log_probs: jax.Array, features: jax.Array) -> jax.Array:
    logits = params["scale"] * jnp.maximum(log_probs, _FINITE_FLOOR) + params["bias"]
    return jnp.where(jnp.isneginf(log_probs), -jnp.inf, logits + _class_terms(params, features))


def _class_terms(params: Params, features: jax.Array) -> jax.Array | float:
    terms = features * params["diagonal"] if "diagonal" in params else 0.0
    if "matrix" in params:
        terms += jnp.matmul(features, params["matrix"], precision="highest")
    return terms

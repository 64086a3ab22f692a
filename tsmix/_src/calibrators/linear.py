"""Calibrators that are linear in the log-probabilities: class biases, vector and matrix scaling.

With `x = log_softmax(logits / unit)`, the new logits are

    scale * x + bias + max(x, -30) * diagonal + max(x, -30) @ matrix

where each method has the first few terms. `unit` is the typical margin of the model's mistakes, so
a fit depends neither on the logits' scale nor on a shift of a row. `scale` is free. Each other term
has a Gaussian prior at zero, whose precision starts at twice the term's size and then follows the
evidence, so with few rows every method falls back on one temperature.
"""

import functools
import math

import jax
import jax.numpy as jnp

from tsmix._src import temperature_solver
from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.labels import one_row
from tsmix._src.calibrators.newton import minimise
from tsmix._src.calibrators.record import Fit, Method, Params, Settings, Stored, positive, share
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import cross_entropy, soft_labels
from tsmix._src.rowwise import varying_like, weighted_mean
from tsmix._src.status import FitStatus, first_status

_RANKS = {"scale": 0, "bias": 1, "diagonal": 1, "matrix": 2}
# Below this a log-probability says no more than "not this class".
_FEATURE_FLOOR = -30.0
_FINITE_FLOOR = -1e9
# Under this mean NLL the rows are separated, and only a lack of steps kept the fit finite.
_SEPARATED_NLL = 1e-5
_ROUNDS = 2  # of fitting, each with the precisions that the last one gave evidence for
_DOUBT = 2.0  # the standard deviation of the log of a precision, before any evidence


def method(name: str, label: str, terms: tuple[str, ...], max_classes: float = math.inf) -> Method:
    arrays = {term: Stored(("K",) * _RANKS[term], since=1) for term in ("scale", *terms)}
    return Method(
        name,
        label,
        functools.partial(_fit, tuple(arrays)),
        _apply,
        {"unit": Stored(allows=positive, since=1), **arrays, "smoothing": Stored(allows=share)},
        serves=lambda rows, classes: classes <= min(rows / 2, max_classes),
    )


def _fit(terms: tuple[str, ...], rows: Examples, settings: Settings) -> Fit:
    rows, smoothing = tempering.without_impossible(rows, settings)
    survey = temperature_solver.survey_rows(rows)
    unit, total = temperature_solver.typical_gap(survey), rows.weights.sum()
    log_probs = tempering.log_probs(rows.scores, unit)
    shares = (rows.weights / total)[:, None]
    # Centred, the features do not compete with the biases.
    centre = jnp.sum(shares * _features(log_probs), axis=0, keepdims=True)
    features = _features(log_probs) - centre
    identity = {
        name: jnp.full((rows.num_classes,) * _RANKS[name], name == "scale", unit.dtype)
        for name in terms
    }

    def nll(params: Params) -> jax.Array:
        losses = cross_entropy(_transform(params, log_probs, features), rows.labels)
        return weighted_mean(losses.astype(unit.dtype), rows.weights)

    def squared_sums(per_logit: jax.Array) -> Params:
        """For each entry of a term: over the rows, `per_logit` times its feature squared."""
        squares = features**2
        sums = {"bias": per_logit.sum(0), "diagonal": jnp.sum(per_logit * squares, axis=0)}
        return {name: sums[name] if name in sums else squares.T @ per_logit for name in terms[1:]}

    def information(params: Params) -> Params:
        probs = jax.nn.softmax(_transform(params, log_probs, features))
        finite = jnp.maximum(log_probs, _FINITE_FLOOR)
        deviation = finite - jnp.sum(probs * finite, axis=1, keepdims=True)
        scale = jnp.sum(shares * probs * deviation**2)
        return squared_sums(shares * probs * (1 - probs)) | {"scale": scale}

    usual = {
        name: jnp.asarray(2 * x.size * bool(x.ndim), unit.dtype) for name, x in identity.items()
    }
    strength = settings.regularization.astype(unit.dtype)

    def fit_and_adapt(_: int, state: tuple) -> tuple:
        params, precisions, _ = state
        priors = {name: strength * precisions[name] / total for name in terms}
        params, converged = minimise(
            lambda x: nll(x) + sum(priors[name] * jnp.sum(x[name] ** 2) for name in x) / 2,
            lambda x: jax.tree.map(jnp.add, information(x), priors),
            params,
        )
        probs = jax.nn.softmax(_transform(params, log_probs, features))
        residuals = soft_labels(rows.labels, rows.num_classes, probs.dtype) - probs
        known = squared_sums(rows.weights[:, None] * probs * (1 - probs))
        noise = squared_sums((rows.weights * one_row(rows.weights))[:, None] * residuals**2)
        for name in terms[1:]:
            slopes = params[name] * (known[name] + total * priors[name])  # of the likelihood, at 0
            signal = slopes**2 - noise[name]
            precisions[name] = _evident_precision(signal, known[name], usual[name])
        return params, precisions, converged

    start = varying_like(unit, (identity, usual, jnp.array(False)))
    params, _, converged = jax.lax.fori_loop(0, _ROUNDS, fit_and_adapt, start)
    all_right = temperature_solver.classify(survey) == FitStatus.AT_ZERO
    unchanged = all_right | (nll(params) < _SEPARATED_NLL)
    status = first_status(
        (unchanged, FitStatus.AT_ZERO),
        (~converged, FitStatus.NOT_CONVERGED),
        default=FitStatus.CONVERGED,
    )
    params["bias"] -= _class_terms(params, centre)[0]
    identity["unit"], params["unit"] = jnp.ones_like(unit), unit
    params = jax.tree.map(functools.partial(jnp.where, unchanged), identity, params)
    return params | {"smoothing": smoothing}, status


def _evident_precision(signal: jax.Array, information: jax.Array, usual: jax.Array) -> jax.Array:
    """The posterior mean, in logs, of a term's precision, with its entries taken as independent.

    `signal` is how far each entry's squared slope exceeds what single rows give it. A model's own
    idea of that noise is too low where its tails are too thin, which would pass for evidence.
    """
    signal, information = signal.reshape(1, -1), information.reshape(1, -1)
    offsets = jnp.linspace(-14, 8, 45, dtype=signal.dtype)
    precisions = usual * jnp.exp(offsets)[:, None]
    evidence = (signal + information) / (information + precisions)
    evidence -= jnp.log1p(information / precisions)
    chances = jax.nn.softmax((evidence.sum(1) - (offsets / _DOUBT) ** 2) / 2)
    return usual * jnp.exp(jnp.sum(chances * offsets))


def _apply(params: Params, logits: jax.Array) -> jax.Array:
    log_probs = tempering.log_probs(logits, params["unit"])
    logits = _transform(params, log_probs, _features(log_probs))
    return tempering.without_zeros(logits, params["smoothing"]) if "smoothing" in params else logits


def _features(log_probs: jax.Array) -> jax.Array:
    return jnp.maximum(log_probs, _FEATURE_FLOOR)


def _transform(params: Params, log_probs: jax.Array, features: jax.Array) -> jax.Array:
    logits = params["scale"] * jnp.maximum(log_probs, _FINITE_FLOOR) + params["bias"][None]
    return jnp.where(jnp.isneginf(log_probs), -jnp.inf, logits + _class_terms(params, features))


def _class_terms(params: Params, features: jax.Array) -> jax.Array:
    terms = jnp.zeros_like(features)
    if "diagonal" in params:
        terms += features * params["diagonal"][None]
    if "matrix" in params:
        terms += jnp.matmul(features, params["matrix"], precision="highest")
    return terms

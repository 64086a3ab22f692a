"""The linear calibrators' terms by Newton's method, and their priors by the evidence."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tsmix._src import temperature_solver
from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.kernels import JAX
from tsmix._src.calibrators.labels import one_row
from tsmix._src.calibrators.methods import _linear
from tsmix._src.calibrators.newton import minimise
from tsmix._src.calibrators.record import Fit, Params, Settings
from tsmix._src.checks.examples import Examples
from tsmix._src.checks.validity import first_status
from tsmix._src.losses import cross_entropy, soft_labels
from tsmix._src.rowwise import sum_blocks, sum_rows, varying_like, weighted_sum
from tsmix._src.status import FitStatus

# Under this mean NLL the rows are separated, and only a lack of steps kept the fit finite.
_SEPARATED_NLL = 1e-5
_ROUNDS = 2  # of fitting, each with the precisions that the last one gave evidence for
_DOUBT = 2.0  # the standard deviation of the log of a precision, before any evidence


class _Block(NamedTuple):
    """Some of the rows, under the parameters that are being tried."""

    terms: tuple[str, ...]  # those that have a prior
    shares: jax.Array
    log_probs: jax.Array
    features: jax.Array
    logits: jax.Array
    labels: jax.Array
    one_row: jax.Array


def fit(terms: tuple[str, ...], rows: Examples, settings: Settings) -> Fit:
    rows, smoothing = tempering.without_impossible(rows, settings)
    survey = temperature_solver.survey_rows(rows)
    unit, total = temperature_solver.typical_gap(survey), rows.weights.sum()
    log_probs = tempering.log_probs(rows.scores, unit)
    shares, one_rows = rows.weights / total, one_row(rows.weights)
    # Centred, the features do not compete with the biases.
    centre = sum_rows(
        lambda shares, x: jnp.sum(shares[:, None] * _linear.floored(JAX, x), axis=0, keepdims=True),
        shares,
        log_probs,
    )
    identity = {
        name: jnp.full((rows.num_classes,) * _linear.AXES[name], name == "scale", unit.dtype)
        for name in terms
    }

    def mean(measure: Callable[[_Block], Any], params: Params) -> Any:
        def of_block(shares: jax.Array, x: jax.Array, labels: jax.Array, one: jax.Array) -> Any:
            features = _linear.floored(JAX, x) - centre
            logits = _linear.transform(JAX, params, x, features)
            return measure(_Block(terms[1:], shares, x, features, logits, labels, one))

        return sum_blocks(of_block, shares, log_probs, rows.labels, one_rows)

    usual = {
        name: jnp.asarray(2 * x.size * bool(x.ndim), unit.dtype) for name, x in identity.items()
    }
    strength = settings.regularization.astype(unit.dtype)

    def fit_and_adapt(_: int, state: tuple) -> tuple:
        params, precisions, _ = state
        priors = {name: strength * precisions[name] / total for name in terms}
        params, converged = minimise(
            lambda x: mean(_nll, x) + sum(priors[name] * jnp.sum(x[name] ** 2) for name in x) / 2,
            lambda x: jax.tree.map(jnp.add, mean(_information, x), priors),
            params,
        )
        known, noise = jax.tree.map(lambda x: total * x, mean(_known_and_noise, params))
        for name in terms[1:]:
            slopes = params[name] * (known[name] + total * priors[name])  # of the likelihood, at 0
            signal = slopes**2 - noise[name]
            precisions[name] = _evident_precision(signal, known[name], usual[name])
        return params, precisions, converged

    start = varying_like(unit, (identity, usual, jnp.array(False)))
    params, _, converged = jax.lax.fori_loop(0, _ROUNDS, fit_and_adapt, start)
    all_right = temperature_solver.classify(survey) == FitStatus.AT_ZERO
    unchanged = all_right | (mean(_nll, params) < _SEPARATED_NLL)
    status = first_status(
        (unchanged, FitStatus.AT_ZERO),
        (~converged, FitStatus.NOT_CONVERGED),
        default=FitStatus.CONVERGED,
    )
    params["bias"] -= _linear.class_terms(JAX, params, centre)[0]
    identity["unit"], params["unit"] = jnp.ones_like(unit), unit
    params = jax.tree.map(functools.partial(jnp.where, unchanged), identity, params)
    return params | {"smoothing": smoothing}, status


def _nll(block: _Block) -> jax.Array:
    losses = cross_entropy(block.logits, block.labels)
    return weighted_sum(losses.astype(block.shares.dtype), block.shares)


def _information(block: _Block) -> Params:
    probs = jax.nn.softmax(block.logits)
    finite = jnp.maximum(block.log_probs, _linear.FINITE_FLOOR)
    deviation = finite - jnp.sum(probs * finite, axis=1, keepdims=True)
    scale = jnp.sum(block.shares[:, None] * probs * deviation**2)
    return _squared_sums(block, probs * (1 - probs)) | {"scale": scale}


def _known_and_noise(block: _Block) -> tuple[Params, Params]:
    probs = jax.nn.softmax(block.logits)
    residuals = soft_labels(block.labels, probs.shape[1], probs.dtype) - probs
    noise = _squared_sums(block, block.one_row[:, None] * residuals**2)
    return _squared_sums(block, probs * (1 - probs)), noise


def _squared_sums(block: _Block, per_logit: jax.Array) -> Params:
    """For each entry of a term: over the rows, `per_logit` times its feature squared."""
    per_logit, squares = block.shares[:, None] * per_logit, block.features**2
    sums = {"bias": per_logit.sum(0), "diagonal": jnp.sum(per_logit * squares, axis=0)}
    return {name: sums[name] if name in sums else squares.T @ per_logit for name in block.terms}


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

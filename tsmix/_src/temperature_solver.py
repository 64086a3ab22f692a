"""The minimiser of the NLL over the temperature. Nothing here is differentiated.

Call `top - z` a logit's gap. The NLL is convex in 1/T, and at its minimum the mean gap that the
tempered model expects, A(T), equals the labels' mean gap, G. A rises with T from 0 to the plain
mean of the gaps, so comparing G with those two ends tells whether a finite optimum exists. If so,
log(A / G) = 0 is solved in log T, where it is nearly straight, by Halley's method in a bracket.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import label_gap
from tsmix._src.rowwise import map_rows, row_sums, varying_like, weighted_mean
from tsmix._src.status import FitStatus, first_status

_MAX_PASSES = 100
# Above this many logits, a fit to every 16th row brings the start within a pass or two.
_WARM_START_SIZE, _WARM_START_STRIDE = 2**21, 16
# At T = G / excess the NLL is at most this far above its limit.
_LIMIT_EXCESS = 1e-6


class Survey(NamedTuple):
    """What one pass tells of each row, whatever the temperature."""

    top: jax.Array
    label_gap: jax.Array
    mean_gap: jax.Array
    error: jax.Array  # the label's mass outside the top classes
    valid: jax.Array


class _Search(NamedTuple):
    temperature: jax.Array
    nll: jax.Array
    low: jax.Array
    high: jax.Array
    last_step: jax.Array
    step_before: jax.Array
    passes: jax.Array
    done: jax.Array


def solve(rows: Examples) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The temperature, the NLL there, and the status."""
    survey = survey_rows(rows)
    status = classify(rows, survey)
    start = typical_gap(survey, rows.weights)
    if rows.scores.size >= _WARM_START_SIZE:
        few, few_survey = jax.tree.map(lambda leaf: leaf[::_WARM_START_STRIDE], (rows, survey))
        has_optimum = classify(few, few_survey) == FitStatus.CONVERGED
        start = _search(few, few_survey, start, has_optimum).temperature

    gap = weighted_mean(survey.label_gap, rows.weights)
    limit = jnp.where(status == FitStatus.AT_INFINITY, _representable(gap / _LIMIT_EXCESS), 1)
    has_optimum = status == FitStatus.CONVERGED
    found = _search(rows, survey, jnp.where(has_optimum, start, limit), has_optimum)

    temperature, nll = validity.poison((found.temperature, found.nll), status != FitStatus.INVALID)
    impossible_label = validity.all_valid(rows, survey.valid) & jnp.isposinf(gap)
    status = first_status((~found.done, FitStatus.NOT_CONVERGED), default=status)
    return temperature, jnp.where(impossible_label, jnp.inf, nll), status


def survey_rows(rows: Examples) -> Survey:
    return map_rows(_survey, rows.scores, rows.labels)


def classify(rows: Examples, survey: Survey) -> jax.Array:
    """Where the optimum lies: CONVERGED stands for a finite one."""
    gap = weighted_mean(survey.label_gap, rows.weights)
    mean_gap = weighted_mean(survey.mean_gap, rows.weights)
    rounding = 16 * jnp.finfo(gap.dtype).eps
    return first_status(
        (~(validity.all_valid(rows, survey.valid) & jnp.isfinite(gap)), FitStatus.INVALID),
        (mean_gap == 0, FitStatus.FLAT),
        (gap == 0, FitStatus.AT_ZERO),
        (mean_gap <= gap * (1 + rounding), FitStatus.AT_INFINITY),
        default=FitStatus.CONVERGED,
    )


def typical_gap(survey: Survey, weights: jax.Array) -> jax.Array:
    """The mean gap of the mistakes (near 1 for a calibrated model), or 1 if there are none."""
    gap = weighted_mean(survey.label_gap, weights) / weighted_mean(survey.error, weights)
    return jnp.where(validity.is_positive(gap), _representable(gap), 1)


def _survey(logits: jax.Array, labels: jax.Array) -> Survey:
    logits = arguments.widen(logits)
    top = logits.max(-1, keepdims=True)
    possible = ~jnp.isneginf(logits)
    total, count = row_sums(jnp.where(possible, top - logits, 0), possible.astype(logits.dtype))
    gap = label_gap(logits, top, labels)
    if arguments.is_floating(labels):
        shares = labels.astype(logits.dtype)
        mass, error = row_sums(shares, jnp.where(logits < top, shares, 0))
        gap, error = gap / mass, error / mass
    else:
        error = (gap > 0).astype(logits.dtype)
    valid = jnp.isfinite(top[:, 0]) & ~jnp.isnan(total)
    valid &= validity.valid_labels(labels, logits.shape[-1])
    return Survey(top[:, 0], gap, total / count, error, valid)


def _search(rows: Examples, survey: Survey, start: jax.Array, has_optimum: jax.Array) -> _Search:
    """Without an optimum, this only evaluates the NLL at `start`."""
    gap = weighted_mean(survey.label_gap, rows.weights)
    eps = float(jnp.finfo(gap.dtype).eps)

    def advance(search: _Search) -> _Search:
        temperature = search.temperature
        log_norm, expected, variance, third = _moments(rows, survey.top, temperature)
        observed = gap / temperature
        residual = jnp.log(expected / observed)
        slope = variance / expected
        bend = (third - variance) / variance - slope  # second derivative over first
        newton = -residual / slope
        halley = newton / jnp.clip(1 + newton * bend / 2, 0.5, 2)

        too_hot = residual > 0
        low = jnp.where(too_hot, search.low, temperature)
        high = jnp.where(too_hot, temperature, search.high)
        step, trusted = _safeguard(halley, search, jnp.log(jnp.stack([low, high]) / temperature))
        settled = ~has_optimum | (jnp.abs(residual) <= 2 * eps)
        step = jnp.where(settled, 0, step)
        # Halley's error is the cube of its step, and so is that of this Taylor series.
        done = jnp.abs(step) <= jnp.where(trusted, eps ** (1 / 3), 4 * eps)
        first = expected - observed
        nll = log_norm + observed + step * (first + step * (variance - first) / 2)
        moved = _representable(temperature * jnp.exp(step))
        return _Search(moved, nll, low, high, step, search.last_step, search.passes + 1, done)

    zero = jnp.zeros_like(gap)
    first = _Search(
        start, zero, zero, zero + jnp.inf, zero + 1, zero + jnp.inf, jnp.int32(0), jnp.array(False)
    )
    return jax.lax.while_loop(
        lambda search: ~search.done & (search.passes < _MAX_PASSES),
        advance,
        varying_like(gap, first),
    )


def _safeguard(step: jax.Array, search: _Search, bracket: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Keeps a step that stays in the bracket and makes progress; else bisects, or strides out."""
    down, up = bracket
    closed = jnp.isfinite(up - down)
    reach = jnp.clip(2 * jnp.abs(search.last_step), 2, 16)
    allowed = jnp.where(closed, jnp.abs(search.step_before) / 2, reach)
    trusted = (down <= step) & (step <= up) & (jnp.abs(step) <= allowed)
    stride = jnp.where(up > 0, reach, -reach)
    return jnp.where(trusted, step, jnp.where(closed, (down + up) / 2, stride)), trusted


def _moments(rows: Examples, top: jax.Array, temperature: jax.Array) -> list[jax.Array]:
    """Means over rows of the log normaliser, and of the first three cumulants of gap / T."""

    def per_row(logits: jax.Array, top: jax.Array) -> tuple[jax.Array, ...]:
        gaps = jnp.minimum((top[:, None] - arguments.widen(logits)) * (1 / temperature), 1e4)
        masses = jnp.exp(-gaps)
        norm, first, second, third = row_sums(
            masses, masses * gaps, masses * gaps**2, masses * gaps**3
        )
        mean = first / norm
        variance = second / norm - mean**2
        return jnp.log(norm), mean, variance, third / norm - 3 * mean * variance - mean**3

    return [weighted_mean(moment, rows.weights) for moment in map_rows(per_row, rows.scores, top)]


def _representable(temperature: jax.Array) -> jax.Array:
    """Keeps both T and 1/T normal numbers."""
    tiny = float(jnp.finfo(temperature.dtype).tiny)
    return jnp.clip(temperature, 2 * tiny, 0.5 / tiny)

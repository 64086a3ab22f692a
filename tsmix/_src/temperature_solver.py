"""The minimiser of the NLL over the temperature. Its search is never differentiated.

Call `top - z` a logit's gap. The NLL is convex in 1/T, and at its minimum the mean gap that the
tempered model expects, A(T), equals the labels' mean gap, G. A rises with T from 0 to the plain
mean of the gaps, so comparing G with those two ends tells whether a finite optimum exists. If so,
log(A / G) = 0 is solved in log T, where it is nearly straight, by Halley's method in a bracket.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.examples import Examples
from tsmix._src.checks.validity import first_status
from tsmix._src.losses import label_gap
from tsmix._src.rowwise import row_sums, sum_rows, varying_like, weighted_sum
from tsmix._src.status import FitStatus

_MAX_PASSES = 100
# Above this many logits, a fit to every 16th row brings the start within a pass or two.
_WARM_START_SIZE, _WARM_START_STRIDE = 2**21, 16
# At T = G / excess the NLL is at most this far above its limit.
_LIMIT_EXCESS = 1e-6


class Survey(NamedTuple):
    """What one pass tells, whatever the temperature: means over the rows."""

    label_gap: jax.Array  # G
    mean_gap: jax.Array  # A at infinity
    error: jax.Array  # the labels' mass outside the top classes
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
    status, gap, start = classify(survey), survey.label_gap, typical_gap(survey)
    if not jax.export.is_symbolic_dim(rows.scores.size) and rows.scores.size >= _WARM_START_SIZE:
        few = jax.tree.map(lambda leaf: leaf[::_WARM_START_STRIDE], rows)
        few_survey = survey_rows(few)
        has_optimum = classify(few_survey) == FitStatus.CONVERGED
        start = _search(few, few_survey.label_gap, start, has_optimum).temperature

    limit = jnp.where(status == FitStatus.AT_INFINITY, _representable(gap / _LIMIT_EXCESS), 1)
    has_optimum = status == FitStatus.CONVERGED
    found = _search(rows, gap, jnp.where(has_optimum, start, limit), has_optimum)

    temperature, nll = validity.poison((found.temperature, found.nll), status != FitStatus.INVALID)
    status = first_status((~found.done, FitStatus.NOT_CONVERGED), default=status)
    return temperature, jnp.where(survey.valid & jnp.isposinf(gap), jnp.inf, nll), status


@jax.custom_jvp
def survey_rows(rows: Examples) -> Survey:
    return _survey_by(sum_rows, rows)


@survey_rows.defjvp
def _survey_rows_jvp(primals: tuple, tangents: tuple) -> tuple:
    """For the linear calibrators. `sum_rows` cannot differentiate what a function closes over."""
    return jax.jvp(lambda rows: _survey_by(operator.call, rows), primals, tangents)


def _survey_by(summed: Callable[..., tuple], rows: Examples) -> Survey:
    total = rows.weights.sum()

    def sums(weights: jax.Array, logits: jax.Array, labels: jax.Array) -> tuple:
        *values, valid = _survey(logits, labels)
        means = [weighted_sum(value, weights / total) for value in values]
        return means, validity.count_bad(valid, weights)

    (gap, mean_gap, error), bad_rows = summed(sums, rows.weights, rows.scores, rows.labels)
    return Survey(gap, mean_gap, error, validity.all_valid(bad_rows, total))


def classify(survey: Survey) -> jax.Array:
    """Where the optimum lies: CONVERGED stands for a finite one."""
    gap = survey.label_gap
    rounding = 16 * jnp.finfo(gap.dtype).eps
    return first_status(
        (~(survey.valid & jnp.isfinite(gap)), FitStatus.INVALID),
        (survey.mean_gap == 0, FitStatus.FLAT),
        (gap == 0, FitStatus.AT_ZERO),
        (survey.mean_gap <= gap * (1 + rounding), FitStatus.AT_INFINITY),
        default=FitStatus.CONVERGED,
    )


def typical_gap(survey: Survey) -> jax.Array:
    """The mean gap of the mistakes (near 1 for a calibrated model), or 1 if there are none."""
    gap = survey.label_gap / survey.error
    return jnp.where(validity.is_positive(gap), _representable(gap), 1)


def _survey(logits: jax.Array, labels: jax.Array) -> Survey:
    """Of each row."""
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
    return Survey(
        gap, total / count, error, valid & validity.valid_labels(labels, logits.shape[-1])
    )


def _search(rows: Examples, gap: jax.Array, start: jax.Array, has_optimum: jax.Array) -> _Search:
    """Without an optimum, this only evaluates the NLL at `start`."""
    total = rows.weights.sum()
    eps = float(jnp.finfo(gap.dtype).eps)

    def advance(search: _Search) -> _Search:
        temperature = search.temperature
        log_norm, expected, variance, third = _moments(rows, total, temperature)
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


def _moments(rows: Examples, total_weight: jax.Array, temperature: jax.Array) -> list[jax.Array]:
    """Means over rows of the log normaliser, and of the first three cumulants of gap / T."""

    def sums(weights: jax.Array, logits: jax.Array) -> list[jax.Array]:
        logits = arguments.widen(logits)
        gaps = jnp.minimum((logits.max(-1, keepdims=True) - logits) * (1 / temperature), 1e4)
        masses = jnp.exp(-gaps)
        norm, first, second, third = row_sums(
            masses, masses * gaps, masses * gaps**2, masses * gaps**3
        )
        mean = first / norm
        variance = second / norm - mean**2
        cumulants = jnp.log(norm), mean, variance, third / norm - 3 * mean * variance - mean**3
        return [weighted_sum(values, weights / total_weight) for values in cumulants]

    return sum_rows(sums, rows.weights, rows.scores)


def _representable(temperature: jax.Array) -> jax.Array:
    """Keeps both T and 1/T normal numbers."""
    tiny = float(jnp.finfo(temperature.dtype).tiny)
    return jnp.clip(temperature, 2 * tiny, 0.5 / tiny)

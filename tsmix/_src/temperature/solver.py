"""The minimiser of the NLL over the temperature. Its search is never differentiated.

Call `top - z` a logit's gap. The NLL is convex in 1/T, and at its minimum the mean gap that the
tempered model expects, A(T), equals the labels' mean gap, G. A rises with T from 0 to the plain
mean of the gaps, so comparing G with those two ends tells whether a finite optimum exists. If so,
log(A / G) = 0 is solved in log T, where it is nearly straight, by Halley's method in a bracket.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.core.formulas import LEAST_MASK_GAP, label_gap, mask_gap, weighted_sum
from tsmix._src.core.pytrees import tree_map
from tsmix._src.core.status import FitStatus
from tsmix._src.core.validity import first_status

_MAX_PASSES = 100
_ROUGH_STEP = 0.05  # in log T; one this short leaves an error of about 1e-4
# Above this many logits, a fit to every 16th row brings the start within a pass or two.
_WARM_START_SIZE, _WARM_START_STRIDE = 2**19, 16
# At T = G / excess the NLL is at most this far above its limit.
LIMIT_EXCESS = 1e-6


class Survey(NamedTuple):
    """What one pass tells, whatever the temperature: means over the rows."""

    label_gap: Array  # G
    mean_gap: Array  # A at infinity
    error: Array  # the labels' mass outside the top classes
    valid: Array
    far_labels: Array = 0  # their mass on logits that may be masks


class _Search(NamedTuple):
    temperature: Array
    nll: Array
    low: Array
    high: Array
    last_step: Array
    step_before: Array
    passes: Array
    done: Array


def solve(rows: Any, survey: Survey, near: Array | None = None) -> tuple[Array, Array, Array]:
    """The temperature, the NLL there, and the status.

    From `near`, which is that of nearly the same rows, one step is usually taken as enough.
    """
    xp, status, gap = arrays_of(rows.scores), classify(survey), survey.label_gap
    start = _first_guess(rows, survey) if near is None else near
    limit = xp.where(status == FitStatus.AT_INFINITY, _representable(gap / LIMIT_EXCESS), 1)
    has_optimum = status == FitStatus.CONVERGED
    found = _search(rows, gap, xp.where(has_optimum, start, limit), has_optimum, near is not None)

    temperature, nll = validity.poison((found.temperature, found.nll), status != FitStatus.INVALID)
    status = first_status((~found.done, FitStatus.NOT_CONVERGED), default=status)
    return temperature, xp.where(survey.valid & xp.isposinf(gap), np.inf, nll), status


def rough_temperature(rows: Any, survey: Survey) -> Array:
    """Within a few percent, where a finite one is best."""
    start = _first_guess(rows, survey)
    if _are_many(rows):
        return start
    has_optimum = classify(survey) == FitStatus.CONVERGED
    return _search(rows, survey.label_gap, start, has_optimum, True).temperature


def _first_guess(rows: Any, survey: Survey) -> Array:
    if not _are_many(rows):
        return typical_gap(survey)
    few = tree_map(lambda leaf: leaf[::_WARM_START_STRIDE], rows)
    few_survey = survey_rows(few)
    has_optimum = classify(few_survey) == FitStatus.CONVERGED
    return _search(few, few_survey.label_gap, typical_gap(survey), has_optimum, True).temperature


def _are_many(rows: Any) -> bool:
    size = rows.scores.size  # which in an export is a symbol
    return isinstance(size, int) and size >= _WARM_START_SIZE


def survey_rows(rows: Any) -> Survey:
    def sums(shares: Array, logits: Array, labels: Array) -> tuple:
        *values, valid, far = _survey(logits, labels)
        return [weighted_sum(x, shares) for x in (*values, far)], validity.count_bad(valid, shares)

    xp, total = arrays_of(rows.scores), rows.weights.sum()
    means, bad_rows = xp.sum_rows(sums, rows.weights / total, rows.scores, rows.labels)
    gap, mean_gap, error, far = means
    return Survey(gap, mean_gap, error, validity.all_valid(bad_rows, total), far)


def survey_with_masks(rows: Any) -> Survey:
    """As `survey_rows`, but a label that falls on a mask has an infinite gap, as one on `-inf`."""
    xp, survey = arrays_of(rows.scores), survey_rows(rows)
    is_far = survey.far_labels > 0
    is_masked = xp.cond(is_far, lambda: xp.isfinite(mask_gap(rows.scores)), lambda: is_far)
    return survey._replace(label_gap=xp.where(is_masked, np.inf, survey.label_gap))


def classify(survey: Survey) -> Array:
    """Where the optimum lies: CONVERGED stands for a finite one."""
    xp, gap = arrays_of(survey.label_gap), survey.label_gap
    rounding = 16 * np.finfo(gap.dtype).eps
    return first_status(
        (~(survey.valid & xp.isfinite(gap)), FitStatus.INVALID),
        (survey.mean_gap == 0, FitStatus.FLAT),
        (gap == 0, FitStatus.AT_ZERO),
        (survey.mean_gap <= gap * (1 + rounding), FitStatus.AT_INFINITY),
        default=FitStatus.CONVERGED,
    )


def typical_gap(survey: Survey) -> Array:
    """The mean gap of the mistakes (near 1 for a calibrated model), or 1 if there are none."""
    gap = survey.label_gap / survey.error
    return arrays_of(gap).where(validity.is_positive(gap), _representable(gap), 1)


def _survey(logits: Array, labels: Array) -> Survey:
    """Of each row."""
    xp, logits = arrays_of(logits), arguments.widen(logits)
    top, zero = xp.row_maxima(logits)[0][:, None], logits == -np.inf
    gaps = xp.where_any(zero, lambda: 0, top - logits)
    total, count = xp.row_sums(gaps, (~zero).astype(logits.dtype))
    gap = label_gap(logits, top, labels)
    if arguments.is_floating(labels):
        shares = labels.astype(logits.dtype)
        mass, error, far = xp.row_sums(
            shares,
            xp.where(logits < top, shares, 0),
            xp.where(top - logits < LEAST_MASK_GAP, 0, shares),
        )
        gap, error = gap / mass, error / mass
    else:
        error, far = (gap > 0).astype(logits.dtype), (gap >= LEAST_MASK_GAP).astype(logits.dtype)
    valid = xp.isfinite(top[:, 0]) & ~xp.isnan(total)
    valid &= validity.valid_labels(labels, logits.shape[-1])
    return Survey(gap, total / count, error, valid, far)


def _search(rows: Any, gap: Array, start: Array, has_optimum: Array, roughly: bool) -> _Search:
    """Without an optimum, this only evaluates the NLL at `start`."""
    xp, total = arrays_of(gap), rows.weights.sum()
    eps = float(np.finfo(gap.dtype).eps)
    last_step = _ROUGH_STEP if roughly else eps ** (1 / 3)

    def advance(search: _Search) -> _Search:
        temperature = search.temperature
        log_norm, expected, variance, third = _moments(rows, total, temperature)
        observed = gap / temperature
        residual = xp.log(expected / observed)
        slope = variance / expected
        bend = (third - variance) / variance - slope  # second derivative over first
        newton = -residual / slope
        halley = newton / xp.clip(1 + newton * bend / 2, 0.5, 2)

        too_hot = residual > 0
        low = xp.where(too_hot, search.low, temperature)
        high = xp.where(too_hot, temperature, search.high)
        step, trusted = _safeguard(halley, search, xp.log(xp.stack([low, high]) / temperature))
        settled = ~has_optimum | (xp.abs(residual) <= 2 * eps)
        step = xp.where(settled, 0, step)
        # Halley's error is the cube of its step, and so is that of this Taylor series.
        done = xp.abs(step) <= xp.where(trusted, last_step, 4 * eps)
        first = expected - observed
        nll = log_norm + observed + step * (first + step * (variance - first) / 2)
        moved = _representable(temperature * xp.exp(step))
        return _Search(moved, nll, low, high, step, search.last_step, search.passes + 1, done)

    zero = xp.zeros_like(gap)
    first = _Search(
        start, zero, zero, zero + np.inf, zero + 1, zero + np.inf, np.int32(0), np.False_
    )
    return xp.while_loop(
        lambda search: ~search.done & (search.passes < _MAX_PASSES),
        advance,
        first,
        like=gap,
    )


def _safeguard(step: Array, search: _Search, bracket: Array) -> tuple[Array, Array]:
    """Keeps a step that stays in the bracket and makes progress; else bisects, or strides out."""
    xp, (down, up) = arrays_of(step), bracket
    closed = xp.isfinite(up - down)
    reach = xp.clip(2 * xp.abs(search.last_step), 2, 16)
    allowed = xp.where(closed, xp.abs(search.step_before) / 2, reach)
    trusted = (down <= step) & (step <= up) & (xp.abs(step) <= allowed)
    stride = xp.where(up > 0, reach, -reach)
    return xp.where(trusted, step, xp.where(closed, (down + up) / 2, stride)), trusted


def _moments(rows: Any, total_weight: Array, temperature: Array) -> list[Array]:
    """Means over rows of the log normaliser, and of the first three cumulants of gap / T."""
    xp = arrays_of(rows.scores)
    deepest = -math.log(np.finfo(temperature.dtype).tiny) - 1  # a subnormal mass would be slow

    def sums(weights: Array, logits: Array) -> list[Array]:
        logits = arguments.widen(logits)
        gaps = xp.minimum(xp.below_top(logits) * (-1 / temperature), deepest)
        masses = xp.exp(-gaps)
        once = masses * gaps
        twice = once * gaps
        of_rows = cumulants(*xp.row_sums(masses, once, twice, twice * gaps))
        return [weighted_sum(values, weights / total_weight) for values in of_rows]

    return xp.sum_rows(sums, rows.weights, rows.scores)


def cumulants(norm: Array, *sums: Array) -> tuple[Array, ...]:
    """The log normaliser and three cumulants, from the sums of mass times x**p for p = 0 to 3."""
    mean, second, third = (total / norm for total in sums)
    variance = second - mean**2
    return arrays_of(norm).log(norm), mean, variance, third - 3 * mean * variance - mean * mean**2


def _representable(temperature: Array) -> Array:
    """Keeps both T and 1/T normal numbers."""
    tiny = float(np.finfo(temperature.dtype).tiny)
    return arrays_of(temperature).clip(temperature, 2 * tiny, 0.5 / tiny)

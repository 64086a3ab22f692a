"""One rising curve on the tempered log-probabilities, shared by all classes.

Networks get their small probabilities wrong in another way than their large ones, and one
temperature must split the difference. The curve is piecewise linear. The logarithms of its slopes
have a random-walk prior, so with few rows it is a straight line: a temperature.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.calibrators.method import (
    Fit,
    Method,
    Stored,
    positive,
    share,
    status_of,
    tempered,
    without_zeros,
)
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import arguments, newton
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.status import FitStatus

_KNOTS = (-16.0, -12.0, -8.0, -6.0, -4.0, -3.0, -2.0, -1.0, -0.5)
_WIDTHS = np.r_[0, np.diff([*_KNOTS, 0])]  # the lowest piece is above no other
_FLOOR = -1e6
_LEAST_LOG_PROB = -70.0  # a subnormal probability would be slow

# The prior precision of the logs of the slopes: 10 for a step between two, and 0.1 for each.
_STEPS = np.diff(np.eye(len(_KNOTS) + 1), axis=0)
_PRECISION = 10 * _STEPS.T @ _STEPS + 0.1 * np.eye(len(_KNOTS) + 1)

# With more classes than cells, a row's log-probabilities are fitted as a histogram. These are the
# depths at which its cells begin. Every knot is among them, and all are whole quarters.
_CELLS = np.r_[0:1:0.25, 1:4:0.5, 4:12, 12:18:2, 18, 21, 24, 28, 34, 42, 54, 72, 100, 160, 400]
_CELL_OF_QUARTER = np.searchsorted(4 * _CELLS, np.arange(4 * _CELLS[-1] + 1), "right") - 1


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    bent = _on_curve(xp, tempered(xp, logits, params["unit"]), params["knots"], params["slopes"])
    bent = without_zeros(xp, bent, params["smoothing"])
    # Rounding must not tie a runner-up with the predicted class.
    top = xp.max(bent, axis=-1, keepdims=True)
    below = top - 2 * float(xp.finfo(top.dtype).eps) * (1 + xp.abs(top))
    behind = logits < xp.max(logits, axis=-1, keepdims=True)
    return xp.where(behind, xp.minimum(bent, below), top)


def _on_curve(xp: Arrays, log_probs: Array, knots: Array, slopes: Array) -> Array:
    if not xp.is_graph:
        return _bend(slopes, _pieces(xp, log_probs, [knots[x] for x in range(len(_KNOTS))]))
    # All the pieces at once take more memory, but far fewer nodes.
    ends = xp.concat([xp.constant([-np.inf], knots), knots, xp.constant([0], knots)])
    pieces = xp.minimum(xp.maximum(log_probs[..., None], ends[:-1]), ends[1:]) - ends[1:]
    return xp.sum(slopes * pieces, axis=-1)


def _pieces(xp: Arrays, log_probs: Array, knots: list[Array]) -> list[Array]:
    """How much of the way from 0 down to each log-probability lies between each two knots."""
    ends = itertools.pairwise([*knots, 0 * knots[0]])
    lowest = xp.minimum(log_probs, knots[0]) - knots[0]
    return [lowest, *(xp.between(log_probs, low, high) - high for low, high in ends)]


def _bend(slopes: Array, pieces: list[Array]) -> Array:
    return functools.reduce(operator.add, (slopes[index] * x for index, x in enumerate(pieces)))


def _fit(sample: Sample) -> Fit:
    """Fisher scoring in the logs of the slopes."""
    xp, rows = sample.xp, sample.possible
    unit, status = sample.temperature.temperature, sample.temperature.status
    units = xp.broadcast_to(unit, rows.weights.shape)[:, None]
    summary = xp.map_rows(lambda *x: _summarise(xp, *x), rows.scores, rows.labels, units)
    precision = sample.strength * xp.constant(_PRECISION, unit)

    def minimise(start: Array, weights: Array, tolerance: float | None) -> newton.Minimum:
        total = weights.sum()

        def expand(log_slopes: Array) -> tuple[Array, Callable]:
            slopes, pull = xp.exp(log_slopes), xp.matmul(precision, log_slopes)
            sums = xp.sum_blocks(lambda *x: _likelihood(xp, slopes, *x), weights, *summary)
            nll, gradient, information = sums
            flattening = xp.diag(xp.maximum(slopes * gradient, 0))
            hessian = information * xp.outer(slopes, slopes) + flattening + precision
            loss = (nll + (log_slopes * pull).sum() / 2) / total
            return loss, lambda: newton.dense_step(
                (slopes * gradient + pull) / total, hessian / total
            )

        return newton.minimise(expand, start, tolerance)

    def params_at(log_slopes: Array) -> Params:
        slopes = xp.where(status == FitStatus.CONVERGED, xp.exp(log_slopes), 1)
        knots = xp.constant(_KNOTS, unit)
        return {"unit": unit, "knots": knots, "slopes": slopes, "smoothing": sample.smoothing}

    straight = xp.zeros_like(unit, shape=len(_KNOTS) + 1)
    best, converged, _ = minimise(straight, rows.weights, None)
    return Fit(
        params_at(best),
        xp.where(status == FitStatus.CONVERGED, status_of(converged), status),
        lambda kept: params_at(minimise(best, rows.weights * kept, newton.NEARBY).point),
    )


def _summarise(xp: Any, logits: Array, labels: Array, units: Array) -> tuple[Array, Array, Array]:
    """Each row's log-probabilities, the log of how often each occurs, and its label's pieces."""
    exact = tempered(xp, logits, units)
    points, counts = xp.maximum(exact, _FLOOR), xp.astype(exact > _FLOOR, exact.dtype)
    knots = list(xp.constant(_KNOTS, exact))
    if arguments.is_floating(labels):
        observed = [xp.row_dot(labels, piece) for piece in _pieces(xp, points, knots)]
    else:
        observed = _pieces(xp, xp.pick(points, labels), knots)
    if logits.shape[1] > len(_CELLS):
        quarters = xp.as_index(xp.minimum(-4 * points, len(_CELL_OF_QUARTER) - 1))
        cells = xp.take(xp.asarray(_CELL_OF_QUARTER), quarters, mode="clip")
        counts, totals = xp.sums_by_column(cells, [counts, counts * points], len(_CELLS))
        points = totals / xp.maximum(counts, 1)
    return points, xp.log(counts), xp.stack(observed).T


def _likelihood(
    xp: Any, slopes: Array, weights: Array, points: Array, log_counts: Array, observed: Array
) -> tuple[Array, Array, Array]:
    """A block's NLL, with its gradient and its Hessian in the slopes."""
    pieces = _pieces(xp, points, list(xp.constant(_KNOTS, points)))
    logits = _bend(slopes, pieces) + log_counts
    top = xp.row_maxima(logits)[0]
    masses = xp.exp(xp.maximum(logits - top[:, None], _LEAST_LOG_PROB))
    (norm,) = xp.row_sums(masses)
    losses = top + xp.log(norm) - xp.matmul(observed, slopes)
    probs = masses * (1 / norm)[:, None]
    means = xp.stack([xp.row_dot(probs, piece) for piece in pieces])
    deviations = (piece - mean[:, None] for piece, mean in zip(pieces, means, strict=True))
    variances = xp.stack([xp.row_dot(probs * x, x) for x in deviations])
    # Where a piece is not 0, every piece above it is whole, which gives their covariance.
    unfilled = -xp.constant(_WIDTHS, points)[:, None] - means
    above = xp.triu(xp.matmul(means * weights[None], unfilled.T), 1)
    hessian = above + above.T + xp.diag(xp.matmul(variances, weights))
    return (weights * losses).sum(), xp.matmul(means - observed.T, weights), hessian


METHODS = [
    Method(
        "curve",
        "a shared curve",
        _fit,
        _apply,
        {
            "unit": Stored(allows=positive),
            "knots": Stored((len(_KNOTS),), lambda knots: knots < [*knots[1:], 0]),
            "slopes": Stored((len(_KNOTS) + 1,), positive),
            "smoothing": Stored(allows=share),
        },
        serves=lambda rows, classes: True,
        rank=2,
    )
]

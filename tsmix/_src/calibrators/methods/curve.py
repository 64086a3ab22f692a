"""One rising curve on the tempered log-probabilities, shared by all classes.

Networks get their small probabilities wrong in another way than their large ones, and one
temperature must split the difference. The curve is piecewise linear. The logarithms of its slopes
have a random-walk prior, so with few rows it is a straight line: a temperature.
"""

import itertools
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
    log_probs, knots = tempered(xp, logits, params["unit"]), params["knots"]
    ends = [*(knots[index] for index in range(len(_KNOTS))), xp.zeros_like(knots[0])]
    bent = params["slopes"][0] * _piece(xp, log_probs, None, ends[0])
    for index, (low, high) in enumerate(itertools.pairwise(ends), 1):
        bent = bent + params["slopes"][index] * _piece(xp, log_probs, low, high)
    bent = without_zeros(xp, bent, params["smoothing"])
    # Rounding must not tie a runner-up with the predicted class.
    top = xp.max(bent, axis=-1, keepdims=True)
    below = top - 2 * float(xp.finfo(top.dtype).eps) * (1 + xp.abs(top))
    behind = logits < xp.max(logits, axis=-1, keepdims=True)
    return xp.where(behind, xp.minimum(bent, below), top)


def _piece(xp: Arrays, log_probs: Array, low: Array | None, high: Array) -> Array:
    """How much of the way from 0 down to each log-probability lies between two knots."""
    return xp.minimum(high, log_probs if low is None else xp.maximum(low, log_probs)) - high


def _pieces(xp: Arrays, points: Array) -> Array:
    """All of them for `[N, M]` points, as `[pieces, M, N]`, with the long axis last."""
    low, high = (xp.constant(x, points)[:, None, None] for x in ([_FLOOR, *_KNOTS], [*_KNOTS, 0]))
    return _piece(xp, points.T[None], low, high)


def _fit(sample: Sample) -> Fit:
    """Fisher scoring in the logs of the slopes."""
    xp, rows = sample.xp, sample.possible
    unit, status = sample.temperature.temperature, sample.temperature.status
    units = xp.broadcast_to(unit, rows.weights.shape)[:, None]
    summary = xp.map_rows(lambda *x: _summarise(xp, *x), rows.scores, rows.labels, units)
    precision = sample.strength * xp.constant(_PRECISION, unit)

    def minimise(start: Array, weights: Array, tolerance: float | None) -> tuple[Array, Array]:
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

    best, converged = minimise(xp.zeros_like(unit, shape=len(_KNOTS) + 1), rows.weights, None)
    return Fit(
        params_at(best),
        xp.where(status == FitStatus.CONVERGED, status_of(converged), status),
        lambda kept: params_at(minimise(best, rows.weights * kept, newton.NEARBY)[0]),
    )


def _summarise(xp: Any, logits: Array, labels: Array, units: Array) -> tuple[Array, Array, Array]:
    """Each row's log-probabilities, the log of how often each occurs, and its label's pieces."""
    exact = tempered(xp, logits, units)
    points, counts = xp.maximum(exact, _FLOOR), xp.astype(exact > _FLOOR, exact.dtype)
    if arguments.is_floating(labels):
        observed = (_pieces(xp, points) * labels.T[None]).sum(1)
    else:
        observed = _pieces(xp, xp.pick(points, labels)[:, None])[:, 0]
    if logits.shape[1] > len(_CELLS):
        quarters = xp.as_index(xp.minimum(-4 * points, len(_CELL_OF_QUARTER) - 1))
        cells = xp.take(xp.asarray(_CELL_OF_QUARTER), quarters, mode="clip")
        counts, totals = xp.sums_by_column(cells, [counts, counts * points], len(_CELLS))
        points = totals / xp.maximum(counts, 1)
    return points, xp.log(counts), observed.T


def _likelihood(
    xp: Any, slopes: Array, weights: Array, points: Array, log_counts: Array, observed: Array
) -> tuple[Array, Array, Array]:
    """A block's NLL, with its gradient and its Hessian in the slopes."""
    pieces, count = _pieces(xp, points), len(slopes)
    logits = xp.matmul(slopes, pieces.reshape(count, -1)).reshape(pieces.shape[1:]) + log_counts.T
    top = logits.max(0, keepdims=True)
    masses = xp.exp(xp.maximum(logits - top, _LEAST_LOG_PROB))
    norm = masses.sum(0, keepdims=True)
    probs = masses * (1 / norm)
    losses = (top + xp.log(norm))[0] - xp.matmul(observed, slopes)
    means = xp.einsum("jmn,mn->jn", pieces, probs)
    spread = ((pieces - means[:, None]) * xp.sqrt(probs * weights[None])[None]).reshape(count, -1)
    gradient = xp.matmul(means - observed.T, weights)
    return (weights * losses).sum(), gradient, xp.matmul(spread, spread.T)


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

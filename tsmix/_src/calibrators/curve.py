"""One rising curve on the tempered log-probabilities, shared by all classes.

Networks get their small probabilities wrong in another way than their large ones, and one
temperature must split the difference. The curve is piecewise linear. The logarithms of its slopes
have a random-walk prior, so with few rows it is a straight line: a temperature.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.newton import minimise_dense
from tsmix._src.calibrators.record import Fit, Method, Params, Settings, Stored, positive, share
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import pick
from tsmix._src.rowwise import map_rows, sum_rows
from tsmix._src.status import FitStatus

_KNOTS = (-16.0, -12.0, -8.0, -6.0, -4.0, -3.0, -2.0, -1.0, -0.5)
_STIFFNESS = 10.0  # the prior precision of a step in the log of the slope
_LEVEL_PRECISION = 0.1  # of each log slope itself
_FLOOR = -1e6
# With more classes than cells, a row's log-probabilities are fitted as a histogram.
_CELLS, _CELL_WIDTH = 128, 0.25


def _fit(rows: Examples, settings: Settings) -> Fit:
    rows, smoothing = tempering.without_impossible(rows, settings)
    unit, status = tempering.best_unit(rows)
    knots = jnp.asarray(_KNOTS, unit.dtype)
    units = jnp.broadcast_to(unit, rows.weights.shape)
    points, log_counts, observed = map_rows(_summarise, rows.scores, rows.labels, units)
    shares = rows.weights / rows.weights.sum()

    steps = np.diff(np.eye(len(knots) + 1), axis=0)
    precision = _STIFFNESS * steps.T @ steps + _LEVEL_PRECISION * np.eye(len(knots) + 1)
    strength = settings.regularization.astype(unit.dtype) / rows.weights.sum()
    prior = strength * jnp.asarray(precision, unit.dtype)

    def objective(log_slopes: jax.Array) -> jax.Array:
        slopes = jnp.exp(log_slopes)

        def nll(
            shares: jax.Array, points: jax.Array, log_counts: jax.Array, own: jax.Array
        ) -> jax.Array:
            norm = jax.nn.logsumexp(_curve(knots, slopes, points) + log_counts, axis=1)
            return jnp.sum(shares * (norm - jnp.sum(own * slopes[None], axis=1)))

        penalty = log_slopes @ prior @ log_slopes / 2
        return sum_rows(nll, shares, points, log_counts, observed) + penalty

    def scoring_step(log_slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
        slopes = jnp.exp(log_slopes)

        def moments(
            shares: jax.Array, points: jax.Array, log_counts: jax.Array, own: jax.Array
        ) -> tuple:
            probs = jax.nn.softmax(_curve(knots, slopes, points) + log_counts)
            pieces = jnp.stack(_pieces(knots, points))
            means = jnp.sum(pieces * probs[None], axis=2)
            spread = (pieces - means[..., None]) * jnp.sqrt(shares[:, None] * probs)[None]
            spread = spread.reshape(len(slopes), -1)
            return jnp.sum((means - own.T) * shares[None], axis=1), spread @ spread.T

        slope, information = sum_rows(moments, shares, points, log_counts, observed)
        gradient = slopes * slope + prior @ log_slopes
        flattening = jnp.diag(jnp.maximum(slopes * slope, 0))
        return gradient, information * jnp.outer(slopes, slopes) + flattening + prior

    with jax.default_matmul_precision("highest"):
        log_slopes, converged = minimise_dense(
            objective, scoring_step, jnp.zeros(len(knots) + 1, unit.dtype)
        )
    slopes = jnp.where(status == FitStatus.CONVERGED, jnp.exp(log_slopes), 1)
    params = {"unit": unit, "knots": knots, "slopes": slopes, "smoothing": smoothing}
    return params, tempering.settled(status, converged)


def _apply(params: Params, logits: jax.Array) -> jax.Array:
    log_probs = tempering.log_probs(logits, params["unit"])
    bent = tempering.without_zeros(
        _curve(params["knots"], params["slopes"], log_probs), params["smoothing"]
    )
    # Rounding must not tie a runner-up with the predicted class.
    top = bent.max(-1, keepdims=True)
    below = top - 2 * jnp.finfo(top.dtype).eps * (1 + jnp.abs(top))
    return jnp.where(logits < logits.max(-1, keepdims=True), jnp.minimum(bent, below), top)


def _pieces(knots: jax.Array, log_probs: jax.Array) -> list[jax.Array]:
    """How much of the way from 0 down to each log-probability lies in each piece."""
    ends = [-jnp.inf, *knots, 0]
    return [jnp.clip(log_probs, low, high) - high for low, high in itertools.pairwise(ends)]


def _curve(knots: jax.Array, slopes: jax.Array, log_probs: jax.Array) -> jax.Array:
    return sum(map(jnp.multiply, slopes, _pieces(knots, log_probs)), jnp.zeros_like(log_probs))


def _summarise(logits: jax.Array, labels: jax.Array, units: jax.Array) -> tuple[jax.Array, ...]:
    """Each row's log-probabilities, the log of how often each occurs, and its label's pieces."""
    exact = tempering.log_probs(logits, units[:, None])
    points, knots = jnp.maximum(exact, _FLOOR), jnp.asarray(_KNOTS, exact.dtype)
    if arguments.is_floating(labels):
        observed = [jnp.sum(labels * piece, axis=1) for piece in _pieces(knots, points)]
    else:
        observed = _pieces(knots, pick(points, labels))
    counts = (exact > _FLOOR).astype(points.dtype)
    if logits.shape[1] > _CELLS:
        depth = -points / _CELL_WIDTH
        # Cells widen below the lowest knot.
        linear = -_KNOTS[0] / _CELL_WIDTH
        depth = jnp.where(depth < linear, depth, linear + 16 * jnp.log(depth / linear))
        cell = jnp.minimum(depth, _CELLS - 1).astype(jnp.int32)
        add = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=_CELLS))
        counts, totals = add(counts, cell), add(counts * points, cell)
        points = totals / jnp.maximum(counts, 1)
    return points, jnp.log(counts), jnp.stack(observed, axis=1)


METHOD = Method(
    "curve",
    "a shared curve",
    _fit,
    _apply,
    {
        "unit": Stored(allows=positive),
        "knots": Stored((len(_KNOTS),), lambda knots: np.diff(knots, append=0) > 0),
        "slopes": Stored((len(_KNOTS) + 1,), positive),
        "smoothing": Stored(allows=share),
    },
    serves=lambda rows, classes: True,
)

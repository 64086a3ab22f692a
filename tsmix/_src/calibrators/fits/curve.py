"""The curve's slopes, by Fisher scoring in their logarithms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.kernels import JAX
from tsmix._src.calibrators.methods import curve
from tsmix._src.calibrators.methods.curve import KNOTS
from tsmix._src.calibrators.newton import minimise_dense
from tsmix._src.calibrators.record import Fit, Settings
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples
from tsmix._src.losses import pick
from tsmix._src.rowwise import map_rows, sum_rows
from tsmix._src.status import FitStatus

_STIFFNESS = 10.0  # the prior precision of a step in the log of the slope
_LEVEL_PRECISION = 0.1  # of each log slope itself
_FLOOR = -1e6
# With more classes than cells, a row's log-probabilities are fitted as a histogram.
_CELLS, _CELL_WIDTH = 128, 0.25


def fit(rows: Examples, settings: Settings) -> Fit:
    rows, smoothing = tempering.without_impossible(rows, settings)
    unit, status = tempering.best_unit(rows)
    knots = jnp.asarray(KNOTS, unit.dtype)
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
            norm = jax.nn.logsumexp(curve.bend(JAX, knots, slopes, points) + log_counts, axis=1)
            return jnp.sum(shares * (norm - jnp.sum(own * slopes[None], axis=1)))

        penalty = log_slopes @ prior @ log_slopes / 2
        return sum_rows(nll, shares, points, log_counts, observed) + penalty

    def scoring_step(log_slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
        slopes = jnp.exp(log_slopes)

        def moments(
            shares: jax.Array, points: jax.Array, log_counts: jax.Array, own: jax.Array
        ) -> tuple:
            probs = jax.nn.softmax(curve.bend(JAX, knots, slopes, points) + log_counts)
            pieces = jnp.stack([*curve.pieces(JAX, knots, points)])
            means = jnp.sum(pieces * probs[None], axis=2)
            spread = (pieces - means[..., None]) * jnp.sqrt(shares[:, None] * probs)[None]
            spread = spread.reshape(len(slopes), -1)
            return jnp.sum((means - own.T) * shares[None], axis=1), spread @ spread.T

        slope, information = sum_rows(moments, shares, points, log_counts, observed)
        gradient = slopes * slope + prior @ log_slopes
        flattening = jnp.diag(jnp.maximum(slopes * slope, 0))
        return gradient, information * jnp.outer(slopes, slopes) + flattening + prior

    start = jnp.zeros(len(knots) + 1, unit.dtype)
    log_slopes, converged = minimise_dense(objective, scoring_step, start)
    slopes = jnp.where(status == FitStatus.CONVERGED, jnp.exp(log_slopes), 1)
    params = {"unit": unit, "knots": knots, "slopes": slopes, "smoothing": smoothing}
    return params, tempering.settled(status, converged)


def _summarise(logits: jax.Array, labels: jax.Array, units: jax.Array) -> tuple[jax.Array, ...]:
    """Each row's log-probabilities, the log of how often each occurs, and its label's pieces."""
    exact = tempering.log_probs(logits, units[:, None])
    points, knots = jnp.maximum(exact, _FLOOR), jnp.asarray(KNOTS, exact.dtype)
    if arguments.is_floating(labels):
        observed = [jnp.sum(labels * piece, axis=1) for piece in curve.pieces(JAX, knots, points)]
    else:
        observed = [*curve.pieces(JAX, knots, pick(points, labels))]
    counts = (exact > _FLOOR).astype(points.dtype)
    if logits.shape[1] > _CELLS:
        depth = -points / _CELL_WIDTH
        # Cells widen below the lowest knot.
        linear = -KNOTS[0] / _CELL_WIDTH
        depth = jnp.where(depth < linear, depth, linear + 16 * jnp.log(depth / linear))
        cell = jnp.minimum(depth, _CELLS - 1).astype(jnp.int32)
        add = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=_CELLS))
        counts, totals = add(counts, cell), add(counts * points, cell)
        points = totals / jnp.maximum(counts, 1)
    return points, jnp.log(counts), jnp.stack(observed, axis=1)

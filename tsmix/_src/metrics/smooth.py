"""Smooth ECE (Błasiok & Nakkiran, arXiv 2309.12236).

The residuals are smoothed with a Gaussian kernel reflected at 0 and 1. They are first spread on a
fine grid; mirrored, that grid is periodic, and the kernel is a product in its Fourier transform.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, Predictions
from tsmix._src.checks.faults import checked
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts, prepare_forecasts
from tsmix._src.padding import padded
from tsmix._src.rowwise import bucket_sums
from tsmix._src.sharding import kernel

GRID_CELLS = 4096
MIN_BANDWIDTH = 1.5 / GRID_CELLS  # a kernel narrower than a cell would ring
_BISECTIONS = 26


def smooth_calibration_error(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mode: Mode = "top_label",
    bandwidth: jax.typing.ArrayLike | None = None,
) -> jax.Array:
    """The integral over t of `|mean_i K(t, c_i) (c_i - outcome_i)|`, with no bins to choose.

    Args:
      logits, labels, mask, weights, mode: As for `expected_calibration_error`.
      bandwidth: That of K, the reflected Gaussian kernel. By default, the one that equals the error
        it gives (Błasiok & Nakkiran, arXiv 2309.12236).

    Returns:
      A scalar from 0 to 1.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> round(float(tsmix.smooth_calibration_error([[0.0, 0.0]] * 4, [0, 0, 0, 1])), 4)
      0.25
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    if bandwidth is not None:
        bandwidth = arguments.positive_scalar("bandwidth", bandwidth)
    return checked(_smooth_error(padded(examples), bandwidth, mode), examples)


@kernel(static_argnums=2)
def _smooth_error(
    examples: Examples, bandwidth: jax.Array | None, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    def error(forecasts: Forecasts) -> jax.Array:
        residuals = spread_on_grid(forecasts, forecasts.residual)[0] / forecasts.weights.sum()
        if bandwidth is None:
            return self_consistent_error(residuals)
        return validity.poison(error_at(residuals, bandwidth), validity.is_positive(bandwidth))

    errors, valid = map_forecasts(error, examples.rows(), mode)
    return errors.mean(), valid


def spread_on_grid(forecasts: Forecasts, *columns: jax.Array) -> list[jax.Array]:
    """Shares each row's weighted values between the two grid nodes around its confidence."""
    position = arguments.widen(forecasts.confidence) * GRID_CELLS
    cell = jnp.clip(position.astype(jnp.int32), 0, GRID_CELLS - 1)
    values = jnp.stack([forecasts.weights * column for column in columns], axis=1)
    upper = values * (position - cell.astype(position.dtype))[:, None]
    shares = jnp.concatenate([values - upper, upper], axis=1)
    left, right = jnp.split(bucket_sums(cell, shares, GRID_CELLS, forecasts.weights.max()).T, 2)
    return list(jnp.pad(left, ((0, 0), (0, 1))) + jnp.pad(right, ((0, 0), (1, 0))))


def smoothed(masses: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """The kernel density of masses on the grid, at the grid's nodes."""
    mirrored = jnp.concatenate([masses.at[np.array([0, -1])].multiply(2), masses[-2:0:-1]])
    frequencies = jnp.pi * jnp.arange(GRID_CELLS + 1, dtype=masses.dtype)
    damping = jnp.exp(-0.5 * (frequencies * bandwidth.astype(masses.dtype)) ** 2)
    spectrum = jnp.fft.rfft(mirrored)
    density = jnp.fft.irfft(spectrum * damping.astype(spectrum.dtype))
    return density[: GRID_CELLS + 1] * GRID_CELLS


def self_consistent_error(residuals: jax.Array) -> jax.Array:
    """The error at the bandwidth that equals it. It falls as the bandwidth grows, so bisect."""
    fixed = jax.lax.stop_gradient(residuals)

    def halve(step: jax.Array, low: jax.Array) -> jax.Array:
        middle = low + jnp.exp2(-1 - step.astype(low.dtype))
        return jnp.where(error_at(fixed, middle) > middle, middle, low)

    bandwidth = jax.lax.fori_loop(0, _BISECTIONS, halve, jnp.zeros_like(fixed[0]))
    # This Newton step changes nothing of note but gives the derivative of the fixed point.
    slope = jax.grad(error_at, argnums=1)(fixed, bandwidth)
    return bandwidth + (error_at(residuals, bandwidth) - bandwidth) / (1 - jnp.minimum(slope, 0))


def error_at(residuals: jax.Array, bandwidth: jax.Array) -> jax.Array:
    density = smoothed(residuals, jnp.maximum(bandwidth, MIN_BANDWIDTH))
    return jnp.trapezoid(jnp.abs(density), dx=1 / GRID_CELLS)

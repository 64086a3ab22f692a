"""The binned calibration errors."""

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, Predictions
from tsmix._src.checks.faults import checked
from tsmix._src.metrics.bins import Binning, bin_means, check_binning, tally
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts, prepare_forecasts
from tsmix._src.metrics.table import ERRORS, CalibrationError
from tsmix._src.padding import padded
from tsmix._src.sharding import kernel


def expected_calibration_error(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> jax.Array:
    """The ECE (Eq. 2.2): `sum_b (n_b / n) |confidence_b - accuracy_b|` over equal-width bins.

    Args:
      logits: `[..., K]`, or `Probabilities`, or `Confidences`.
      labels: Integers `[...]` or soft labels `[..., K]`; with `Confidences`, outcomes `[...]`.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative `[...]`; a weight of 2 counts as a repeated row.
      num_bins: The number of bins. Each is `(lo, hi]`, and the first includes 0.
      mode: Which probability is scored: `"top_label"` the largest; `"positive_class"` that of
        class 1 of 2; `"classwise"` each class's in turn, with the mean over classes.

    Returns:
      A scalar from 0 to 1. Noise lifts it: see `calibrated_baseline`.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.
        Under a trace, a bad value gives NaN instead.
      TypeError: If `labels`, `mask` or `num_bins` is of the wrong type.

    Example:
      >>> import tsmix
      >>> float(tsmix.expected_calibration_error([[0.0, 0.0]] * 4, [0, 0, 0, 1]))
      0.25
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    return _error("ece", examples, num_bins, mode)


def adaptive_calibration_error(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> jax.Array:
    """The ECE over bins of equal mass (Nixon et al., arXiv 1904.01685).

    The edges are quantiles of the confidences, so tied values always share a bin.

    Args:
      logits, labels, mask, weights, num_bins, mode: As for `expected_calibration_error`.

    Returns:
      A scalar from 0 to 1.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> forecasts = tsmix.Confidences([0.75] * 4)
      >>> float(tsmix.adaptive_calibration_error(forecasts, [1, 1, 1, 0], num_bins=4))
      0.0
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    return _error("adaptive_ce", examples, num_bins, mode)


def average_calibration_error(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> jax.Array:
    """The mean of `|confidence_b - accuracy_b|` over the equal-width bins that hold a row.

    Args:
      logits, labels, mask, weights, num_bins, mode: As for `expected_calibration_error`.

    Returns:
      A scalar from 0 to 1.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> float(tsmix.average_calibration_error(tsmix.Confidences([0.5, 1.0, 1.0]), [0, 1, 1]))
      0.25
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    return _error("average_ce", examples, num_bins, mode)


def maximum_calibration_error(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> jax.Array:
    """The largest `|confidence_b - accuracy_b|` of any equal-width bin (classwise: of any class).

    Args:
      logits, labels, mask, weights, num_bins, mode: As for `expected_calibration_error`.

    Returns:
      A scalar from 0 to 1.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> float(tsmix.maximum_calibration_error(tsmix.Confidences([0.5, 1.0, 1.0]), [0, 1, 1]))
      0.5
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    return _error("maximum_ce", examples, num_bins, mode)


def debiased_squared_calibration_error(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
    binning: Binning = "equal_mass",
) -> jax.Array:
    """The squared calibration error less its sampling noise (Kumar et al., arXiv 1909.10155).

    It is `sum_b (n_b / n) ((confidence_b - accuracy_b)^2 - v_b / (n_b - 1))`, where `v_b` is the
    variance of the bin's outcomes. Weights are counts here; a bin of under two rows adds nothing.

    Args:
      logits, labels, mask, weights, num_bins, mode: As for `expected_calibration_error`.
      binning: `"equal_mass"` or `"equal_width"`.

    Returns:
      A scalar. It may be negative, so no root is taken.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no bin holds two rows.

    Example:
      >>> import tsmix
      >>> forecasts = tsmix.Confidences([0.5, 0.5])
      >>> float(tsmix.debiased_squared_calibration_error(forecasts, [0, 1]))
      -0.25
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    check_binning(num_bins, binning)
    return checked(
        _debiased_error(padded(examples), num_bins, mode, binning),
        examples,
        otherwise="no bin holds two rows (weights are counts here); use fewer bins or more rows",
    )


def _error(key: str, examples: Examples, num_bins: int, mode: Mode) -> jax.Array:
    arguments.require_int("num_bins", num_bins, 1)
    return checked(_binned_error(ERRORS[key], padded(examples), num_bins, mode), examples)


@kernel(static_argnums=(0, 2, 3))
def _binned_error(
    error: CalibrationError, examples: Examples, num_bins: int, mode: Mode
) -> tuple[jax.Array, jax.Array]:
    def sums(forecasts: Forecasts) -> list[jax.Array]:
        return tally(forecasts, error.partition, num_bins, forecasts.residual)

    additive = error.partition == "equal_width"
    totals, valid = map_forecasts(sums, examples.rows(), mode, additive=additive)
    by_class = jax.vmap(error.summary)(*map(jnp.atleast_2d, totals))
    return error.over_classes(validity.poison(by_class, valid)), valid


@kernel(static_argnums=(1, 2, 3))
def _debiased_error(
    examples: Examples, num_bins: int, mode: Mode, binning: Binning
) -> tuple[jax.Array, jax.Array]:
    def error(forecasts: Forecasts) -> jax.Array:
        columns = forecasts.residual, forecasts.outcome, forecasts.outcome**2
        count, *sums = tally(forecasts, binning, num_bins, *columns)
        gap, mean, mean_square = (bin_means(total, count) for total in sums)
        enough = count >= 2
        noise = (mean_square - mean**2) / jnp.where(enough, count - 1, 1)
        total = jnp.where(enough, count * (gap**2 - noise), 0).sum()
        return validity.poison(total / count.sum(), enough.any())

    errors, _ = map_forecasts(error, examples.rows(), mode)
    return errors.mean(), ~jnp.isnan(errors).any()

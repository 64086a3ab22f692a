"""The calibration errors, and the numbers of a reliability diagram."""

import dataclasses
from typing import get_args

import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import array_function, arrays_of
from tsmix._src.core.faults import checked
from tsmix._src.core.padding import padded
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.pytrees import pytree
from tsmix._src.metrics import bins
from tsmix._src.metrics.bins import Binning, bin_means, tally
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts, prepare_forecasts
from tsmix._src.metrics.table import ERRORS, CalibrationError


def expected_calibration_error(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> Array:
    """The ECE (Eq. 2.2): `sum_b (n_b / n) |confidence_b - accuracy_b|` over equal-width bins.

    Args:
      logits: `[..., K]`; or `Probabilities`, `Confidences` or `Predictions`.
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
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> Array:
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
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> Array:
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
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> Array:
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
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
    binning: Binning = "equal_mass",
) -> Array:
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
    _check_binning(num_bins, binning)
    return checked(
        _debiased_error(padded(examples), num_bins, mode, binning),
        examples,
        otherwise="no bin holds two rows (weights are counts here); use fewer bins or more rows",
    )


def smooth_calibration_error(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mode: Mode = "top_label",
    bandwidth: ArrayLike | None = None,
) -> Array:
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


@pytree
@dataclasses.dataclass(frozen=True)
class ReliabilityBins:
    """The result of `reliability_bins`. Classwise, each array has a leading class axis.

    Attributes:
      edges: `[B + 1]`, from 0 to 1.
      count: `[B]`, the rows in each bin, or their total weight.
      confidence: `[B]`, the mean forecast; NaN in an empty bin.
      accuracy: `[B]`, how often the event happened; NaN in an empty bin.
    """

    edges: Array
    count: Array
    confidence: Array
    accuracy: Array


def reliability_bins(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
    binning: Binning = "equal_width",
) -> ReliabilityBins:
    """The numbers of a reliability diagram.

    Args:
      logits, labels, mask, weights, num_bins, mode: As for `expected_calibration_error`.
      binning: `"equal_width"`, or `"equal_mass"` for the adaptive error's bins.

    Returns:
      A `ReliabilityBins`, which `tsmix.plot.reliability_diagram` draws.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> bins = tsmix.reliability_bins(tsmix.Confidences([0.75, 0.75]), [1, 0], num_bins=2)
      >>> bins.count.tolist(), bins.accuracy.tolist()
      ([0.0, 2.0], [nan, 0.5])
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    _check_binning(num_bins, binning)
    return checked(_reliability_bins(padded(examples), num_bins, mode, binning), examples)


def diagram(forecasts: Forecasts, num_bins: int, binning: Binning) -> ReliabilityBins:
    xp, confidence = arrays_of(*forecasts), arguments.widen(forecasts.confidence)
    edges, index = bins.assign_bins(forecasts, num_bins, binning)
    count, *sums = bins.bin_sums(index, num_bins, forecasts.weights, confidence, forecasts.outcome)
    means = [xp.where(count > 0, bin_means(total, count), np.nan) for total in sums]
    return ReliabilityBins(edges, count, *means)


def _check_binning(num_bins: int, binning: Binning) -> None:
    arguments.require_int("num_bins", num_bins, 1)
    arguments.require_choice("binning", binning, get_args(Binning))


def _error(key: str, examples: Predictions, num_bins: int, mode: Mode) -> Array:
    arguments.require_int("num_bins", num_bins, 1)
    return checked(_binned_error(ERRORS[key], padded(examples), num_bins, mode), examples)


@array_function(static_argnums=(0, 2, 3))
def _binned_error(
    error: CalibrationError, examples: Predictions, num_bins: int, mode: Mode
) -> tuple[Array, Array]:
    def sums(forecasts: Forecasts) -> list[Array]:
        return tally(forecasts, error.partition, num_bins, forecasts.residual)

    additive = error.partition == "equal_width"
    totals, valid = map_forecasts(sums, examples.rows(), mode, additive=additive)
    return error.over_classes(validity.poison(error.summary(*totals), valid)), valid


@array_function(static_argnums=(1, 2, 3))
def _debiased_error(
    examples: Predictions, num_bins: int, mode: Mode, binning: Binning
) -> tuple[Array, Array]:
    xp = arrays_of(examples.scores)

    def error(forecasts: Forecasts) -> Array:
        columns = forecasts.residual, forecasts.outcome, forecasts.outcome**2
        count, *sums = tally(forecasts, binning, num_bins, *columns)
        gap, mean, mean_square = (bin_means(total, count) for total in sums)
        enough = count >= 2
        noise = (mean_square - mean**2) / xp.where(enough, count - 1, 1)
        total = xp.where(enough, count * (gap**2 - noise), 0).sum()
        return validity.poison(total / count.sum(), enough.any())

    errors, _ = map_forecasts(error, examples.rows(), mode)
    return errors.mean(), ~xp.isnan(errors).any()


@array_function(static_argnums=2)
def _smooth_error(
    examples: Predictions, bandwidth: Array | None, mode: Mode
) -> tuple[Array, Array]:
    def error(forecasts: Forecasts) -> Array:
        residuals = bins.spread_on_grid(forecasts, forecasts.residual)[0] / forecasts.weights.sum()
        if bandwidth is None:
            return bins.self_consistent_error(residuals)
        found = bins.Smoother(residuals).error(bandwidth)
        return validity.poison(found, validity.is_positive(bandwidth))

    errors, valid = map_forecasts(error, examples.rows(), mode)
    return errors.mean(), valid


@array_function(static_argnums=(1, 2, 3))
def _reliability_bins(
    examples: Predictions, num_bins: int, mode: Mode, binning: Binning
) -> tuple[ReliabilityBins, Array]:
    return map_forecasts(lambda x: diagram(x, num_bins, binning), examples.rows(), mode)

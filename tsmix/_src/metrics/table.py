"""The metrics. The library, the stream and the command line all give the keys listed here."""

import dataclasses
from collections.abc import Callable, Iterable

from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.metrics import intervals
from tsmix._src.metrics.bins import Partition, Smoother, bin_means, self_consistent_error
from tsmix._src.metrics.forecasts import Softmax
from tsmix._src.metrics.intervals import Ends, GapMoments, Moments


@dataclasses.dataclass(frozen=True)
class Score:
    """A mean over the rows."""

    label: str
    definition: str
    per_row: Callable[[Softmax], Array]
    interval: Callable[[Moments, float], Ends] = intervals.normal_interval


@dataclasses.dataclass(frozen=True)
class CalibrationError:
    """A `summary` of each bin's weight and its sum of confidence minus outcome."""

    label: str
    definition: str  # {bins} stands for their number
    partition: Partition
    summary: Callable[[Array, Array], Array]
    interval: Callable[[float, GapMoments, float], Ends] | None = None
    takes_worst: bool = False  # of several classes or labels, and not their mean
    bins_count_alike: bool = False  # so that one which is nearly empty may decide it
    # A quicker `summary` for resamples, which also gets the sample's own error.
    near: Callable[[Array, Array, Array], Array] | None = None

    def over_classes(self, errors: Array) -> Array:
        return errors.max() if self.takes_worst else errors.mean()


def _expected_gap(weight: Array, residual: Array) -> Array:
    return abs(residual).sum(-1) / weight.sum(-1)


def _average_gap(weight: Array, residual: Array) -> Array:
    filled = arrays_of(weight).astype(weight > 0, weight.dtype)
    return abs(bin_means(residual, weight)).sum(-1) / filled.sum(-1)


def _maximum_gap(weight: Array, residual: Array) -> Array:
    return abs(bin_means(residual, weight)).max(-1)


def _smoothed_gap(weight: Array, residual: Array) -> Array:
    return self_consistent_error(residual / weight.sum())


METRICS: dict[str, Score | CalibrationError] = {
    "accuracy": Score(
        "Accuracy", "first class wins a tie", lambda rows: rows.accuracy, intervals.share_interval
    ),
    "nll": Score("NLL", "nats", lambda rows: rows.nll),
    "brier": Score("Brier", "summed over classes", lambda rows: rows.brier),
    "ece": CalibrationError(
        "ECE",
        "{bins} equal-width bins",
        "equal_width",
        _expected_gap,
        intervals.expected_gap_interval,
    ),
    "adaptive_ce": CalibrationError(
        "Adaptive CE",
        "{bins} equal-mass bins",
        "equal_mass",
        _expected_gap,
        intervals.expected_gap_interval,
    ),
    "average_ce": CalibrationError(
        "Average CE",
        "mean of {bins} bins, less empty ones",
        "equal_width",
        _average_gap,
        intervals.average_gap_interval,
        bins_count_alike=True,
    ),
    "maximum_ce": CalibrationError(
        "Maximum CE",
        "worst of {bins} bins",
        "equal_width",
        _maximum_gap,
        intervals.maximum_gap_interval,
        takes_worst=True,
        bins_count_alike=True,
    ),
    "smooth_ce": CalibrationError(
        "Smooth ECE",
        "kernel-smoothed",
        "grid",
        _smoothed_gap,
        intervals.smoothed_gap_interval,
        near=lambda weight, residual, error: Smoother(residual / weight.sum()).error(error),
    ),
    "kl": Score("KL", "from the soft labels, nats", lambda rows: rows.kl),
}

KEYS = ("n", *METRICS)
SCORES = {key: metric for key, metric in METRICS.items() if isinstance(metric, Score)}
ERRORS = {key: metric for key, metric in METRICS.items() if isinstance(metric, CalibrationError)}


def row_scores(rows: Softmax, keys: Iterable[str] = SCORES) -> dict[str, Array]:
    return {key: SCORES[key].per_row(rows) for key in keys}


def calibration_errors(tallies: dict[Partition, list[Array]]) -> dict[str, Array]:
    return {key: error.summary(*tallies[error.partition]) for key, error in ERRORS.items()}

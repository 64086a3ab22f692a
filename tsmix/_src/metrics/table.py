"""The metrics. The library, the stream and the command line all give the keys listed here."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tsmix._src.losses import cross_entropy
from tsmix._src.metrics import scores, smooth
from tsmix._src.metrics.bins import Partition, bin_means
from tsmix._src.metrics.error_bars import Ends, normal_interval, share_interval
from tsmix._src.metrics.gap_intervals import (
    average_gap_interval,
    expected_gap_interval,
    maximum_gap_interval,
    smoothed_gap_interval,
)
from tsmix._src.metrics.moments import GapMoments, Moments


@dataclasses.dataclass(frozen=True)
class Score:
    """A mean over the rows."""

    label: str
    definition: str
    per_row: scores.RowScore
    interval: Callable[[Moments, float], Ends] = normal_interval


@dataclasses.dataclass(frozen=True)
class CalibrationError:
    """A `summary` of each bin's weight and its sum of confidence minus outcome."""

    label: str
    definition: str  # {bins} stands for their number
    partition: Partition
    summary: Callable[[jax.Array, jax.Array], jax.Array]
    interval: Callable[[float, GapMoments, float], Ends] | None = None
    over_classes: Callable[[jax.Array], jax.Array] = jnp.mean
    bins_count_alike: bool = False  # so that one which is nearly empty may decide it
    # A quicker `summary` for resamples, which also gets the sample's own error.
    near: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None


def _expected_gap(weight: jax.Array, residual: jax.Array) -> jax.Array:
    return jnp.abs(residual).sum() / weight.sum()


def _average_gap(weight: jax.Array, residual: jax.Array) -> jax.Array:
    return jnp.abs(bin_means(residual, weight)).sum() / jnp.sum(weight > 0, dtype=weight.dtype)


def _maximum_gap(weight: jax.Array, residual: jax.Array) -> jax.Array:
    return jnp.abs(bin_means(residual, weight)).max()


def _smoothed_gap(weight: jax.Array, residual: jax.Array) -> jax.Array:
    return smooth.self_consistent_error(residual / weight.sum())


METRICS: dict[str, Score | CalibrationError] = {
    "accuracy": Score("Accuracy", "first class wins a tie", scores.row_accuracy, share_interval),
    "nll": Score("NLL", "nats", cross_entropy),
    "brier": Score("Brier", "summed over classes", scores.row_brier),
    "ece": CalibrationError(
        "ECE", "{bins} equal-width bins", "equal_width", _expected_gap, expected_gap_interval
    ),
    "adaptive_ce": CalibrationError(
        "Adaptive CE", "{bins} equal-mass bins", "equal_mass", _expected_gap, expected_gap_interval
    ),
    "average_ce": CalibrationError(
        "Average CE",
        "mean of {bins} bins, less empty ones",
        "equal_width",
        _average_gap,
        average_gap_interval,
        bins_count_alike=True,
    ),
    "maximum_ce": CalibrationError(
        "Maximum CE",
        "worst of {bins} bins",
        "equal_width",
        _maximum_gap,
        maximum_gap_interval,
        jnp.max,
        bins_count_alike=True,
    ),
    "smooth_ce": CalibrationError(
        "Smooth ECE",
        "kernel-smoothed",
        "grid",
        _smoothed_gap,
        smoothed_gap_interval,
        near=lambda weight, residual, error: smooth.error_at(residual / weight.sum(), error),
    ),
    "kl": Score("KL", "from the soft labels, nats", scores.row_kl),
}

KEYS = ("n", *METRICS)
SCORES = {key: metric for key, metric in METRICS.items() if isinstance(metric, Score)}
ERRORS = {key: metric for key, metric in METRICS.items() if isinstance(metric, CalibrationError)}


def row_scores(logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    return {key: score.per_row(logits, labels) for key, score in SCORES.items()}


@jax.jit
def calibration_errors(tallies: dict[Partition, list[jax.Array]]) -> dict[str, jax.Array]:
    return {key: error.summary(*tallies[error.partition]) for key, error in ERRORS.items()}

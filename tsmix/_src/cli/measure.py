"""A file's metrics and their intervals, in float64, at a cost that barely grows with its rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tsmix._src.checks.examples import Confidences
from tsmix._src.cli.progress import stage
from tsmix._src.io.predictions.gather import row_blocks
from tsmix._src.io.predictions.load import PredictionFile
from tsmix._src.losses import cross_entropy
from tsmix._src.metrics import binned, scores, smooth
from tsmix._src.metrics.error_bars import mean_interval, normal_quantile, wilson
from tsmix._src.metrics.forecasts import top_label_forecasts

ERRORS = ("ece", "adaptive_ce", "average_ce", "maximum_ce", "smooth_ce")
KEYS = ("n", "accuracy", "nll", "brier", *ERRORS, "kl")
LEVEL, RESAMPLES = 0.95, 200
_CELLS, _OUTCOME_LEVELS, _PADDING = 512, 9, 2048


@dataclasses.dataclass(frozen=True)
class Measurement:
    metrics: dict[str, Any]
    intervals: dict[str, list[float]]
    ece_if_calibrated: float | None = None  # exceeded by chance in 1 sample of 20


def measure(
    data: PredictionFile, num_bins: int, *, mode: str = "top_label", seed: int | None = None
) -> Measurement:
    """Without a seed there are no intervals."""
    with jax.enable_x64(), stage("Scoring") as progress:
        columns = _row_scores(data, mode, lambda share: progress(share / 2))
        z, count = normal_quantile(LEVEL), len(data.scores)
        means = {key: mean_interval(columns.pop(key), z) for key in KEYS if key in columns}
        cells = _cells(columns["confidence"], columns["outcome"], num_bins, data.scores.dtype)
        errors = functools.partial(_calibration_errors, num_bins)
        metrics: dict[str, Any] = dict.fromkeys(KEYS) | {"n": count}
        metrics |= {key: max(0.0, mean) for key, (mean, _, _) in means.items()}
        metrics |= dict(zip(ERRORS, np.asarray(errors(*cells)).tolist(), strict=True))
        if data.kind != "top_label" and metrics["kl"] is None:
            metrics["kl"] = metrics["nll"]
        if seed is None or count < 2:
            return Measurement(metrics, {})

        intervals = {key: [max(0.0, low), high] for key, (_, low, high) in means.items()}
        if "kl" not in means:  # hard labels
            intervals["accuracy"] = np.clip(wilson(metrics["accuracy"], count, z), 0, 1).tolist()
        confidence, outcome, weights = cells
        random, resampled, by_chance = np.random.default_rng(seed), [], []
        for done in range(RESAMPLES):
            drawn = random.multinomial(count, weights / count)
            resampled.append(errors(confidence, outcome, drawn.astype(np.float64)))
            hits = random.binomial(weights.astype(np.int64), confidence)
            by_chance.append(_ece(num_bins, confidence, hits / np.maximum(weights, 1), weights))
            progress((1 + done / RESAMPLES) / 2)
        ends = np.quantile(np.asarray(resampled), [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
        intervals |= dict(zip(ERRORS, ends.T.tolist(), strict=True))
        noise = None if "kl" in means else float(np.quantile(np.asarray(by_chance), LEVEL))
        return Measurement(metrics, intervals, noise)


def _row_scores(
    data: PredictionFile, mode: str, progress: Callable[[float], None]
) -> dict[str, np.ndarray]:
    labels, count = data.labels, len(data.scores)
    assert labels is not None
    if data.kind == "top_label":
        return {
            "accuracy": labels,
            "confidence": data.scores[:, 1].astype(float),
            "outcome": labels,
        }
    columns: dict[str, np.ndarray] = {}
    for rows in row_blocks(data.scores):
        block = jax.device_get(_score_block(data.logits(rows), labels[rows], mode))
        if data.kind == "probs":  # as typed, with no round trip through logits
            probs = data.scores[rows]
            block["confidence"] = probs.max(axis=1) if mode == "top_label" else probs[:, 1]
        for key, values in block.items():
            if key not in columns:
                exact_in_float32 = key in ("accuracy", "outcome") and labels.ndim == 1
                columns[key] = np.empty(count, np.float32 if exact_in_float32 else np.float64)
            columns[key][rows] = values
        progress(min(1, rows.stop / count))
    return columns


@jax.jit(static_argnums=2)
def _score_block(logits: jax.Array, labels: jax.Array, mode: str) -> dict[str, jax.Array]:
    confidence, right = top_label_forecasts("logits", logits, labels)
    outcome = right
    if mode == "positive_class":
        confidence = jax.nn.softmax(logits)[:, 1]
        outcome = labels if labels.ndim == 1 else labels[:, 1]
    block = {"confidence": confidence, "outcome": outcome, "accuracy": right}
    block |= {"nll": cross_entropy(logits, labels), "brier": scores.row_brier(logits, labels)}
    return block | ({"kl": scores.row_kl(logits, labels)} if labels.ndim > 1 else {})


def _cells(
    confidence: np.ndarray, outcome: np.ndarray, num_bins: int, typed: np.dtype
) -> tuple[np.ndarray, ...]:
    """Merges like rows into a few thousand: their confidence, outcome and number.

    No cell crosses a bin's edge, so the binned errors stay exact. Resampling the cells by their
    numbers is resampling the rows.
    """
    edges, count = np.arange(num_bins + 1) / num_bins, len(confidence)
    for rows in row_blocks(confidence):  # a float32 0.6 lies on the edge 6/10
        nearest = edges[np.rint(confidence[rows] * num_bins).astype(int)]
        on_edge = np.abs(confidence[rows] - nearest) <= nearest * np.finfo(typed).eps / 2
        confidence[rows][on_edge] = nearest[on_edge]
    ranks = [(np.arange(1, n) * count + n - 1) // n - 1 for n in (num_bins, _CELLS)]
    quantiles = np.sort(confidence)[np.concatenate(ranks)]
    bounds = np.unique(np.concatenate([edges, np.arange(_CELLS) / _CELLS, quantiles]))

    sums = np.zeros((3, len(bounds) * _OUTCOME_LEVELS))
    for rows in row_blocks(confidence):
        level = np.rint(outcome[rows] * (_OUTCOME_LEVELS - 1)).astype(int)
        index = np.searchsorted(bounds, confidence[rows]) * _OUTCOME_LEVELS + level
        for total, values in zip(sums, (None, confidence[rows], outcome[rows]), strict=True):
            total += np.bincount(index, values, len(total))
    numbers, confidences, outcomes = sums.reshape(3, len(bounds), _OUTCOME_LEVELS)
    means = confidences.sum(axis=1) / np.maximum(numbers.sum(axis=1), 1)
    means = np.clip(means, np.append(0, np.nextafter(bounds[:-1], 1)), bounds)
    used = np.nonzero(numbers)
    merged = means[used[0]], np.minimum(outcomes[used] / numbers[used], 1), numbers[used]
    return tuple(np.pad(part, (-len(part) % _PADDING, 0)) for part in merged)


@jax.jit(static_argnums=0)
def _ece(num_bins: int, confidence: Any, outcome: Any, weights: Any) -> jax.Array:
    return binned.expected_calibration_error(
        Confidences(confidence), outcome, weights=weights, num_bins=num_bins
    )


@jax.jit(static_argnums=0)
def _calibration_errors(num_bins: int, confidence: Any, outcome: Any, weights: Any) -> jax.Array:
    forecasts = Confidences(confidence), outcome
    errors = [
        error(*forecasts, weights=weights, num_bins=num_bins)
        for error in (
            binned.expected_calibration_error,
            binned.adaptive_calibration_error,
            binned.average_calibration_error,
            binned.maximum_calibration_error,
        )
    ]
    return jax.numpy.stack([*errors, smooth.smooth_calibration_error(*forecasts, weights=weights)])

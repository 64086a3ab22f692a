"""A file's metrics and their intervals, in float64, a block of rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tsmix._src.blocks import row_blocks
from tsmix._src.console.progress import stage
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.metrics import table
from tsmix._src.metrics.forecasts import top_label_forecasts
from tsmix._src.metrics.gap_intervals import ece_by_chance
from tsmix._src.metrics.moments import Moments, gap_moments, row_moments
from tsmix._src.metrics.table import KEYS
from tsmix._src.report.evaluation import LEVEL, Measurement


def measure(
    data: PredictionFile, num_bins: int, *, mode: str = "top_label", seed: int | None = None
) -> Measurement:
    """Without a seed there are no intervals."""
    assert data.labels is not None
    weights = None if data.weights is None else data.weights / data.weights.max()
    # A loss may be infinite, or too large to square.
    with jax.enable_x64(), np.errstate(over="ignore", invalid="ignore"), stage("Scoring") as tell:
        scores, confidence, outcome = _score_rows(data, weights, mode, tell)
        gaps = gap_moments(confidence, outcome, weights, num_bins)
        errors = table.calibration_errors({x: [m.weight, m.total] for x, m in gaps.items()})
        metrics: dict[str, Any] = dict.fromkeys(KEYS) | {"n": len(confidence)}
        metrics |= {key: max(float(moments.mean), 0.0) for key, moments in scores.items()}
        metrics |= {key: float(error) for key, error in errors.items()}
        if seed is None or (len(confidence) if weights is None else np.count_nonzero(weights)) < 2:
            return Measurement(metrics, {})

        intervals = {key: table.SCORES[key].interval(x, LEVEL) for key, x in scores.items()}
        for key, error in table.ERRORS.items():
            if error.interval:
                low, high = error.interval(metrics[key], gaps[error.partition], LEVEL)
                intervals[key] = low, min(high, 1)
    # Each holds its estimate already, but for rounding.
    ends = {
        key: [max(min(float(low), metrics[key]), 0.0), max(float(high), metrics[key])]
        for key, (low, high) in intervals.items()
    }
    if data.labels.ndim > 1:
        return Measurement(metrics, ends)
    by_chance = ece_by_chance(gaps["equal_width"], LEVEL, np.random.default_rng(seed))
    return Measurement(metrics, ends, by_chance)


def _score_rows(
    data: PredictionFile, weights: np.ndarray | None, mode: str, tell: Callable[[float], None]
) -> tuple[dict[str, Moments], np.ndarray, np.ndarray]:
    """The scores' moments, and each row's confidence and outcome."""
    labels, count = data.labels, len(data.scores)
    assert labels is not None
    confidence = np.empty(count, float if data.kind == "logits" else data.scores.dtype)
    outcome = np.empty(count, float if labels.ndim > 1 else bool)
    sums: dict[str, np.ndarray] = {}
    for rows in row_blocks(data.scores):
        if data.kind == "top_label":
            scores, outcome[rows] = {"accuracy": labels[rows]}, labels[rows]
        else:
            block = jax.device_get(_score_block(data.logits(rows), labels[rows], mode))
            scores, confidence[rows], outcome[rows] = block
        if data.kind != "logits":  # as typed, with no round trip through logits
            probs, largest = data.scores[rows], data.kind == "probs" and mode == "top_label"
            confidence[rows] = np.minimum(probs.max(axis=1) if largest else probs[:, 1], 1)
        shares = np.ones(len(labels[rows])) if weights is None else weights[rows]
        sums = {key: sums.get(key, 0) + row_moments(x, shares) for key, x in scores.items()}
        tell(min(1, rows.stop / count))
    return {key: Moments(*sums[key]) for key in KEYS if key in sums}, confidence, outcome


@jax.jit(static_argnums=2)
def _score_block(logits: jax.Array, labels: jax.Array, mode: str) -> tuple:
    forecasts = top_label_forecasts("logits", logits, labels)
    if mode == "positive_class":
        forecasts = jax.nn.softmax(logits)[:, 1], labels if labels.ndim == 1 else labels[:, 1]
    return table.row_scores(logits, labels), *forecasts

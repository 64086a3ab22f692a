"""A file's metrics and their intervals, in float64."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tsmix._src.blocks import row_blocks
from tsmix._src.console.progress import stage
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.losses import cross_entropy
from tsmix._src.metrics import scores
from tsmix._src.metrics.error_bars import mean_interval, normal_quantile, wilson
from tsmix._src.metrics.forecasts import top_label_forecasts
from tsmix._src.metrics.resampling import ERRORS, calibration_errors, eces_by_chance, merge_rows

KEYS = ("n", "accuracy", "nll", "brier", *ERRORS, "kl")
LEVEL, RESAMPLES = 0.95, 200


@dataclasses.dataclass(frozen=True)
class Measurement:
    metrics: dict[str, Any]
    intervals: dict[str, list[float]]
    ece_if_calibrated: float | None = None  # exceeded by chance in 1 sample of 20


def measure(
    data: PredictionFile, num_bins: int, *, mode: str = "top_label", seed: int | None = None
) -> Measurement:
    """Without a seed there are no intervals."""
    z, count = normal_quantile(LEVEL), len(data.scores)
    random = None if seed is None or count < 2 else np.random.default_rng(seed)
    with jax.enable_x64(), stage("Scoring") as progress:
        columns = _row_scores(data, mode, progress)
        means = {key: mean_interval(columns.pop(key), z) for key in KEYS if key in columns}
        eps = float(np.finfo(data.scores.dtype if data.kind != "logits" else float).eps)
        cells = merge_rows(columns["confidence"], columns["outcome"], num_bins, eps)
        counts = cells.count[None]
        if random is not None:
            counts = np.vstack([counts, random.multinomial(count, cells.count / count, RESAMPLES)])
        errors = calibration_errors(cells, counts)

    hard = "kl" not in means
    if hard and "nll" in means:
        means["kl"] = means["nll"]
    metrics: dict[str, Any] = dict.fromkeys(KEYS) | {"n": count}
    metrics |= {key: max(0.0, mean) for key, (mean, _, _) in means.items()}
    metrics |= dict(zip(ERRORS, errors[0].tolist(), strict=True))
    if random is None:
        return Measurement(metrics, {})
    intervals = {key: [max(0.0, low), high] for key, (_, low, high) in means.items()}
    ends = np.quantile(errors[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    intervals |= dict(zip(ERRORS, ends.T.tolist(), strict=True))
    if not hard:
        return Measurement(metrics, intervals)
    intervals["accuracy"] = np.clip(wilson(metrics["accuracy"], count, z), 0, 1).tolist()
    by_chance = np.quantile(eces_by_chance(cells, random, RESAMPLES), LEVEL)
    return Measurement(metrics, intervals, float(by_chance))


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

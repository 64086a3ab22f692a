"""Scores each candidate's held-out predictions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.audit.audit import Scope
from tsmix._src.audit.paired import difference_interval
from tsmix._src.audit.rows import Rows
from tsmix._src.checks.examples import Confidences, Examples
from tsmix._src.checks.multilabel import two_class_labels, two_classes
from tsmix._src.diagnosis.confusions import Mistakes
from tsmix._src.diagnosis.held_out import BASELINE, FREQUENCIES, RAW, Trial
from tsmix._src.diagnosis.result import Candidate
from tsmix._src.losses import softmax_cross_entropy
from tsmix._src.metrics.binned import expected_calibration_error
from tsmix._src.metrics.bins import ReliabilityBins, reliability_bins
from tsmix._src.metrics.scores import accuracy, brier_score
from tsmix._src.padding import padded
from tsmix._src.threads import map_in_threads

_MAX_SIDE_BY_SIDE = 5_000_000  # logits; with more, two fits at once take too much memory


def try_candidates(
    trial: Trial, rows: Rows, scope: Scope, on_progress: Callable[[float], None]
) -> tuple[dict[str, np.ndarray], dict[str, Candidate], dict[str, Any]]:
    """Each one's loss by row, and its scores; and what a temperature leaves wrong."""
    names, weights = [RAW, *trial.methods, FREQUENCIES], np.asarray(rows.weights)
    event = scope.event if scope.mode == "positive_class" else None
    losses = {}
    scores: dict[str, dict[str, Any]] = {}
    left_wrong: dict[str, Any] = {"confusions": (), "overlaps": ()}
    for done, (name, (logits, converged)) in enumerate(
        zip(names, _predictions(trial, names, on_progress), strict=True), 1
    ):
        if rows.multilabel:
            pairs = two_classes(logits.T), two_class_labels(rows.labels.T)
            row_losses, means, bins = _score_labels(*pairs, weights, scope.num_bins)
        else:
            x = padded(Examples(logits, rows.labels, None, weights, "logits"))
            row_losses, means, bins = _score(x.scores, x.labels, x.weights, event, scope.num_bins)
        losses[name] = np.asarray(row_losses, np.float64)[: len(weights)]
        scores[name] = {key: float(value) for key, value in means.items()}
        scores[name] |= {"bins": bins, "converged": converged}
        if name == BASELINE and not rows.multilabel:
            left_wrong = _left_wrong(rows, logits)
        on_progress(done / len(names))
    candidates = {
        name: Candidate(
            nll=float(np.average(losses[name], weights=weights)),
            gain=difference_interval(losses[BASELINE], losses[name], weights),
            **scores[name],
        )
        for name in names
    }
    return losses, candidates, left_wrong


def _predictions(
    trial: Trial, names: list[str], on_progress: Callable[[float], None]
) -> Iterator[tuple[np.ndarray, bool]]:
    if math.prod(trial.shape) <= _MAX_SIDE_BY_SIDE:
        yield from map_in_threads(trial.predict, names)
        return
    for index, name in enumerate(names):
        yield trial.predict(
            name,
            lambda share, done=index: on_progress((done + share) / len(names)),  # type: ignore[misc]
        )


def _left_wrong(rows: Rows, tempered: np.ndarray) -> dict[str, Any]:
    mistakes = Mistakes(Examples(rows.scores, rows.labels, None, rows.weights, "logits"), tempered)
    overlaps = mistakes.overlaps()
    return {
        "confusions": mistakes.most_frequent(),
        "overlaps": overlaps,
        "overlap_confusions": mistakes.both_ways(overlaps),
    }


@jax.jit(static_argnums=4)
def _score(
    logits: jax.Array, labels: jax.Array, weights: jax.Array, event: int | None, num_bins: int
) -> tuple:
    forecasts: tuple[Any, Any] = logits, labels
    if event is not None:
        happened = labels == event if labels.ndim == 1 else labels[:, event]
        forecasts = Confidences(jax.nn.softmax(logits)[:, event]), happened
    scores = {
        "accuracy": accuracy(logits, labels, weights=weights),
        "brier": brier_score(logits, labels, weights=weights),
        "ece": expected_calibration_error(*forecasts, weights=weights, num_bins=num_bins),
    }
    bins = reliability_bins(*forecasts, weights=weights, num_bins=num_bins)
    return softmax_cross_entropy(logits, labels), scores, bins


@jax.jit(static_argnums=3)
def _score_labels(logits: jax.Array, labels: jax.Array, weights: jax.Array, num_bins: int) -> tuple:
    """Means over the labels, which come first; the diagram is of all their cells."""
    losses, scores, bins = jax.lax.map(lambda x: _score(*x, weights, 1, num_bins), (logits, labels))
    count = bins.count.sum(0)
    means = (jnp.nansum(bins.count * x, axis=0) / count for x in (bins.confidence, bins.accuracy))
    pooled = ReliabilityBins(bins.edges[0], count, *means)
    return losses.mean(0), jax.tree.map(jnp.mean, scores), pooled

"""The numbers that say which of two models is better, as they are and once calibrated."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tsmix._src.analysis.audit import AuditOptions
from tsmix._src.analysis.held_out import Trial, thinned
from tsmix._src.analysis.verdict import MIN_ROWS, gain_that_matters
from tsmix._src.calibrators.folds import deal
from tsmix._src.core.intake import in_order_of
from tsmix._src.core.observations import fingerprints
from tsmix._src.core.predictions import Predictions
from tsmix._src.metrics.figures import Figures, Measured, differences, score_rows


def require_same_rows(a: Predictions, b: Predictions) -> list[Predictions]:
    """Both, with the classes in the first's order. They share its weights and its cases."""
    if a.multilabel or b.multilabel:
        raise ValueError("two models can be compared on one label a row, not with `multilabel`")
    if len(a.scores) != len(b.scores):
        raise ValueError(
            f"the two models must have the same rows, not {len(a.scores):,} and {len(b.scores):,}"
        )
    if "confidences" not in (a.kind, b.kind):  # whose labels say only who was right
        b = in_order_of(a, b)
        if a.labels.shape != b.labels.shape or not np.allclose(a.labels, b.labels, 1e-4, 0):
            raise ValueError("the two models' rows have different labels; see pair_predictions")
    cases = b.cases if a.cases is None else a.cases
    counts = (a.counts or b.counts) and cases is None
    return [dataclasses.replace(x, weights=a.weights, cases=cases, counts=counts) for x in (a, b)]


def find_differences(
    models: Sequence[Predictions],
    options: AuditOptions,
    method: str,
    min_gain: float,
    seed: int,
    on_progress: Callable[[float], None],
) -> Figures:
    """For two models' admitted predictions of the same rows."""
    first, count = models[0], len(models[0].scores)
    if count < 2 or (first.cases is not None and np.ptp(first.cases) == 0):
        raise ValueError("it takes two rows, and two cases, to compare two models")
    found = {"raw": paired(models, options, seed), "calibrated": None}
    held_out_rows, worth = 0, first.weights.sum() if first.counts else count
    if worth >= MIN_ROWS and all(model.kind != "confidences" for model in models):
        calibrated = _calibrated(models, method, seed, on_progress)
        found["calibrated"] = paired(calibrated, options, seed)
        held_out_rows = len(calibrated[0].scores)
    better = {stage: gaps and _better(gaps, min_gain) for stage, gaps in found.items()}
    return {"n": count, "held_out_rows": held_out_rows, "method": method, **found, "better": better}


def paired(models: Sequence[Predictions], options: AuditOptions, seed: int) -> Figures:
    event, mode, num_bins = options
    scored = [score_rows(model, event) for model in models]
    figures = [Measured(rows, mode, num_bins).figures(seed) for rows in scored]
    return differences(scored, figures, mode, num_bins, seed)


def _calibrated(
    models: Sequence[Predictions], method: str, seed: int, on_progress: Callable[[float], None]
) -> list[Predictions]:
    """Both models' held-out logits, on one sample of the rows and the same folds."""
    models = [thinned(model, np.random.default_rng(seed)) for model in models]
    keys = sum(fingerprints(model.scores, model.labels) for model in models)
    shares, results = deal(models[0], seed, np.asarray(keys)), []
    for model in models:
        results.append(Trial(model, shares).predict(method)[0])
        on_progress(len(results) / 2)
    return results


def _better(gaps: Figures, min_gain: float) -> str | None:
    """By the NLL, where the difference matters and is beyond chance; by accuracy without one."""
    nll = gaps["nll"]
    if nll is None:
        return "b" if gaps["accuracy"]["low"] > 0 else "a" if gaps["accuracy"]["high"] < 0 else None
    if not abs(nll["estimate"]) >= gain_that_matters(max(nll["a"], nll["b"]), min_gain):
        return None
    return "b" if nll["high"] < 0 else "a" if nll["low"] > 0 else None

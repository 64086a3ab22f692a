"""Answers which of two models is better, as they are and once each is calibrated."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tsmix._src.audit.audit import EventMode, Scope, measure
from tsmix._src.audit.differences import differences
from tsmix._src.audit.figures import Figures
from tsmix._src.audit.rows import Rows, host_rows
from tsmix._src.calibrators.methods import METHODS
from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, Predictions
from tsmix._src.diagnosis import held_out
from tsmix._src.diagnosis.sample import random_folds, sample
from tsmix._src.diagnosis.verdict import MIN_ROWS, gain_that_matters


def compare(
    logits_a: Predictions,
    logits_b: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    method: str = "auto",
    names: Sequence[str] = ("A", "B"),
    min_gain: float = 0.01,
    positive_class: int | None = None,
    num_bins: int = 15,
    mode: EventMode = "top_label",
    seed: int = 0,
) -> dict[str, Any]:
    """Two models' paired differences on the same rows, raw and after each is calibrated.

    This is `tsmix compare --json`. Each model gets its own calibrator, by five-fold
    cross-validation on the same folds. It runs on the host.

    Args:
      logits_a, logits_b: `[..., K]` or `Probabilities`, for rows that neither model was trained on.
      labels, mask, weights, positive_class, num_bins, mode: As for `audit`.
      method: The calibrator; `"temperature"` asks the paper's question.
      names: What the sentence calls the two models.
      min_gain: As for `diagnose`.
      seed: For the folds and the resamples.

    Returns:
      `raw` and `calibrated` map each metric key to the `estimate` of B minus A, with the `low` and
      `high` ends of its 95% interval and the two models' values, `a` and `b`. With an event, so do
      its `event.ece` and `event.adaptive_ce`. `better` names the model with the lower NLL under
      each of the two, as `"a"`, `"b"` or None, and `summary` says so in words. Under 100 rows,
      `calibrated` is None.

    Raises:
      ValueError: If a shape, an option or a value is bad, or fewer than two examples are left.

    Example:
      >>> import tsmix
      >>> found = tsmix.compare([[0.0, 0.0]] * 40, [[2.0, 0.0]] * 40, [0] * 40)
      >>> round(found["raw"]["nll"]["estimate"], 3), found["better"]["raw"]
      (-0.566, 'b')
    """
    arguments.require_choice("method", method, METHODS)
    if isinstance(names, str) or len(names) != 2:
        raise ValueError("names must be two names, one for each model")
    models = []
    for name, logits in (("logits_a", logits_a), ("logits_b", logits_b)):
        try:
            models.append(host_rows(logits, labels, mask, weights)[0])
        except ValueError as error:
            raise ValueError(f"with {name}, {error}") from None
    if len({x.scores.shape for x in models}) > 1:
        shapes = " and ".join(str(x.scores.shape[1]) for x in models)
        raise ValueError(f"the two models must have the same classes, not {shapes}")
    scope = Scope.of(models[0], None, mode, positive_class, num_bins)
    min_gain = float(arguments.positive_scalar("min_gain", min_gain))
    seed = arguments.require_int("seed", seed, 0)
    return compare_rows(models, scope, method, names, min_gain, seed)


def compare_rows(
    models: Sequence[Rows],
    scope: Scope,
    method: str,
    names: Sequence[str],
    min_gain: float,
    seed: int,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Figures:
    if (count := len(models[0].labels)) < 2:
        raise ValueError("it takes two rows to compare two models")
    found = {"raw": _paired(models, scope, seed), "calibrated": None}
    held_out_rows = 0
    if count >= MIN_ROWS and all(x.kind != "top_label" for x in models):
        calibrated = _calibrated(models, method, seed, on_progress)
        found["calibrated"], held_out_rows = (
            _paired(calibrated, scope, seed),
            len(calibrated[0].labels),
        )
    better = {key: x and _better(x, min_gain) for key, x in found.items()}
    summary = _summary(found, better, names, held_out.label(method))
    facts = {"n": count, "held_out_rows": held_out_rows, "method": method}
    return facts | found | {"better": better, "summary": summary}


def _paired(models: Sequence[Rows], scope: Scope, seed: int) -> Any:
    return differences(models, [measure(x, scope, seed) for x in models], scope, seed)


def _calibrated(
    models: Sequence[Rows], method: str, seed: int, on_progress: Callable[[float], None]
) -> list[Rows]:
    """Both models' held-out logits, on one sample of the rows."""
    first, random = models[0], np.random.default_rng(seed)
    weights = np.ones(len(first.labels)) if first.weights is None else first.weights
    weights = (weights / weights.max()).astype(np.float32)  # so that none is a table of counts
    shared, kept = sample(Examples(*first.for_fitting(), None, weights, "logits"), random)
    held, results = random_folds(shared.weights, random), []
    for done, model in enumerate(models):
        rows = Examples(
            model.take(kept).for_fitting()[0], shared.labels, None, shared.weights, "logits"
        )
        logits, _ = held_out.Trial(rows, held, None).predict(
            method,
            lambda share, done=done: on_progress((done + share) / 2),  # type: ignore[misc]
        )
        results.append(Rows("logits", logits, shared.labels, shared.weights.astype(float)))
    return results


def _better(gaps: Figures, min_gain: float) -> str | None:
    """By the NLL, where the difference matters and is beyond chance; by accuracy without one."""
    if (nll := gaps["nll"]) is None:
        return "b" if gaps["accuracy"]["low"] > 0 else "a" if gaps["accuracy"]["high"] < 0 else None
    if not abs(nll["estimate"]) >= gain_that_matters(max(nll["a"], nll["b"]), min_gain):
        return None
    return "b" if nll["high"] < 0 else "a" if nll["low"] > 0 else None


def _summary(found: Figures, better: Figures, names: Sequence[str], calibrator: str) -> str:
    name = dict(zip("ab", names, strict=True))
    raw, calibrated = found["raw"], found["calibrated"]

    def lead(gaps: Figures) -> str:
        if gaps["nll"] is None:
            return f"{abs(gaps['accuracy']['estimate']):.1%} in accuracy"
        size = abs(gaps["nll"]["estimate"])
        return (
            f"{size:.3f} nats of NLL" if np.isfinite(size) else "giving no true class probability 0"
        )

    before, after = better["raw"], better["calibrated"]
    first = "As they are, neither model is clearly better"
    if before:
        first = f"As they are, {name[before]} is better, by {lead(raw)}"
    if calibrated is None:
        need = "every class's score" if raw["nll"] is None else f"{MIN_ROWS} rows"
        return f"{first}; to tell what a calibrator would change takes {need}."
    if after:
        ahead = f"{name[after]} is {'still ' * (after == before)}better, by {lead(calibrated)}"
        outcome = "does not close the gap" if after == before else "reverses that"
        outcome = outcome if before else "separates them"
    elif before and not abs(calibrated["nll"]["estimate"]) < abs(raw["nll"]["estimate"]) / 2:
        ahead, outcome = "these rows cannot tell which is better", "may not close the gap"
    else:
        ahead, outcome = (
            "neither is clearly better",
            "closes the gap" if before else "changes nothing",
        )
    return f"{first}, and calibration {outcome}: after {calibrator}, {ahead}."

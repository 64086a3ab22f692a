"""`compare`, and what `tsmix compare` says."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tsmix._src.analysis.audit import AuditOptions, EventMode
from tsmix._src.analysis.compare import find_differences, require_same_rows
from tsmix._src.analysis.verdict import MIN_ROWS
from tsmix._src.calibrators.methods import CALIBRATORS
from tsmix._src.console.tables import Part, Table
from tsmix._src.core import arguments, intake
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.predictions import Scores
from tsmix._src.metrics.figures import Figures
from tsmix._src.metrics.intervals import Interval
from tsmix._src.metrics.table import METRICS
from tsmix._src.report.words import figure, label, signed

_LABELS = {key: x.label for key, x in METRICS.items()} | {"event.ece": "Event's ECE"}


def compare(
    logits_a: Scores,
    logits_b: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cases: Any = None,
    counts: bool = False,
    method: str = "auto",
    names: Sequence[str] = ("A", "B"),
    min_gain: float = 0.01,
    positive_class: int | None = None,
    num_bins: int = 15,
    mode: EventMode = "top_label",
    seed: int = 0,
    on_progress: Callable[[float], None] | None = None,
) -> dict[str, Any]:
    """Two models' paired differences on the same rows, raw and after each is calibrated.

    This is `tsmix compare --json`. Each model gets its own calibrator, by five-fold
    cross-validation on the same folds. It runs on the host.

    Args:
      logits_a, logits_b: `[..., K]`, `Probabilities` or `Predictions`, of the same rows, which
        neither model was trained on. `pair_predictions` finds those in two files.
      labels, mask, weights, cases, counts, positive_class, num_bins, mode: As for `audit`.
      method: The calibrator; `"temperature"` asks the paper's question.
      names: What the sentence calls the two models.
      min_gain, on_progress: As for `diagnose`.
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
    arguments.require_choice("method", method, CALIBRATORS)
    if isinstance(names, str) or len(names) != 2:
        raise ValueError("names must be two names, one for each model")
    known: Any = {"mask": mask, "weights": weights, "cases": cases, "counts": counts}
    models = []
    for name, logits in (("logits_a", logits_a), ("logits_b", logits_b)):
        try:
            models.append(intake.admit(logits, labels, positive_class=positive_class, **known))
        except ValueError as error:
            raise ValueError(f"with {name}, {error}") from None
    models = require_same_rows(*models)
    options = AuditOptions.of(max(models, key=lambda x: x.kind == "confidences"), mode, num_bins)
    min_gain = float(arguments.positive_scalar("min_gain", min_gain))
    seed = arguments.require_int("seed", seed, 0)
    found = find_differences(
        models, options, method, min_gain, seed, on_progress or (lambda _: None)
    )
    return found | {"summary": _summary(found, dict(zip("ab", names, strict=True)))}


def comparison_report(found: Figures, names: Sequence[str], soft: bool, mode: str) -> list[Part]:
    def line(key: str, gap: Figures) -> list[str]:
        difference = signed(Interval(gap["estimate"], gap["low"], gap["high"]))
        return [_LABELS[key], figure(gap["a"]), figure(gap["b"]), difference]

    titles = {
        "raw": f"As they are, on {found['n']:,} rows",
        "calibrated": f"Each after {found['method']}, on {found['held_out_rows']:,} held-out rows",
    }
    report: list[Part] = [found["summary"]]
    for stage, title in titles.items():
        gaps = found[stage] or {}
        rows = [line(key, gaps[key]) for key in _LABELS if gaps.get(key) and (soft or key != "kl")]
        if rows:
            report.append(Table(title, ("", "A", "B", "B minus A"), rows))
    report.append(
        f"A is {names[0]}, and B is {names[1]}. Lower is better, but for accuracy. Intervals are "
        "at 95%, and paired but for the average and maximum CE. "
        f"Calibration errors are {mode.replace('_', '-')}."
    )
    return report


def _summary(found: Figures, names: dict[str, str]) -> str:
    raw, calibrated = found["raw"], found["calibrated"]
    before, after = found["better"]["raw"], found["better"]["calibrated"]
    first = "As they are, neither model is clearly better"
    if before:
        first = f"As they are, {names[before]} is better, by {_lead(raw)}"
    if calibrated is None:
        need = "every class's score" if raw["nll"] is None else f"{MIN_ROWS} rows"
        return f"{first}; to tell what a calibrator would change takes {need}."
    if after and after == before:
        outcome = "does not close the gap"
        ahead = f"{names[after]} is still better, by {_lead(calibrated)}"
    elif after:
        outcome = "reverses that" if before else "separates them"
        ahead = f"{names[after]} is better, by {_lead(calibrated)}"
    elif before and not abs(calibrated["nll"]["estimate"]) < abs(raw["nll"]["estimate"]) / 2:
        outcome, ahead = "may not close the gap", "these rows cannot tell which is better"
    else:
        outcome = "closes the gap" if before else "changes nothing"
        ahead = "neither is clearly better"
    return f"{first}, and calibration {outcome}: after {label(found['method'])}, {ahead}."


def _lead(gaps: Figures) -> str:
    if gaps["nll"] is None:
        return f"{abs(gaps['accuracy']['estimate']):.1%} in accuracy"
    size = abs(gaps["nll"]["estimate"])
    return f"{size:.3f} nats of NLL" if np.isfinite(size) else "giving no true class probability 0"

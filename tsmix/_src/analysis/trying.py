"""A fit, with what it does to its own rows and to held-out ones."""

from typing import Any

import numpy as np

from tsmix._src.analysis import thresholds
from tsmix._src.analysis.audit import AuditOptions, EventMode, score_questions, summarise
from tsmix._src.analysis.held_out import Trial, thinned
from tsmix._src.calibrators import fitting
from tsmix._src.calibrators.calibrator import apply_to_rows
from tsmix._src.calibrators.methods.auto import ENOUGH_HELD
from tsmix._src.core import intake
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.predictions import Scores
from tsmix._src.metrics.figures import Figures

# The least rises that are worth a word: in nats, as a share of the NLL, and in the ECE.
_NLL_RISE, _NLL_SHARE, _ECE_RISE = 0.005, 0.02, 0.01


def try_calibrator(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    method: str = "auto",
    threshold: float | None = None,
    mode: EventMode = "top_label",
    regularization: float = 1.0,
    num_bins: int = 15,
    **rows: Any,
) -> dict[str, Any]:
    """Fits a calibrator, and finds out whether it helps. This is `tsmix fit --json`.

    Args:
      logits, labels, method, regularization, num_bins: As for `fit_calibrator`.
      threshold, mode: As for `diagnose`.
      **rows: `mask`, `weights`, `classes`, `positive_class`, `cases`, `counts` and `multilabel`, as
        for `fit_calibrator`.

    Returns:
      The `calibrator`; the fitted rows' figures `before` and `after` it, as `audit` gives them but
      with no intervals; and the `decisions` that it changes, as in a `Diagnosis`. `held_out` has
      `before` and `after` by cross-validation, and lists in `worse` which of `"nll"` and `"ece"`
      rose by enough to matter. It is None if the rows are all one observation.

    Raises:
      ValueError: As for `fit_calibrator`.

    Example:
      >>> import tsmix
      >>> found = tsmix.try_calibrator([[4.0, 0.0]] * 400, [0, 1, 1, 1] * 100)
      >>> found["held_out"]["worse"], found["after"]["nll"] < found["before"]["nll"]
      ([], True)
    """
    record, settings = fitting.as_method(method), fitting.as_settings(regularization, num_bins)
    thresholds.require_threshold(threshold)
    admitted = fitting.admit_for(record, intake.gathered(logits, labels=labels, **rows))
    options = AuditOptions.of(admitted, mode, num_bins)
    some = thinned(admitted, np.random.default_rng(0))
    trial = Trial(some, settings=settings, enough=ENOUGH_HELD)
    if record.blend is not None and some is admitted and not admitted.multilabel:
        calibrator = trial.calibrator(method)  # the same fit, from the same folds
    else:
        calibrator = fitting.fit_on_host(admitted, record, settings)
    raw = score_questions(admitted, options)
    calibrated = score_questions(apply_to_rows(calibrator, admitted), options)
    return {
        "calibrator": calibrator,
        "before": summarise(admitted, raw, options),
        "after": summarise(admitted, calibrated, options),
        "decisions": thresholds.changes(raw, calibrated, threshold),
        "held_out": _held_out(trial, method, options) if len(trial.scored.scores) else None,
    }


def _held_out(trial: Trial, method: str, options: AuditOptions) -> Figures:
    raw, (calibrated, _) = trial.scored, trial.predict(method)
    before, after = (
        summarise(rows, score_questions(rows, options), options, seed=0)
        for rows in (raw, calibrated)
    )
    worse = []
    if after["nll"] > before["nll"] + min(_NLL_RISE, _NLL_SHARE * before["nll"]):
        worse.append("nll")
    old, new = (figures.get("event", figures) for figures in (before, after))
    is_beyond_chance = new.get("intervals", {}).get("ece", [0])[0] > 0
    if new["ece"] > old["ece"] + _ECE_RISE and is_beyond_chance:
        worse.append("ece")
    return {"before": before, "after": after, "worse": worse}

"""A fit, with what it does to its own rows and to held-out ones."""

import dataclasses
from typing import Any

import numpy as np

from tsmix._src.analysis import benefits
from tsmix._src.analysis.audit import AuditOptions, EventMode, judged, score_questions, summarise
from tsmix._src.analysis.held_out import Trial, thinned
from tsmix._src.calibrators import fitting
from tsmix._src.calibrators.calibrator import Calibrator, apply_to_rows
from tsmix._src.calibrators.deciding import fit_with_rules
from tsmix._src.calibrators.folds import deal
from tsmix._src.calibrators.methods.auto import ENOUGH_HELD
from tsmix._src.calibrators.rates import NewRates
from tsmix._src.calibrators.summary import at_new_rates
from tsmix._src.calibrators.terms.inputs import has_inputs
from tsmix._src.core import intake
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.decisions.rules import as_rules
from tsmix._src.metrics.figures import Figures

# The least rises that are worth a word: in nats, as a share of the NLL, and in the ECE.
_NLL_RISE, _NLL_SHARE, _ECE_RISE = 0.005, 0.02, 0.01


def try_calibrator(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    method: str = "auto",
    coverage: float | None = None,
    per_class: bool = False,
    max_error: float | None = None,
    costs: Any = None,
    rates: Any = None,
    member_axis: int | None = None,
    threshold: float | None = None,
    mode: EventMode = "top_label",
    regularization: float = 1.0,
    num_bins: int = 15,
    **rows: Any,
) -> dict[str, Any]:
    """Fits a calibrator, and finds out whether it helps. This is `tsmix fit --json`.

    Args:
      logits, labels, method, regularization, num_bins: As for `fit_calibrator`.
      coverage, per_class, max_error, costs, rates, member_axis: Likewise. With `rates`, every
        figure is for rows at those rates.
      threshold, mode: As for `diagnose`.
      **rows: `mask`, `weights`, `classes`, `positive_class`, `cases`, `counts`, `features`,
        `groups` and `multilabel`, as for `fit_calibrator`.

    Returns:
      The `calibrator`; the fitted rows' figures `before` and `after` it, as `audit` gives them but
      with no intervals; and the `decisions` that it changes, as in a `Diagnosis`. `held_out` has
      `before` and `after` by cross-validation, and lists in `worse` which of `"nll"` and `"ece"`
      rose by enough to matter. It is None if the rows are all one observation. With a promise, its
      rows are those that set the thresholds. `rules` has what the `sets`, `answers` and `costs`
      give on the same rows.

    Raises:
      ValueError: As for `fit_calibrator`.

    Example:
      >>> import tsmix
      >>> found = tsmix.try_calibrator([[4.0, 0.0]] * 400, [0, 1, 1, 1] * 100)
      >>> found["held_out"]["worse"], found["after"]["nll"] < found["before"]["nll"]
      ([], True)
    """
    record, settings = fitting.as_method(method), fitting.as_settings(regularization, num_bins)
    benefits.require_threshold(threshold)
    given = intake.gathered(logits, labels=labels, **rows)
    given = given if member_axis is None else intake.with_members(given, member_axis)
    admitted = fitting.admit_for(record, given)
    options = AuditOptions.of(admitted, mode, num_bins)
    rules, matrix = as_rules(admitted, coverage, per_class, max_error, costs)
    trial, some = None, thinned(admitted, np.random.default_rng(0))
    if rules is None or not rules.has_promise:
        combined = fitting.terms_of(some).held_out if has_inputs(some) else some
        trial = Trial(combined, deal(combined), settings=settings, enough=ENOUGH_HELD)

    def fit(rows: Predictions) -> Calibrator:
        is_plain = not (admitted.multilabel or has_inputs(admitted))
        if trial and record.blend and some is admitted and is_plain:
            return trial.calibrator(method)  # the same fit, from the same folds
        return fitting.fit_with_terms(rows, record, settings)

    real = None if rates is None else NewRates(rates, admitted)
    calibrator, spare = fit_with_rules(fit, admitted, rules, matrix, real)
    held = []
    if spare is not None:
        held = [spare, apply_to_rows(calibrator, spare)]
    elif trial and len(trial.scored.scores):
        held = [trial.held(some), trial.predict(method)[0]]
        if real:
            moved = at_new_rates(NUMPY, calibrator.params, held[1].scores)
            held[1] = dataclasses.replace(held[1], scores=moved)
    if real:
        admitted, *held = map(real.weighted, (admitted, *held))
    raw = score_questions(admitted, options)
    calibrated = score_questions(apply_to_rows(calibrator, admitted), options)
    found = {
        "calibrator": calibrator,
        "before": summarise(admitted, raw, options),
        "after": summarise(admitted, calibrated, options),
        "decisions": benefits.changes(raw, calibrated, threshold),
        "held_out": _held_out(held[0], held[1], options) if held else None,
        "rules": None,
    }
    if rules and held:
        found["rules"] = benefits.rule_benefits(calibrator, held[0], held[1], options.event)
    return found


def _held_out(raw: Predictions, calibrated: Predictions, options: AuditOptions) -> Figures:
    before, after = (
        summarise(rows, score_questions(rows, options), options, seed=0)
        for rows in (raw, calibrated)
    )
    worse = []
    if after["nll"] > before["nll"] + min(_NLL_RISE, _NLL_SHARE * before["nll"]):
        worse.append("nll")
    old, new = judged(before), judged(after)
    is_beyond_chance = new.get("intervals", {}).get("ece", [0])[0] > 0
    if new["ece"] > old["ece"] + _ECE_RISE and is_beyond_chance:
        worse.append("ece")
    return {"before": before, "after": after, "worse": worse}

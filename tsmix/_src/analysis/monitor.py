"""The numbers of `monitor`, and `adapt`."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from tsmix._src.analysis.audit import rows_by_group
from tsmix._src.analysis.held_out import at_most
from tsmix._src.analysis.shift import Shift, Verdict
from tsmix._src.calibrators.calibrator import (
    Calibrator,
    apply_to_rows,
    checked_scores,
    class_order,
    gathered_for,
    with_inputs_applied,
)
from tsmix._src.calibrators.deciding import decide_calibrated
from tsmix._src.calibrators.rates import as_rates, reference_probs, summary_of, with_rates
from tsmix._src.core import intake
from tsmix._src.core.formulas import soft_labels
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import Observations
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.decisions.rules import COSTS
from tsmix._src.metrics.figures import Figures

# Past so many new rows, the fitting rows' own noise is nearly all that is left.
_AMPLE_ROWS, _AMPLE_VALUES, _ROWS_A_PERIOD = 100_000, 2 * 10**7, 10_000
_SURELY = 1e-4
_ROWS_A_CLASS_TO_ADAPT = 4  # with fewer, estimated rates can do more harm than good
_LABELS_FOR_A_FIT, _LABELS_A_CLASS, _LABELS_OF_AN_EVENT = 500, 20, 50


def adapt(
    calibrator: Calibrator,
    logits: Scores | None = None,
    *,
    rates: Any = None,
    classes: Sequence[object] | None = None,
    features: Any = None,
    groups: Any = None,
) -> Calibrator:
    """A calibrator for new rates of the classes, which are known or are estimated without labels.

    It assumes that each class's rows look as they did. Costs follow the new rates.

    Args:
      calibrator: From `fit_calibrator`, `load_calibrator` or `adapt`.
      logits: The raw model's, of new rows. Unless they show that the rates have moved, the
        calibrator comes back as it is.
      rates: In place of `logits`: a share for each class, or a dict of some by name. The other
        classes then share the rest as they did.
      classes, features, groups: Those of `logits`, as for `apply_calibrator`.

    Returns:
      The `Calibrator`.

    Raises:
      ValueError: If the scores have clearly moved in a way that no rates explain, or if the
        calibrator has no summary of its fitting rows, or had under four of them a class.

    Warns:
      UserWarning: If it drops sets or abstention, whose promises held at the old rates.

    Example:
      >>> import numpy as np, tsmix
      >>> calibrator = tsmix.fit_calibrator([[0.0, 0.0]] * 1000, [0, 1] * 500)
      >>> adapted = tsmix.adapt(calibrator, rates={1: 0.1})
      >>> round(float(np.exp(tsmix.apply_calibrator(adapted, [0.0, 0.0]))[1]), 3)
      0.1
    """
    summary, noise = summary_of(calibrator), 0.0
    if (logits is None) == (rates is None):
        raise ValueError("give the `logits` of new rows, or else their known `rates`")
    if rates is None:
        given = gathered_for(calibrator, logits, classes=classes, features=features, groups=groups)
        plain, given = with_inputs_applied(calibrator, given)
        shift = _Period(plain, _unlabelled(plain, given), None, 1).shift
        if shift.is_beyond_rates(_SURELY):
            raise ValueError(
                "the scores have moved in a way that no class rates explain; label about "
                f"{labels_needed(summary.current):,} new rows, and fit again"
            )
        if not (shift.have_rates_moved() or shift.verdict() == "rates_moved"):
            return calibrator
        fewest = _ROWS_A_CLASS_TO_ADAPT * len(summary.rates)
        if summary.counts.sum() < fewest - 1:
            raise ValueError(
                "the rates have moved, but so few fitting rows cannot say how far; fit the "
                f"calibrator to at least {fewest:,}, or give the known `rates`"
            )
        rates, noise = shift.rates, 1 / shift.count
    adapted = with_rates(calibrator, as_rates(rates, _names(calibrator), summary.current), noise)
    if calibrator.rules and calibrator.rules.has_promise:
        warnings.warn(
            "The sets and the abstention are dropped, since their promises held at the old rates. "
            "To keep them, fit again with `rates`.",
            stacklevel=2,
        )
    return adapted


def find_shift(calibrator: Calibrator, given: Predictions, by: Any) -> Figures:
    """For a caller's rows, of which some may have labels. Its sentence is left out."""
    summary = summary_of(calibrator)
    if calibrator.inputs and calibrator.inputs.groups:  # which are not periods
        calibrator, given = with_inputs_applied(calibrator, given)
        given = dataclasses.replace(given, groups=None)
    calibrator, given = with_inputs_applied(calibrator, intake.gathered(given, groups=by))
    rows, labelled = _unlabelled(calibrator, given), _labelled(calibrator, given)
    periods = _periods(rows)
    found = _Period(calibrator, rows, labelled, 1).figures(1 + len(periods))
    found["fitted_rates"] = dict(zip(_names(calibrator), summary.current.tolist(), strict=True))
    found["labels_needed"] = labels_needed(summary.current)
    if not periods:
        return found
    found["groups"] = {}
    for name, chosen in periods.items():
        known = labelled and labelled.take(labelled.groups == rows.groups[chosen[0]])
        period = _Period(calibrator, rows.take(chosen), known, len(periods))
        found["groups"][name] = period.figures(1 + len(periods))
    verdicts = [figures["verdict"] for figures in (found, *found["groups"].values())]
    return found | {"verdict": max(verdicts, key=get_args(Verdict).index)}


def labels_needed(rates: np.ndarray) -> int:
    """About as many as a new fit needs, to two digits."""
    needed: float = max(_LABELS_FOR_A_FIT, _LABELS_A_CLASS * len(rates))
    if len(rates) == 2:
        needed = max(needed, _LABELS_OF_AN_EVENT / max(rates.min(), 1e-5))
    return int(float(f"{needed:.2g}"))


class _Period:
    """A sample of some new rows that is ample, as one of so many."""

    def __init__(
        self, calibrator: Calibrator, rows: Predictions, labelled: Predictions | None, periods: int
    ) -> None:
        self._calibrator, self._count, self._labelled = calibrator, len(rows.scores), labelled
        summary = summary_of(calibrator)
        most = max(_AMPLE_ROWS // periods, _ROWS_A_PERIOD, 2 * int(summary.counts.sum()))
        self._most = min(most, max(_AMPLE_VALUES // rows.num_classes, 100))
        rows = at_most(rows, self._most, np.random.default_rng(0))
        self._calibrated = apply_to_rows(calibrator, rows)
        self._probs = reference_probs(calibrator, self._calibrated.scores)
        weights, _ = Observations.of(rows).worth(self._probs.max(1), self._probs[:, -1])
        self.shift = Shift(summary, self._probs, weights)

    def figures(self, looks: int) -> Figures:
        shift, names = self.shift, _names(self._calibrator)
        verdict, ends = shift.verdict(looks), np.transpose(shift.intervals).tolist()
        # Unless the rates have moved, the calibrator's own probabilities say what to expect.
        rates = shift.rates if verdict == "rates_moved" else summary_of(self._calibrator).current
        expected = self._outcomes(self._calibrated, shift.probs_at(rates))
        found = {
            "verdict": verdict,
            "n": self._count,
            "rates": dict(zip(names, shift.rates.tolist(), strict=True)),
            "intervals": dict(zip(names, ends, strict=True)),
            "expected": expected,
            "actual": None,
        }
        if self._labelled is not None and len(self._labelled.scores):
            rows = at_most(self._labelled, self._most, np.random.default_rng(0))
            labels = soft_labels(rows.labels, rows.num_classes, np.float32)
            real = np.average(labels, axis=0, weights=rows.weights).tolist()
            actual = {"n": len(labels), "rates": dict(zip(names, real, strict=True))}
            are_the_same = len(self._labelled.scores) == self._count
            calibrated = self._calibrated if are_the_same else apply_to_rows(self._calibrator, rows)
            found["actual"] = self._outcomes(calibrated, labels) | actual
        return found

    def _outcomes(self, calibrated: Predictions, labels: np.ndarray) -> Figures:
        """Of the calibrator's decisions, where each row's class is drawn from its soft label."""
        decided = decide_calibrated(self._calibrator, calibrated)
        weights, right = Observations.of(calibrated).weights, NUMPY.pick(labels, decided.predicted)

        def mean(values: np.ndarray, among: Any = 1) -> float | None:
            total = (weights * among).sum()
            return float((weights * among) @ values / total) if total else None

        found = dict.fromkeys(("accuracy", "answered", "error", "coverage", "cost"))
        found["accuracy"] = mean(right)
        if decided.answered is not None:
            found["answered"] = mean(decided.answered)
            found["error"] = mean(1 - right, decided.answered)
        if decided.sets is not None:
            found["coverage"] = mean((labels * decided.sets).sum(1))
        if decided.action is not None:
            costs = labels @ self._calibrator.params[COSTS]
            found["cost"] = mean(NUMPY.pick(costs, decided.action))
        return found


def _unlabelled(calibrator: Calibrator, given: Predictions) -> Predictions:
    """Every row, admitted, with a label that only stands in."""
    stand_in = np.zeros(checked_scores(calibrator, given).shape[:-1], np.int32)
    return _admitted(calibrator, dataclasses.replace(given, labels=stand_in))


def _labelled(calibrator: Calibrator, given: Predictions) -> Predictions | None:
    """A row without a label has -1, or a soft label of zeros."""
    if given.labels is None:
        return None
    shape = checked_scores(calibrator, given).shape
    labels = np.asarray(intake.as_labels(given.labels, shape, "logits"))
    kept = labels.any(-1) if labels.shape == shape else labels != -1
    for flags in (given.mask, given.weights):
        kept = kept if flags is None else kept & (np.asarray(flags) > 0)
    return _admitted(calibrator, dataclasses.replace(given, mask=kept)) if kept.any() else None


def _admitted(calibrator: Calibrator, given: Predictions) -> Predictions:
    rows = intake.admit(given, None, ("logits", "probs"))
    rows = intake.reordered(rows, class_order(calibrator, rows.classes))
    return dataclasses.replace(rows, classes=calibrator.classes)


def _periods(rows: Predictions) -> dict[str, np.ndarray]:
    """Each group's rows. Names that begin with a number are sorted, and others are as they come."""
    if rows.groups is None:
        return {}
    members = rows_by_group(rows)
    if all(re.match(r"\d{4}|\d+$", name) for name in members):
        order = {name: list(map(int, re.findall(r"\d{1,18}", name))) for name in members}
    else:
        order = {name: [own[0]] for name, own in members.items()}
    return {name: members[name] for name in sorted(members, key=order.__getitem__)}


def _names(calibrator: Calibrator) -> tuple[str, ...]:
    return calibrator.classes or tuple(map(str, range(calibrator.num_classes or 0)))

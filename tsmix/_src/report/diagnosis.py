"""A diagnosis in sections, which the terminal and the page show in the same order."""

import re
from collections.abc import Sequence
from typing import Any

from tsmix._src.console.tables import Code, Part, Table
from tsmix._src.diagnosis.held_out import BASELINE, RAW, label
from tsmix._src.diagnosis.result import Diagnosis
from tsmix._src.metrics.intervals import Interval
from tsmix._src.report import parts
from tsmix._src.report.output import figure, mode_name, signed
from tsmix._src.status import FitStatus, status_name

HEADLINES = {
    "calibrated": "The model is calibrated as it is",
    "temperature_suffices": "Temperature scaling is enough",
    "needs_richer_calibrator": "Temperature scaling is not enough",
    "uninformative": "These predictions are no better than class frequencies",
    "too_few_rows": "There are too few rows to tell",
}


def sections(
    result: Diagnosis, steps: Sequence[str], notes: Sequence[str] = ()
) -> dict[str, list[Part]]:
    """All that follows the verdict. `steps` fit and apply its calibrator."""
    before, after = result.before or {}, result.after
    found: dict[str, list[Part]] = {}
    if result.method is not None:
        found["steps"] = [f"To fit {label(result.method)}, and to apply it:", Code(steps)]
    if result.candidates:
        found["candidates"] = _candidates(result, mode_name(before, result.mode))
    if result.decisions is not None:
        is_event = "event" in before or "labels" in before
        found["decisions"] = parts.decision_parts(result.decisions, is_event)
    if result.positive_class is not None:
        models = {"Raw": before} | ({"Calibrated": after} if after else {})
        found["event"] = parts.event_parts(result.classes[result.positive_class], models)
    if "labels" in before:
        found["labels"] = parts.label_parts(before, after)
    if result.confusions:
        found["mistakes"] = _mistakes(result)
    if "groups" in before:
        found["groups"] = parts.group_parts(before, after)
    status = FitStatus(int(result.fit.status))
    found["notes"] = [
        f"The temperature is {float(result.fit.temperature):.5g}. {status.message}",
        *notes,
    ]
    return found


def candidate_name(method: str) -> str:
    return re.sub("^(the|an?) ", "", label(method)).capitalize()


def _candidates(result: Diagnosis, mode: str) -> list[Part]:
    chosen = RAW if result.verdict == "calibrated" else result.method
    rows = [
        [
            "> " * (name == chosen) + candidate_name(name) + " *" * (not found.converged),
            *map(figure, (found.accuracy, found.nll, found.brier, found.ece)),
            "" if name == BASELINE else signed(list(vars(found.gain).values())),
        ]
        for name, found in result.candidates.items()
    ]
    header = "", "Accuracy", "NLL", "Brier", "ECE", "NLL gain over temperature"
    marked = None if chosen is None else list(result.candidates).index(chosen)
    bins = len(result.candidates[RAW].bins.count)
    return [
        Table(f"Scores on {result.n:,} held-out rows", header, rows, marked),
        "> is recommended: the simplest that no other clearly beats. " * (chosen is not None)
        + f"Intervals are paired, at 95%. ECE is {mode}, in {bins} equal-width bins."
        + " * A fit found no finite optimum."
        * any(not x.converged for x in result.candidates.values()),
    ]


def _mistakes(result: Diagnosis) -> list[Part]:
    rows = [
        [
            *(parts.short(result.classes[x]) for x in (pair.predicted, pair.actual)),
            f"{pair.count:,.0f}",
            f"{pair.observed:.3f}",
            f"{pair.forecast:.3f}",
            signed(list(vars(pair.gap).values()), 3),
        ]
        for pair in result.confusions
    ]
    header = "Predicted", "Actual", "Rows", "Observed", "Forecast", "Left wrong"
    return [
        Table("The most frequent mistakes, and what one temperature leaves wrong", header, rows),
        "Of the rows predicted as the first class, Observed is the share that belong to the "
        "second, and Forecast is the mean probability that temperature scaling gives the second.",
    ]


def diagnosis_facts(result: Diagnosis) -> dict[str, Any]:
    def plain(record: Any) -> dict[str, Any]:
        return {
            key: {k: float(v) for k, v in vars(value).items()}
            if isinstance(value, Interval)
            else value
            for key, value in vars(record).items()
            if key != "bins"
        }

    classes = result.classes
    return {
        "summary": result.summary,
        "verdict": result.verdict,
        "reason": result.reason,
        "method": result.method,
        "temperature": float(result.fit.temperature),
        "status": status_name(result.fit.status),
        "held_out_rows": result.n,
        "candidates": {name: plain(found) for name, found in result.candidates.items()},
        "confusions": [
            plain(pair) | {"predicted": classes[pair.predicted], "actual": classes[pair.actual]}
            for pair in result.confusions
        ],
        "overlaps": [[classes[x] for x in pair] for pair in result.overlaps],
        "calibrated": result.after,
        "decisions": result.decisions,
    }

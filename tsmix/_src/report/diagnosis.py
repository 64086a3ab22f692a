"""`diagnose`, and a diagnosis in words: its sentences, and the sections that follow them."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tsmix._src.analysis.audit import AuditOptions, EventMode
from tsmix._src.analysis.benefits import require_threshold
from tsmix._src.analysis.diagnose import Diagnosis, find_diagnosis
from tsmix._src.analysis.held_out import BASELINE, RAW
from tsmix._src.analysis.verdict import MIN_MISTAKES, MIN_ROWS, Gain, Grounds
from tsmix._src.console.tables import Code, Part, Table
from tsmix._src.core import arguments, intake
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.status import FitStatus, status_name
from tsmix._src.metrics.figures import Figures
from tsmix._src.metrics.intervals import Interval
from tsmix._src.report import parts
from tsmix._src.report.words import counted, figure, label, listing, percent, short, signed

_NAMED_PAIRS, _MOST_CLASSES = 3, 12
_SHARES_SHOWN = 0.5, 0.8, 0.9, 1.0
# What each method mends, and the simpler methods whose gain is not counted as its own.
_CAUSES = {
    "temperature_bias": ("classes that are forecast too often or too seldom", [BASELINE]),
    "curve": ("small probabilities that are wrong in another way than large ones", [BASELINE]),
    "overlap": ("classes that overlap", [BASELINE]),
    "vector": ("classes that are miscalibrated each in its own way", ["temperature_bias"]),
    "matrix": ("classes whose scores say something of each other", ["vector", "curve", "overlap"]),
    "isotonic": ("probabilities that bend in no simple way", ["matrix", "curve", "overlap"]),
}


def diagnose(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cases: Any = None,
    counts: bool = False,
    test_logits: Scores | None = None,
    test_labels: ArrayLike | None = None,
    test_mask: ArrayLike | None = None,
    test_weights: ArrayLike | None = None,
    test_cases: Any = None,
    groups: Any = None,
    features: Any = None,
    member_axis: int | None = None,
    multilabel: bool = False,
    positive_class: int | None = None,
    classes: Sequence[object] | None = None,
    mode: EventMode = "top_label",
    threshold: float | None = None,
    min_gain: float = 0.01,
    num_bins: int = 15,
    seed: int = 0,
    on_progress: Callable[[float], None] | None = None,
) -> Diagnosis:
    """Compares the raw model, every calibrator and the class frequencies on held-out rows.

    It runs on the host, in NumPy. Of a large input it takes a random 50,000 rows: more
    below 40 classes, and fewer above 1,000. With under two rows a class, as for a language model,
    it tries only the calibrators that have no parameters per class.

    Args:
      logits, labels, mask, weights, cases, counts: As for `fit_calibrator`, of rows that the model
        was not trained on.
      test_logits: Rows to score on. Without them, five-fold cross-validation is used; with
        over ten million logits in 25,000 rows or more, only its first two folds.
      test_labels, test_mask, test_weights, test_cases: Theirs.
      groups: The group of each row that is scored: of the test rows, if there are any.
      features, member_axis: As for `fit_calibrator`. The result says what each gains, as it does
        for `groups`. The other figures are for the members' mean.
      multilabel, positive_class, classes, mode: As for `audit`.
      threshold: The probability at which predictions are acted on. By default it is 0.5 for an
        event or a label, and 0.9 for the predicted class.
      min_gain: The fall in NLL that matters, in nats; or 5% of the NLL, if that is less.
      num_bins: For the ECE and the diagrams, which do not affect the verdict.
      seed: For the folds.
      on_progress: Called with the share of the work that is done.

    Returns:
      The verdict, with the scores behind it.

    Raises:
      ValueError: For a bad value or no example, in either set of rows.

    Example:
      >>> import tsmix
      >>> tsmix.diagnose([[2.0, 0.0], [0.0, 1.0]], [0, 0]).verdict
      'too_few_rows'
    """
    min_gain = float(arguments.positive_scalar("min_gain", min_gain))
    seed = arguments.require_int("seed", seed, 0)
    require_threshold(threshold)
    of_test: Any = {"mask": test_mask, "weights": test_weights, "cases": test_cases}
    if test_logits is None:
        lacks_half = any(x is not None for x in (test_labels, *of_test.values()))
    else:
        lacks_half = intake.gathered(test_logits, labels=test_labels).labels is None
    if lacks_half:
        raise ValueError("test_logits and test_labels must be given together")

    def admit(logits: Scores, labels: ArrayLike | None, **known: Any) -> Predictions:
        given = intake.gathered(logits, multilabel=multilabel, **known)
        given = given if member_axis is None else intake.with_members(given, member_axis)
        return intake.admit(given, labels, ("logits", "probs"))

    of_rows: Any = {"mask": mask, "weights": weights, "cases": cases, "counts": counts}
    of_rows |= {"features": features, "positive_class": positive_class, "classes": classes}
    if test_logits is None:
        rows, test = admit(logits, labels, groups=groups, **of_rows), None
    else:
        rows = admit(logits, labels, **of_rows)
        of_test |= {"groups": groups, "counts": counts and test_weights is not None}
        try:
            test = intake.in_order_of(rows, admit(test_logits, test_labels, **of_test))
        except ValueError as error:
            raise ValueError(f"in the test rows, {error}") from None
    options, on_progress = AuditOptions.of(rows, mode, num_bins), on_progress or (lambda _: None)
    found = find_diagnosis(rows, test, options, threshold, min_gain, seed, on_progress)
    return dataclasses.replace(found, summary=_summary(found), reason=" ".join(_reasons(found)))


def diagnosis_report(
    result: Diagnosis, steps: Sequence[str], notes: Sequence[str] = ()
) -> list[Part]:
    details = [part for section in sections(result, steps, notes).values() for part in section]
    return [result.summary, f"Verdict: {result.verdict}. {result.reason}", *details]


def sections(
    result: Diagnosis, steps: Sequence[str], notes: Sequence[str] = ()
) -> dict[str, list[Part]]:
    """All that follows the verdict. `steps` fit and apply its calibrator."""
    before, after = result.before or {}, result.after
    found: dict[str, list[Part]] = {}
    if result.candidates:
        found["candidates"] = _candidates(result, parts.judged_mode(before, result.mode))
    if result.method is not None:  # after the scores, since the flags may name a thousand classes
        found["steps"] = [f"To fit {label(result.method)}, and to apply it:", Code(steps)]
    if result.decisions is not None:
        is_event = "event" in before or "labels" in before
        found["decisions"] = parts.decision_parts(result.decisions, is_event)
    if result.positive_class is not None:
        models = {"Raw": before} | ({"Calibrated": after} if after else {})
        found["event"] = parts.event_parts(result.classes[result.positive_class], models)
    if "labels" in before:
        found["labels"] = parts.label_parts(before, after)
    if result.uses is not None and result.candidates:
        found["uses"] = _uses(result.uses, len(result.classes) == 2)
    if result.by_class is not None and result.candidates:
        found["classes"] = _classes(result.by_class, after is not None)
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
        "uses": result.uses,
        "by_class": result.by_class,
        "inputs": {name: vars(gain) for name, gain in result.inputs.items()},
    }


def _summary(result: Diagnosis) -> str:
    assert result.claim is not None and result.before is not None
    says, observed = percent(result.claim["says"]), percent(result.claim["observed"])
    if "labels" in result.before:
        return f"When this model gives a label {says}, the label applies {observed} of the time."
    if result.positive_class is None:
        return f"When this model says {says}, it is right {observed} of the time."
    name = result.classes[result.positive_class]
    name = f"class {name}" if name.isdigit() else f"'{short(name)}'"
    return f"When this model says {says} for {name}, that happens {observed} of the time."


def _reasons(result: Diagnosis) -> list[str]:
    assert result.grounds is not None and result.before is not None
    reasons = [_reason(result.grounds)]
    if result.candidates and "vector" not in result.candidates:
        reasons.append("With under two rows a class, no calibrator with terms per class was tried.")
    if result.verdict == "needs_richer_calibrator" and "labels" not in result.before:
        reasons += _largest_cause(result)
    if "groups" in result.before:
        reasons.append(_group_sentence(result))
    return reasons + [_input_sentence(name, gain) for name, gain in result.inputs.items()]


def _largest_cause(result: Diagnosis) -> list[str]:
    nll = {name: candidate.nll for name, candidate in result.candidates.items()}
    gains = {
        method: min(nll[x] for x in simpler) - nll[method]
        for method, (_, simpler) in _CAUSES.items()
        if method in nll
    }
    method = max(gains, key=gains.__getitem__)
    # Noise, or a temperature's infinite loss, says nothing of the cause.
    if not (np.isfinite(list(gains.values())).all() and result.candidates[method].gain.low > 0):
        return []
    cause, _ = _CAUSES[method]
    said = [f"The largest cause is {cause}: {gains[method]:.3f} nats, which {label(method)} mends."]
    if method == "overlap" and result.overlaps:
        names = list(map(short, result.classes))
        pairs = [f"{names[a]} and {names[b]}" for a, b in result.overlaps[:_NAMED_PAIRS]]
        if result.overlaps[_NAMED_PAIRS:]:
            pairs.append(counted(len(result.overlaps) - _NAMED_PAIRS, "more pair"))
        said.append(
            f"These classes overlap more than a temperature can express: {'; '.join(pairs)}."
        )
    return said


def _input_sentence(name: str, gain: Interval) -> str:
    what = {"features": "The features", "groups": "Terms for each group"}
    what["members"] = "Weights for the members, in place of their mean,"
    if not gain.low > 0:
        return f"{what[name]} show no gain."
    return (
        f"{what[name]} gain {gain.estimate:.3f} nats ({gain.low:.3f} to {gain.high:.3f}) over "
        "auto alone; give them to the fit."
    )


def _reason(grounds: Grounds) -> str:
    verdict, _, gain, richer_threshold, rows, mistakes = grounds
    if gain is None and round(rows) < MIN_ROWS:
        return f"{rows:,.0f} independent rows cannot tell calibrators apart; it takes {MIN_ROWS}."
    if gain is None:
        return (
            f"A calibrator learns from mistakes, and {rows:,.0f} rows hold {mistakes:.0f}; it "
            f"takes {MIN_MISTAKES}. If the model was trained on these rows, use held-out ones."
        )
    rest = f"No richer calibrator adds the {richer_threshold:.3f} nats that would matter."
    beats = _beats(gain)
    opening = beats[0].upper() + beats[1:]
    return {
        "too_few_rows": f"{opening}, but on so few rows that may be chance.",
        "uninformative": (
            f"No calibrator beats class frequencies by the {gain.threshold:.3f} nats that would "
            "matter, so calibration can only erase these predictions. Retrain the model, for "
            "instance with Mixup."
        ),
        "needs_richer_calibrator": f"One temperature is not enough: {beats}.",
        "temperature_suffices": f"{opening}. {rest}",
        "calibrated": f"A temperature moves the held-out NLL by only {-gain.estimate:+.3f}. {rest}",
    }[verdict]


def _beats(gain: Gain) -> str:
    rival, baseline = label(gain.rival), label(gain.baseline)
    if np.isinf(gain.estimate):
        return f"{baseline} gives some true classes probability 0, and {rival} does not"
    return f"{rival} beats {baseline} by {gain.estimate:.3f} nats of held-out NLL"


def _group_sentence(result: Diagnosis) -> str:
    assert result.before is not None
    groups = (result.after or result.before)["groups"]
    when = "After that calibrator" if result.after else "As the model is"
    bad = [name for name, figures in groups.items() if figures["miscalibrated"]]
    if bad:
        these = "these groups are" if bad[1:] else "this group is"
        state = "still badly calibrated" if result.after else "badly calibrated"
        return f"{when}, {these} {state}: {listing(bad)}."
    if all(figures["too_small"] for figures in groups.values()):
        return "Every group is too small to judge."
    return f"{when}, no group is shown to be badly calibrated."


def _candidates(result: Diagnosis, mode: str) -> list[Part]:
    chosen = RAW if result.verdict == "calibrated" else result.method

    def line(name: str) -> list[str]:
        found = result.candidates[name]
        title = f"> {candidate_name(name)}" if name == chosen else candidate_name(name)
        ece = found.ece if found.event_ece is None else found.event_ece
        scores = map(figure, (found.accuracy, found.nll, found.brier, ece))
        return [
            title if found.converged else f"{title} *",
            *scores,
            "" if name == BASELINE else signed(found.gain),
        ]

    header = "", "Accuracy", "NLL", "Brier", "ECE", "NLL gain over temperature"
    marked = None if chosen is None else list(result.candidates).index(chosen)
    bins = len(result.candidates[RAW].bins.count)
    notes = [f"Intervals are paired, at 95%. ECE is {mode}, in {bins} equal-width bins."]
    if chosen is not None:
        notes.insert(0, "> is recommended: the simplest that no other clearly beats.")
    if not all(found.converged for found in result.candidates.values()):
        notes.append("* A fit found no finite optimum.")
    lines = list(map(line, result.candidates))
    return [Table(f"Scores on {result.n:,} held-out rows", header, lines, marked), " ".join(notes)]


def _uses(uses: Mapping[str, Figures], is_binary: bool) -> list[Part]:
    columns = [_use_cells(figures, is_binary) for figures in uses.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return [
        Table("Abstaining, and sets of classes", ["", *map(str.capitalize, uses)], rows),
        "To answer only the surest rows with a promise, give tsmix fit --max-error. For sets, "
        "give it --coverage.",
    ]


def _use_cells(figures: Figures, is_binary: bool) -> dict[str, str]:
    curve = figures["risk_coverage"]
    errors = dict(zip(curve["answered"], curve["error"], strict=True))
    cells = {f"Wrong, of the surest {x:.0%}": percent(errors[x]) for x in _SHARES_SHOWN}
    for coverage, size in figures["set_sizes"].items():
        cells[f"Mean size of a {float(coverage):.0%} set"] = figure(size, 2)
    if "auc" in figures:
        whose = "" if is_binary else "The event's "
        cells[f"{whose}AUC"] = figure(figures["auc"])
        cells[f"{whose}average precision".capitalize()] = figure(figures["average_precision"])
    return cells


def _classes(classes: Mapping[str, Figures], is_calibrated: bool) -> list[Part]:
    keys = "rate", "mean_forecast", "recall", "precision"
    worst = sorted(classes, key=lambda name: classes[name]["recall"])[:_MOST_CLASSES]
    rows = [[short(name), *(percent(classes[name][key]) for key in keys)] for name in worst]
    title = f"Each class{' after calibration' if is_calibrated else ''}, the lowest recall first"
    table = Table(title, ("Class", "Rate", "Forecast", "Recall", "Precision"), rows)
    return [table, *parts.rest_note(_MOST_CLASSES, len(classes), "classes")]


def _mistakes(result: Diagnosis) -> list[Part]:
    rows = [
        [
            *(short(result.classes[x]) for x in (pair.predicted, pair.actual)),
            f"{pair.count:,.0f}",
            f"{pair.observed:.3f}",
            f"{pair.forecast:.3f}",
            signed(pair.gap, 3),
        ]
        for pair in result.confusions
    ]
    header = "Predicted", "Actual", "Rows", "Observed", "Forecast", "Left wrong"
    return [
        Table("The most frequent mistakes, and what one temperature leaves wrong", header, rows),
        "Of the rows predicted as the first class, Observed is the share that belong to the "
        "second, and Forecast is the mean probability that temperature scaling gives the second.",
    ]

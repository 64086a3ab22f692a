"""What `tsmix fit` says."""

from typing import Any

from tsmix._src.analysis.audit import judged
from tsmix._src.calibrators.calibrator import Calibrator
from tsmix._src.calibrators.fitting import class_notes
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.terms.inputs import Inputs
from tsmix._src.console.tables import Part
from tsmix._src.core.status import FitStatus, status_name
from tsmix._src.decisions.abstention import CONFIDENCE
from tsmix._src.metrics.figures import Figures
from tsmix._src.report.parts import before_and_after, decision_parts
from tsmix._src.report.words import counted, figure, percent, short

_RISES = {"nll": "NLL", "ece": "ECE"}
_MOST_ACTIONS = 6


def fit_report(
    found: dict[str, Any], reading: str, mode: str, num_bins: int, out: str
) -> list[Part]:
    """For what `try_calibrator` found. A fit that did harm says so first."""
    calibrator, held_out = found["calibrator"], found["held_out"]
    report: list[Part] = [reading]
    if held_out and held_out["worse"]:
        report.insert(0, _harm(held_out, calibrator.method))
    title = "On the fitted rows, which flatter a calibrator"
    if calibrator.rules and calibrator.rules.has_promise:
        title = "On all the rows"
    report += before_and_after(title, found["before"], found["after"], mode, num_bins)
    if held_out:
        before, after = (figure(held_out[stage]["nll"]) for stage in ("before", "after"))
        report.append(
            f"On {held_out['after']['n']:,} held-out rows, the NLL goes from {before} to {after}."
        )
    event = found["before"].get("event", {}).get("class")
    if found["rules"]:
        report += _rules(found["rules"], event, calibrator.multilabel)
    else:
        report += decision_parts(found["decisions"], event is not None or calibrator.multilabel)
    ending = f"{_outcome(calibrator)}. {calibrator_facts(calibrator)['message']} Saved to {out}."
    return [*report, *class_notes(calibrator), ending]


def calibrator_facts(calibrator: Calibrator) -> dict[str, object]:
    status, temperature = FitStatus(int(calibrator.status)), calibrator.params.get("temperature")
    message = status.message
    if status == FitStatus.AT_ZERO and temperature is None:
        message = (
            "This calibrator can separate the rows' classes, which would make the model infinitely "
            "sure. The predictions are left as they are; use more rows."
        )
    return {
        "method": calibrator.method,
        "temperature": None if temperature is None else float(temperature),
        "blend": calibrator.blend,
        "status": status_name(status),
        "message": message,
        "unseen": [
            calibrator.classes[x] if calibrator.classes else str(x) for x in calibrator.unseen
        ],
    }


def _harm(held_out: Figures, method: str) -> str:
    def rise(key: str) -> str:
        before, after = held_out["before"], held_out["after"]
        if key == "ece":
            before, after = judged(before), judged(after)
        return f"the {_RISES[key]} rises from {figure(before[key])} to {figure(after[key])}"

    rises = " and ".join(map(rise, held_out["worse"]))
    remedy = (
        "Keep the model as it is, or fit more rows." if method == "auto" else "Try --method auto."
    )
    return f"This calibrator makes held-out rows worse: {rises}. {remedy}"


def _outcome(calibrator: Calibrator) -> str:
    method = find_method(calibrator.method)
    outcome = f"Fitted {method.label}"
    if "temperature" in calibrator.params:
        outcome += f": T = {float(calibrator.params['temperature']):.5g}"
    if method.blend is not None:
        shares = (f"{share:.0%} {name}" for name, share in calibrator.blend.items())
        outcome += f": {', '.join(shares)}"
    if calibrator.multilabel and method.is_plain:
        outcome += ", for all labels (--method auto gives each its own terms)"
    inputs = calibrator.inputs or Inputs()
    counts = {
        "feature": inputs.num_features,
        "group": len(inputs.groups),
        "member": inputs.num_members,
    }
    needed = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    return f"{outcome}. It takes {needed}, also when it is applied" if needed else outcome


def _rules(found: Figures, event: str | None, multilabel: bool) -> list[Part]:
    """For the `rules` of `try_calibrator`."""
    report: list[Part] = [f"What the rules buy, on {found['held_out_rows']:,} held-out rows:"]
    if found["sets"]:
        report += _sets(found["sets"], multilabel)
    if found["answers"]:
        report.append(_answers(found["answers"]))
    if found["costs"]:
        report.append(_costs(found["costs"], event))
    if found["sets"] or found["answers"]:
        report.append(
            "Those rows set the thresholds, and the others fitted the calibrator. Every promise "
            "assumes that new rows are like these."
        )
    return report


def _sets(sets: Figures, multilabel: bool) -> list[Part]:
    kind = "label" if multilabel else "class"
    held = "of the labels that apply" if multilabel else "of the true classes"
    within = f", within each {kind}" if sets["per_class"] else ""
    empty = "no label is likely enough"
    if not multilabel:
        empty = "no class is likely enough. It counts as a miss, so treat that row as unknown"
    return [
        f"Sets hold at least {100 * sets['level']:g}% {held} on average{within}. Their mean size "
        f"is {sets['mean_size']:.2f}. The worst {kind}, {short(sets['worst_class'])}, is covered "
        f"in {percent(sets['worst_coverage'])} of its {sets['worst_rows']:,} rows.",
        f"{percent(sets['empty'])} of the sets are empty. An empty set means that {empty}.",
    ]


def _answers(answers: Figures) -> str:
    return (
        f"With {CONFIDENCE:.0%} confidence, at most {100 * answers['max_error']:g}% of the answers "
        f"are wrong. It abstains under a confidence of {answers['min_confidence']:.4g}. "
        f"That answers {percent(answers['share'])} of the rows, and "
        f"{percent(answers['error'])} of those wrongly."
    )


def _costs(costs: Figures, event: str | None) -> str:
    commonest = sorted(costs["shares"].items(), key=lambda item: -item[1])[:_MOST_ACTIONS]
    shares = ", ".join(f"'{short(name)}' in {percent(share)}" for name, share in commonest if share)
    said = (
        f"The cost a row goes from {costs['before']:.4g} with the raw probabilities to "
        f"{costs['after']:.4g}. The action is {shares}."
    )
    if "thresholds" not in costs or event is None:
        return said
    names, starts = list(costs["thresholds"]), list(costs["thresholds"].values())
    if len(names) == 1:
        return f"{said} At these costs, '{short(names[0])}' is best at any probability."
    steps = [
        f"'{short(name)}' up to {end:.4g}" for name, end in zip(names, starts[1:], strict=False)
    ]
    return (
        f"{said} The threshold is on the calibrated probability of class {short(event)}: "
        f"{', '.join(steps)}, and '{short(names[-1])}' above that."
    )

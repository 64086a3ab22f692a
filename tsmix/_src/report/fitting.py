"""What `tsmix fit` says."""

from typing import Any

from tsmix._src.analysis.audit import judged
from tsmix._src.calibrators.calibrator import Calibrator
from tsmix._src.calibrators.fitting import class_notes
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.terms.inputs import Inputs
from tsmix._src.console.tables import Part
from tsmix._src.core.status import FitStatus, status_name
from tsmix._src.metrics.figures import Figures
from tsmix._src.report.deciding import rule_parts
from tsmix._src.report.parts import before_and_after, decision_parts
from tsmix._src.report.words import counted, figure

_RISES = {"nll": "NLL", "ece": "ECE"}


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
        report += rule_parts(found["rules"], event, calibrator.multilabel)
    else:
        report += decision_parts(found["decisions"], event is not None or calibrator.multilabel)
    report += class_notes(calibrator)
    return [
        *report,
        f"{_outcome(calibrator)}. {calibrator_facts(calibrator)['message']} Saved to {out}.",
    ]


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
        outcome += ": " + ", ".join(
            f"{share:.0%} {name}" for name, share in calibrator.blend.items()
        )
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

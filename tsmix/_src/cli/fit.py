"""`tsmix fit`."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from tsmix._src.audit.audit import score_questions, summarise
from tsmix._src.audit.decisions import acted_on, decisions
from tsmix._src.calibrators.calibrator import Calibrator, fit_calibrator
from tsmix._src.calibrators.methods import find_method
from tsmix._src.cli import files
from tsmix._src.cli.calibrate import calibrated
from tsmix._src.cli.measure import scope_of
from tsmix._src.console.tables import Report
from tsmix._src.io.calibrator_files import save_with_classes
from tsmix._src.io.predictions.source import naming
from tsmix._src.report.output import show
from tsmix._src.report.parts import before_and_after, decision_parts
from tsmix._src.status import FitStatus, status_name


def run(flags: argparse.Namespace) -> None:
    files.require_output(flags, "out")
    method = find_method(flags.method)
    data = files.read_labelled(
        flags.file, files.read_options(flags), allow_impossible=not method.needs_support
    )
    files.require_all_classes(flags.file, data)
    with naming(flags.file):
        scope = scope_of(data, flags)
        calibrator = fit_calibrator(
            *data.for_fitting(),
            method=method.name,
            weights=data.weights,
            num_bins=flags.bins,
            multilabel=data.multilabel,
        )
    raw = score_questions(data, scope)
    result = calibrated(calibrator, np.arange(data.scores.shape[1]), data)
    scored = score_questions(result, scope)
    before, after = (summarise(x, scope, data.multilabel, None) for x in (raw, scored))
    changes = decisions(acted_on(raw), acted_on(scored), scope.event is not None, flags.threshold)
    if flags.clip:
        params: Any = calibrator.params | {"clip": np.float32(flags.clip)}
        calibrator = dataclasses.replace(calibrator, params=params)
    save_with_classes(flags.out, calibrator, data.classes)

    facts = calibrator_facts(calibrator)
    outcome = f"Fitted {method.label}"
    if facts["temperature"] is not None:
        outcome += f": T = {facts['temperature']:.5g}"
    if method.blend is not None:
        outcome += ": " + ", ".join(f"{x:.0%} {name}" for name, x in calibrator.blend.items())
    if data.multilabel and not method.has_prior:
        outcome += ", for all labels (--method auto gives each its own terms)"
    title = "On the fitted rows, which flatter a calibrator; tsmix diagnose uses held-out ones"
    report: Report = [
        files.reading_note(flags.file, data),
        *before_and_after(title, before, after, scope),
        *decision_parts(changes, scope.event is not None),
        f"{outcome}. {facts['message']} Saved to {flags.out}.",
    ]
    facts |= {"before": before, "decisions": changes, "mode": scope.mode}
    show(flags, after | facts | files.reading_facts(data), report)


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
    }

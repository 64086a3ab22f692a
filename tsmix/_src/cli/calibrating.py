"""`tsmix fit`, `tsmix apply` and `tsmix export`."""

import argparse
import dataclasses

import numpy as np

import tsmix
from tsmix._src.cli import files
from tsmix._src.console.progress import stage
from tsmix._src.console.tables import Part, print_report
from tsmix._src.metrics.table import KEYS
from tsmix._src.report.fitting import calibrator_facts, fit_report
from tsmix._src.report.parts import before_and_after
from tsmix._src.report.reading import reading_facts, reading_note, rewriting_note
from tsmix._src.report.words import label


def fit(flags: argparse.Namespace) -> None:
    files.require_output(flags, "out", "a calibrator")
    is_plain = flags.method == "temperature"  # the others can raise a probability of 0
    rows = files.read(flags.file, flags, require_classes=True, require_support=is_plain)
    with files.naming(rows):
        found = tsmix.try_calibrator(
            rows, method=flags.method, threshold=flags.threshold, **files.scoring(flags)
        )
    calibrator, mode = found["calibrator"], files.mode(flags, rows)
    if flags.clip:
        params = calibrator.params | {"clip": np.float32(flags.clip)}
        calibrator = dataclasses.replace(calibrator, params=params)
    tsmix.save_calibrator(flags.out, calibrator)
    facts = {key: found[key] for key in ("before", "decisions", "held_out")} | {"mode": mode}
    facts = found["after"] | calibrator_facts(calibrator) | facts | reading_facts(rows)
    files.show(flags, facts, fit_report(found, reading_note(rows), mode, flags.bins, flags.out))


def apply(flags: argparse.Namespace) -> None:
    if flags.out != files.STANDARD_STREAM:
        files.require_output(flags, "out", None)
    elif flags.json:
        raise ValueError("--json and --out - would share standard output; write to a file")
    calibrator, options = tsmix.load_calibrator(flags.calibrator), files.read_options(flags)
    with stage("Calibrating") as progress:
        raw, rows = tsmix.rewrite_predictions(
            calibrator, flags.file, flags.out, on_progress=progress, **options
        )
    report: list[Part] = [reading_note(raw)]
    before, after = None, dict.fromkeys(KEYS) | {"n": len(rows.scores)}
    if rows.labels is not None:
        with files.naming(rows):
            before, after = (tsmix.audit(x, seed=None, **files.scoring(flags)) for x in (raw, rows))
        mode = files.mode(flags, rows)
        report += before_and_after("On these rows", before, after, mode, flags.bins)
    report.append(rewriting_note(rows, calibrator.method, flags.out))
    facts = calibrator_facts(calibrator) | {"before": before} | reading_facts(raw)
    files.show(flags, after | facts, report)


def export(flags: argparse.Namespace) -> None:
    from tsmix import serve

    files.require_output(flags, "out", "a calibrator in ONNX")
    calibrator = tsmix.load_calibrator(flags.calibrator)
    try:
        serve.export_onnx(calibrator, flags.out)
    except ModuleNotFoundError as error:
        raise ValueError(error) from error
    shape = f"float32 [batch, {calibrator.num_classes or 'classes'}]"
    written = f"Wrote {label(calibrator.method)} to {flags.out}"
    print_report([f"{written}: from logits to calibrated_logits, both {shape}."])

"""What each command does. Each imports its own report, so that none waits for the others'."""

import argparse
import contextlib
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tsmix
from tsmix._src.console.command import note, printable
from tsmix._src.console.progress import stage
from tsmix._src.console.tables import Part, Report, print_report
from tsmix._src.core.storage import strict_json
from tsmix._src.metrics.table import KEYS
from tsmix._src.report.reading import export_note, reading_facts, reading_note, rewriting_note

_JSON_FORMAT = 1
_INPUT_FLAGS = {"groups": "by", "features": "feature_columns"}
_STANDARD_STREAM = "-"
_FILE_FLAGS = ("calibrator", "file", "a", "b", "labels", "test", "test_labels", "costs", "onto")
_BEGINNINGS = {
    "a calibrator": rb'(?s)\s*\{(?=.*"format"\s*:)(?=.*"method"\s*:)(?=.*"num_classes"\s*:)',
    "an HTML page": rb"(?i)\s*<!doctype html",
    "a calibrator in ONNX": rb"(?s)\x08.\x12\x05tsmix",
}


def evaluate(flags: argparse.Namespace) -> int:
    from tsmix._src.report.evaluation import evaluation_report, failure_line, gate_note

    limits = dict(sorted(flags.fail_above or (), reverse=True))  # the strictest stays
    rows = _read(flags.file, flags, require_support=True)
    with _naming(rows):
        found = tsmix.audit(rows, fail_above=limits or None, seed=flags.seed, **_scoring(flags))
    mode = _mode(flags, rows)
    report = [reading_note(rows), *evaluation_report(found, rows, mode, flags.bins)]
    if limits:
        report.append(gate_note(found))
    _show(flags, found | {"mode": mode} | reading_facts(rows), report)
    for failure in found.get("failures", ()):
        note(printable(failure_line(failure)))
    return 1 if found.get("failures") else 0


def diagnose(flags: argparse.Namespace) -> None:
    from tsmix._src.report.diagnosis import diagnosis_facts, diagnosis_report

    _require_output(flags, "html", "an HTML page")
    if flags.test is None and flags.test_labels is not None:
        raise ValueError("--test-labels needs --test")
    if flags.test is not None and flags.members:
        raise ValueError("--test is one model's file; leave it out, to cross-validate several")
    by = flags.by if flags.test is None else None  # the groups are those of the scored rows
    rows = _read_members(flags, by=by)
    test, notes, facts = None, [reading_note(rows)], reading_facts(rows)
    if flags.test is not None:
        test = _read(flags.test, flags, require_classes=True, labels=flags.test_labels)
        notes.append(reading_note(test))
        facts["test"] = reading_facts(test)
    options = {"threshold": flags.threshold, "min_gain": flags.min_gain, **_scoring(flags)}
    with stage("Comparing calibrators") as progress, _naming(rows):
        result = tsmix.diagnose(
            rows, test_logits=test, seed=flags.seed, on_progress=progress, **options
        )
    if result.method not in (None, "temperature"):
        reason = f"{result.reason} Use --method {result.method}."
        result = dataclasses.replace(result, reason=reason)
    steps = _next_commands(flags, result) if result.method else []
    if flags.html is not None:
        tsmix.save_report(flags.html, result, title=rows.source.name, steps=steps, notes=notes)
    if flags.json:
        figures = tsmix.audit(test or rows, seed=flags.seed, **_scoring(flags))
        facts = figures | diagnosis_facts(result) | facts | {"commands": steps, "mode": result.mode}
    _show(flags, facts, diagnosis_report(result, steps, notes))


def compare(flags: argparse.Namespace) -> None:
    from tsmix._src.report.comparison import comparison_report

    a, b = (_read(path, flags) for path in (flags.a, flags.b))
    names = a.source.name, b.source.name
    pair = tsmix.pair_predictions(a, b, drop_missing=flags.drop_missing)
    options = {"method": flags.method, "min_gain": flags.min_gain, **_scoring(flags)}
    with stage("Calibrating both") as progress:
        found = tsmix.compare(*pair, names=names, seed=flags.seed, on_progress=progress, **options)
    matched_by = "id" if a.source.ids and b.source.ids else "position"
    report = [
        *comparison_report(found, names, a.labels.ndim > 1, flags.mode),
        *map(reading_note, (a, b)),
        f"Matched {found['n']:,} rows by {matched_by}.",
    ]
    readings = {"a": reading_facts(a), "b": reading_facts(b)}
    _show(flags, found | {"matched_by": matched_by, "mode": flags.mode} | readings, report)


def fit(flags: argparse.Namespace) -> None:
    from tsmix._src.report.fitting import calibrator_facts, fit_report

    _require_output(flags, "out", "a calibrator")
    rules = {name: getattr(flags, name) for name in ("coverage", "per_class", "max_error")}
    rules["costs"] = None if flags.costs is None else tsmix.read_costs(flags.costs)
    rules["rates"] = flags.rates and dict(flags.rates)
    is_plain = flags.method == "temperature"  # the others can raise a probability of 0
    rows = _read_members(flags, require_support=is_plain and not flags.members)
    with _naming(rows):
        found = tsmix.try_calibrator(
            rows, method=flags.method, threshold=flags.threshold, **rules, **_scoring(flags)
        )
    calibrator = found["calibrator"]
    if flags.clip:
        params = calibrator.params | {"clip": np.float32(flags.clip)}
        calibrator = dataclasses.replace(calibrator, params=params)
    tsmix.save_calibrator(flags.out, calibrator)
    mode = _mode(flags, rows)
    facts = found["after"] | calibrator_facts(calibrator)
    facts |= {key: found[key] for key in ("before", "decisions", "held_out", "rules")}
    facts |= {"mode": mode} | reading_facts(rows)
    _show(flags, facts, fit_report(found, reading_note(rows), mode, flags.bins, flags.out))


def apply(flags: argparse.Namespace) -> None:
    from tsmix._src.report.fitting import calibrator_facts
    from tsmix._src.report.parts import before_and_after

    if flags.out != _STANDARD_STREAM:
        _require_output(flags, "out", None)
    elif flags.json:
        raise ValueError("--json and --out - would share standard output; write to a file")
    calibrator = tsmix.load_calibrator(flags.calibrator)
    with stage("Calibrating") as progress:
        raw, rows = tsmix.rewrite_predictions(
            calibrator,
            flags.file,
            flags.out,
            members=flags.members,
            on_progress=progress,
            **_read_options(flags),
        )
    report: list[Part] = [reading_note(raw)]
    before, after = None, dict.fromkeys(KEYS) | {"n": len(rows.scores)}
    if rows.labels is not None:
        with _naming(rows):
            before, after = (tsmix.audit(x, seed=None, **_scoring(flags)) for x in (raw, rows))
        report += before_and_after("On these rows", before, after, _mode(flags, rows), flags.bins)
    report.append(rewriting_note(rows, calibrator.method, flags.out))
    facts = calibrator_facts(calibrator) | {"before": before} | reading_facts(raw)
    _show(flags, after | facts, report)


def monitor(flags: argparse.Namespace) -> int:
    from tsmix._src.report.monitoring import monitor_report, saving_note

    _require_output(flags, "out", "a calibrator")
    _require_output(flags, "html", "an HTML page")
    if flags.out is not None and flags.by is not None:
        raise ValueError("--out adapts to one period; give that period's rows alone, without --by")
    calibrator = tsmix.load_calibrator(flags.calibrator)
    rows, periods = _read_new(calibrator, flags)
    with _naming(rows):
        found = tsmix.monitor(calibrator, rows, by=periods)
    notes, is_saved = [reading_note(rows)], flags.out and found["verdict"] == "rates_moved"
    if is_saved:
        tsmix.save_calibrator(flags.out, tsmix.adapt(calibrator, rows))
    if flags.out is not None:
        notes.append(saving_note(flags.out, is_saved))
    if flags.html is not None:
        tsmix.save_report(flags.html, found, title=rows.source.name, notes=notes)
    facts = found | reading_facts(rows) | {"adapted": flags.out if is_saved else None}
    _show(flags, facts, [*monitor_report(found), *notes])
    return int(found["verdict"] != "unchanged")


def export(flags: argparse.Namespace) -> None:
    from tsmix.serve import export_onnx

    _require_output(flags, "out", "a calibrator in ONNX")
    calibrator = tsmix.load_calibrator(flags.calibrator)
    try:
        export_onnx(calibrator, flags.out, onto=flags.onto, opset=flags.opset)
    except ModuleNotFoundError as error:
        raise ValueError(error) from error
    print_report([export_note(calibrator, flags.out, flags.onto)])


def _require_output(flags: argparse.Namespace, flag: str, kind: str | None) -> None:
    """Refuses, before any work, an output that would be lost or would replace something else.

    `kind` is None for predictions, which come in too many forms to be told by how they begin.
    """
    if getattr(flags, flag) is None:
        return
    out = Path(getattr(flags, flag))
    if str(out) == _STANDARD_STREAM or (out.exists() and not out.is_file()):
        raise ValueError(f"--{flag} must name an ordinary file, not {out}")
    if not out.resolve().parent.is_dir():
        raise ValueError(f"--{flag} {out}: the folder {out.parent} does not exist")
    if not out.exists():
        return
    for path in _inputs(flags):
        with contextlib.suppress(OSError, AttributeError):  # a missing input is reported later
            source = os.fstat(sys.stdin.fileno()) if path == _STANDARD_STREAM else Path(path).stat()
            if os.path.samestat(source, out.stat()):
                raise ValueError(f"--{flag} {out} is also an input; choose another name")
    with out.open("rb") as file:
        start = file.read(2**16)
    found = next((name for name, pattern in _BEGINNINGS.items() if re.match(pattern, start)), None)
    if start and found != kind:
        what = found or f"not {kind}"
        raise ValueError(f"--{flag} {out} exists, and is {what}; choose another name, or remove it")


def _inputs(flags: argparse.Namespace) -> list[str]:
    paths = (getattr(flags, flag, None) for flag in _FILE_FLAGS)
    return [path for path in paths if path is not None] + getattr(flags, "members", [])


def _read_options(flags: argparse.Namespace) -> dict[str, Any]:
    if _inputs(flags).count(_STANDARD_STREAM) > 1:
        raise ValueError("only one file can be standard input")
    return {name: getattr(flags, name) for name in flags.reading}


def _read(path: str, flags: argparse.Namespace, **options: Any) -> tsmix.Predictions:
    options = _read_options(flags) | options
    with stage("Reading") as progress:
        return tsmix.read_predictions(path, on_progress=progress, require_labels=True, **options)


def _read_members(flags: argparse.Namespace, **options: Any) -> tsmix.Predictions:
    """FILE; with the other models' predictions as its members, if there are any."""
    rows = _read(flags.file, flags, require_classes=True, **options)
    if not flags.members:
        return rows
    of_members = _read_options(flags) | {"by": None, "feature_columns": None}
    others = [tsmix.read_predictions(path, **of_members) for path in flags.members]
    return tsmix.join_predictions([rows, *others], drop_missing=flags.drop_missing)


def _read_new(calibrator: tsmix.Calibrator, flags: argparse.Namespace) -> tuple[Any, Any]:
    """The rows; and their periods, unless those are their groups."""
    options, inputs = _read_options(flags), calibrator.inputs or tsmix.Inputs()
    with stage("Reading") as progress:
        rows = tsmix.read_new_predictions(calibrator, flags.file, on_progress=progress, **options)
    periods = None
    if inputs.groups and flags.by is not None:
        periods = np.array(rows.group_names, object)[rows.groups]
    if inputs.group_column is not None and flags.by not in (None, inputs.group_column):
        rows = tsmix.read_new_predictions(calibrator, flags.file, **options | {"by": None})
    alone = dataclasses.replace(calibrator, inputs=None)
    options |= {"by": None, "feature_columns": None}
    others = [tsmix.read_new_predictions(alone, path, **options) for path in flags.members]
    return tsmix.join_predictions([rows, *others]) if others else rows, periods


@contextlib.contextmanager
def _naming(rows: tsmix.Predictions) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{rows.source.name}: {error}") from error


def _scoring(flags: argparse.Namespace) -> dict[str, Any]:
    return {"mode": flags.mode, "num_bins": flags.bins}


def _mode(flags: argparse.Namespace, rows: tsmix.Predictions) -> str:
    return "positive_class" if rows.multilabel else flags.mode


def _show(flags: argparse.Namespace, facts: dict[str, Any], report: Report) -> None:
    if flags.json:
        bins = {"num_bins": flags.bins} if "bins" in flags else {}
        print(strict_json({"format": _JSON_FORMAT, **facts, **bins}))
    else:
        print_report(report, stderr=getattr(flags, "out", None) == _STANDARD_STREAM)


def _next_commands(flags: argparse.Namespace, result: tsmix.Diagnosis) -> list[str]:
    """They read the file with the flags that this command was given."""
    useful = {name for name, gain in result.inputs.items() if gain.low > 0}
    unused = {flag for name, flag in _INPUT_FLAGS.items() if name not in useful}
    reading = flags.parser.given(flags, {*flags.reading, "bins", "mode"} - unused)
    files = [f"./{x}" if re.match("-.", x) else x for x in (flags.file, *flags.members)]
    out = flags.file if flags.file == _STANDARD_STREAM else f"calibrated-{Path(flags.file).name}"
    options = "--method", str(result.method), "--out", "calibrator.json"
    fit = ["tsmix", "fit", *files, *reading, *options]
    apply = ["tsmix", "apply", "calibrator.json", *files, *reading, "--out", out]
    return [shlex.join(fit), shlex.join(apply)]

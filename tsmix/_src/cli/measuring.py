"""`tsmix evaluate`, `tsmix diagnose` and `tsmix compare`."""

import argparse
import dataclasses
import shlex
from pathlib import Path

import tsmix
from tsmix._src.cli import files
from tsmix._src.console.command import note, printable
from tsmix._src.console.progress import stage
from tsmix._src.report.comparison import comparison_report
from tsmix._src.report.diagnosis import diagnosis_facts, diagnosis_report
from tsmix._src.report.evaluation import evaluation_report, failure_line, gate_note
from tsmix._src.report.reading import reading_facts, reading_note

_ROWS_FOR_A_LIMIT = 100


def evaluate(flags: argparse.Namespace) -> int:
    limits = dict(sorted(flags.fail_above or (), reverse=True))  # the strictest stays
    rows = files.read(flags.file, flags, require_support=True)
    with files.naming(rows):
        if limits:
            _require_enough_rows(rows)
        found = tsmix.audit(
            rows, fail_above=limits or None, seed=flags.seed, **files.scoring(flags)
        )
    mode = files.mode(flags, rows)
    report = [reading_note(rows), *evaluation_report(found, rows, mode, flags.bins)]
    if limits:
        report.append(gate_note(found))
    files.show(flags, found | {"mode": mode} | reading_facts(rows), report)
    for failure in found.get("failures", ()):
        note(printable(failure_line(failure)))
    return 1 if found.get("failures") else 0


def diagnose(flags: argparse.Namespace) -> None:
    if flags.html is not None:
        files.require_output(flags, "html", "an HTML page")
    if flags.test is None and flags.test_labels is not None:
        raise ValueError("--test-labels needs --test")
    by = flags.by if flags.test is None else None  # the groups are those of the scored rows
    rows, test = files.read(flags.file, flags, require_classes=True, by=by), None
    notes, facts = [reading_note(rows)], reading_facts(rows)
    if flags.test is not None:
        test = files.read(flags.test, flags, require_classes=True, labels=flags.test_labels)
        notes.append(reading_note(test))
        facts["test"] = reading_facts(test)
    options = {"threshold": flags.threshold, "min_gain": flags.min_gain, **files.scoring(flags)}
    with stage("Comparing calibrators") as progress, files.naming(rows):
        result = tsmix.diagnose(
            rows, test_logits=test, seed=flags.seed, on_progress=progress, **options
        )
    if result.method not in (None, "temperature"):
        reason = f"{result.reason} Use --method {result.method}."
        result = dataclasses.replace(result, reason=reason)
    steps = _next_commands(flags, result.method) if result.method else []
    if flags.html is not None:
        tsmix.save_report(flags.html, result, title=rows.source.name, steps=steps, notes=notes)
    if flags.json:
        figures = tsmix.audit(test or rows, seed=flags.seed, **files.scoring(flags))
        facts = figures | diagnosis_facts(result) | facts | {"commands": steps, "mode": result.mode}
    files.show(flags, facts, diagnosis_report(result, steps, notes))


def compare(flags: argparse.Namespace) -> None:
    a, b = (files.read(path, flags) for path in (flags.a, flags.b))
    names, paired = (
        (a.source.name, b.source.name),
        tsmix.pair_predictions(a, b, drop_missing=flags.drop_missing),
    )
    options = {"method": flags.method, "min_gain": flags.min_gain, **files.scoring(flags)}
    with stage("Calibrating both") as progress:
        found = tsmix.compare(
            *paired, names=names, seed=flags.seed, on_progress=progress, **options
        )
    matched_by = "id" if a.source.ids and b.source.ids else "position"
    report = [
        *comparison_report(found, names, a.labels.ndim > 1, flags.mode),
        *map(reading_note, (a, b)),
        f"Matched {found['n']:,} rows by {matched_by}.",
    ]
    facts = {
        "matched_by": matched_by,
        "mode": flags.mode,
        "a": reading_facts(a),
        "b": reading_facts(b),
    }
    files.show(flags, found | facts, report)


def _require_enough_rows(rows: "tsmix.Predictions") -> None:
    """Ignored labels may well be most of a file, as padding is. Missing cells may not."""
    left, source = len(rows.scores), rows.source
    if source.dropped_missing > left or (left < _ROWS_FOR_A_LIMIT and len(source.kept) > 2 * left):
        raise ValueError(
            f"--fail-above cannot judge a model by the {left:,} rows that are left of "
            f"{len(source.kept):,}; mend the others, or take them out of the file"
        )


def _next_commands(flags: argparse.Namespace, method: str) -> list[str]:
    """They read the file with the flags that this command was given."""
    reading = flags.parser.given(flags, {*flags.reading, "bins", "mode"} - {"by"})
    file = out = flags.file
    if file != files.STANDARD_STREAM:
        file, out = f"./{file}" if file[0] == "-" else file, f"calibrated-{Path(file).name}"
    fit = ["tsmix", "fit", file, *reading, "--method", method, "--out", "calibrator.json"]
    apply = ["tsmix", "apply", "calibrator.json", file, *reading, "--out", out]
    return [shlex.join(fit), shlex.join(apply)]

"""`tsmix diagnose`."""

import argparse
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from tsmix._src.atomic import write_text
from tsmix._src.cli import files
from tsmix._src.cli.calibrate import in_order_of
from tsmix._src.cli.measure import measure, scope_of
from tsmix._src.console.progress import stage
from tsmix._src.diagnosis.diagnose import diagnose
from tsmix._src.diagnosis.held_out import BASELINE
from tsmix._src.io.predictions.contents import ReadOptions
from tsmix._src.io.predictions.source import STANDARD_STREAM, display_name, naming
from tsmix._src.report.diagnosis import diagnosis_facts, sections
from tsmix._src.report.output import show
from tsmix._src.report.page import diagnosis_page

_REPEATED = {x.name for x in dataclasses.fields(ReadOptions)} - {"by"} | {"bins", "mode"}


def run(flags: argparse.Namespace) -> None:
    if flags.html is not None:
        files.require_output(flags, "html")
    if flags.test is None and flags.test_labels is not None:
        raise ValueError("--test-labels needs --test")
    options = files.read_options(flags)
    of_file = options if flags.test is None else dataclasses.replace(options, by=None)
    scored = data = files.read_labelled(flags.file, of_file, allow_impossible=True)
    files.require_all_classes(flags.file, data)
    notes, facts = [files.reading_note(flags.file, data)], files.reading_facts(data)
    test: dict[str, Any] = {}
    if flags.test is not None:
        of_test = dataclasses.replace(options, labels=flags.test_labels)
        scored = files.read_labelled(flags.test, of_test, allow_impossible=True)
        files.require_all_classes(flags.test, scored)
        notes.append(files.reading_note(flags.test, scored))
        facts["test"] = files.reading_facts(scored)
        with naming(flags.test):
            scored = in_order_of(data, scored)
        names = "test_logits", "test_labels", "test_weights"
        test = dict(zip(names, (*scored.for_fitting(), scored.weights), strict=True))

    with stage("Comparing calibrators") as progress, naming(flags.file):
        scope = scope_of(scored, flags)
        result = diagnose(
            *data.for_fitting(),
            weights=data.weights,
            **test,
            groups=scored.groups,
            multilabel=data.multilabel,
            positive_class=None if data.multilabel else scope.event,
            classes=scope.classes,
            mode=flags.mode,
            threshold=flags.threshold,
            min_gain=flags.min_gain,
            num_bins=flags.bins,
            seed=flags.seed,
            on_progress=progress,
        )
    if result.method not in (None, BASELINE):
        result = dataclasses.replace(
            result, reason=f"{result.reason} Use --method {result.method}."
        )
    steps = _commands(flags, result.method) if result.method else []
    if flags.html is not None:
        write_text(flags.html, diagnosis_page(display_name(flags.file), result, steps, notes))
    if flags.json:
        facts |= {"commands": steps, "mode": scope.mode}
        facts = measure(scored, scope, flags.seed) | diagnosis_facts(result) | facts
    details = [part for parts in sections(result, steps, notes).values() for part in parts]
    show(flags, facts, [result.summary, f"Verdict: {result.verdict}. {result.reason}", *details])


def _commands(flags: argparse.Namespace, method: str) -> list[str]:
    """They read the file with the flags that this command was given."""
    reading = flags.parser.given(flags, _REPEATED)
    file = (
        flags.file if flags.file == STANDARD_STREAM or flags.file[0] != "-" else f"./{flags.file}"
    )
    out = file if file == STANDARD_STREAM else f"calibrated-{Path(file).name}"
    return [
        shlex.join(
            ["tsmix", "fit", file, *reading, "--method", method, "--out", "calibrator.json"]
        ),
        shlex.join(["tsmix", "apply", "calibrator.json", file, *reading, "--out", out]),
    ]

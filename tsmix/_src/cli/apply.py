"""`tsmix apply`."""

import argparse
import contextlib
import dataclasses
import gzip
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tsmix._src.atomic import replacing
from tsmix._src.cli import files
from tsmix._src.cli.calibrate import as_written, calibrated, class_order
from tsmix._src.cli.fit import calibrator_facts
from tsmix._src.cli.measure import KEYS, measure
from tsmix._src.console.progress import stage
from tsmix._src.console.tables import Table
from tsmix._src.diagnosis.verdict import LABELS
from tsmix._src.io.calibrator_files import load_with_classes
from tsmix._src.io.predictions.columns import listing
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.io.predictions.load import hints, load_predictions
from tsmix._src.io.predictions.options import ReadOptions
from tsmix._src.io.predictions.sheet import Sheet
from tsmix._src.io.predictions.source import STANDARD_STREAM, naming, open_sheet
from tsmix._src.report.output import before_and_after, show

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".npz", ".npy")


def run(flags: argparse.Namespace) -> None:
    if flags.out != STANDARD_STREAM:
        files.require_output(flags, "out")
    elif flags.json:
        raise ValueError("--json and --out - would share standard output; write to a file")
    options = files.read_options(flags)
    calibrator, classes = load_with_classes(flags.calibrator)
    with open_sheet(flags.file, hints(options)) as sheet:
        suffix = Path(flags.out.lower().removesuffix(".gz")).suffix
        if suffix in _SUFFIXES and suffix not in sheet.suffixes:
            raise ValueError(f"--out {flags.out}: the output is {sheet.format}, as the input is")
        data = _read(flags.file, sheet, options, classes or [])
        files.require_all_classes(flags.file, data)
        with naming(flags.file):
            order = class_order(classes, calibrator.num_classes, data)
        before = None if data.labels is None else measure(data, flags.bins).metrics
        result = calibrated(calibrator, order, data)
        after = dict.fromkeys(KEYS) | {"n": len(data.scores)}
        if before is not None:
            after = measure(result, flags.bins).metrics
        with _writing(flags.out) as file, naming(flags.file):
            sheet.rewrite(file, data.columns, as_written(result.scores, data), data.kept)

    report: list[Table | str] = [files.reading_note(flags.file, data)]
    if before is not None:
        report.append(before_and_after("On these rows", before, after, flags.bins))
    report.append(
        f"Applied {LABELS[calibrator.method]} to {listing(sheet, data.columns, 2)}, and wrote "
        f"{flags.out}. Everything else is as it was."
    )
    facts = calibrator_facts(calibrator) | {"before": before} | files.reading_facts(data)
    show(flags, after | facts, report)


def _read(path: str, sheet: Sheet, options: ReadOptions, classes: list[str]) -> PredictionFile:
    """Labels are a bonus: they are used only if every row has a good one."""
    with stage("Reading") as progress:
        strict = dataclasses.replace(options, drop_missing=False, ignore_label=())
        try:
            return load_predictions(
                path, sheet, strict, progress, known_classes=classes, allow_impossible=True
            )
        except ValueError:
            if options.labels is not None and not (options.drop_missing or options.ignore_label):
                raise
        return load_predictions(
            path, sheet, options, progress, labelled=False, known_classes=classes
        )


@contextlib.contextmanager
def _writing(path: str) -> Iterator[IO[bytes]]:
    if path == STANDARD_STREAM:
        yield sys.stdout.buffer
        return
    with replacing(path) as file:
        if not path.lower().endswith(".gz"):
            yield file
            return
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            yield packed  # type: ignore[misc]

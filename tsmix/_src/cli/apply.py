"""`tsmix apply`."""

import argparse
import contextlib
import dataclasses
import gzip
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from scipy import special

from tsmix._src.atomic import replacing
from tsmix._src.blocks import row_blocks
from tsmix._src.calibrators.methods import find_method
from tsmix._src.cli import files
from tsmix._src.cli.calibrate import calibrated, class_order, without_clip
from tsmix._src.cli.fit import calibrator_facts
from tsmix._src.cli.measure import measure, scope_of
from tsmix._src.console.progress import stage
from tsmix._src.console.tables import Part
from tsmix._src.io.calibrator_files import load_with_classes
from tsmix._src.io.predictions.contents import PredictionFile, ReadOptions
from tsmix._src.io.predictions.load import read
from tsmix._src.io.predictions.sheet import Sheet
from tsmix._src.io.predictions.source import STANDARD_STREAM, naming, open_sheet
from tsmix._src.metrics.table import KEYS
from tsmix._src.report.output import show
from tsmix._src.report.parts import before_and_after

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".npz", ".npy")


def run(flags: argparse.Namespace) -> None:
    if flags.out != STANDARD_STREAM:
        files.require_output(flags, "out")
    elif flags.json:
        raise ValueError("--json and --out - would share standard output; write to a file")
    calibrator, classes = load_with_classes(flags.calibrator)
    calibrator, clip = without_clip(calibrator, flags.clip)
    options = dataclasses.replace(files.read_options(flags), clip=clip)
    if flags.multilabel and not calibrator.multilabel:
        raise ValueError(f"{flags.calibrator} was fitted without --multilabel")
    options = dataclasses.replace(options, multilabel=calibrator.multilabel)
    with contextlib.ExitStack() as stack:
        with stage("Reading") as progress:
            sheet = stack.enter_context(open_sheet(flags.file, options, progress))
        suffix = Path(flags.out.lower().removesuffix(".gz")).suffix
        if suffix in _SUFFIXES and suffix not in sheet.suffixes:
            raise ValueError(f"--out {flags.out}: the output is {sheet.format}, as the input is")
        data = _read(sheet, options, classes or [])
        files.require_all_classes(flags.file, data)
        with naming(flags.file):
            order = _class_order(classes, calibrator.num_classes, data)
            scope = None if data.labels is None else scope_of(data, flags)
        before = scope and measure(data, scope)
        top = data.scores.argmax(axis=1)
        result = calibrated(calibrator, order, data)
        moved = np.count_nonzero(result.scores.argmax(axis=1) != top)
        after = dict.fromkeys(KEYS) | {"n": len(data.scores)}
        if scope is not None:
            after = measure(result, scope)
        new = _as_written(result.scores, data)
        with _writing(flags.out) as file, naming(flags.file):
            is_list = sheet.length(data.columns[0])
            sheet.rewrite(file, data.columns, new[:, None] if is_list else new, data.kept)

    report: list[Part] = [files.reading_note(flags.file, data)]
    if scope and before:
        report += before_and_after("On these rows", before, after, scope)
    done = (
        f"Applied {find_method(calibrator.method).label} to {sheet.listing(data.columns, 2)}, "
        f"and wrote {flags.out}. Everything else is as it was"
    )
    if moved and not data.multilabel:
        done += f", so any predicted class or rank is out of date in {moved:,} of the rows"
    report.append(f"{done}.")
    facts = calibrator_facts(calibrator) | {"before": before} | files.reading_facts(data)
    show(flags, after | facts, report)


def _read(sheet: Sheet, options: ReadOptions, classes: list[str]) -> PredictionFile:
    """Labels and weights are a bonus: they are used only if every row has good ones."""
    strict = dataclasses.replace(options, drop_missing=False, ignore_label=())
    try:
        if (data := read(sheet, strict, known=classes)).kept.all():
            return data
    except ValueError:
        if options.labels is not None and not (options.drop_missing or options.ignore_label):
            raise
    return read(sheet, options, known=classes, labelled=False)


def _class_order(classes: list[str] | None, size: int | None, data: PredictionFile) -> np.ndarray:
    """A calibrator fitted on a lone `prob_0` may list its classes as 1 and 0."""
    if classes == ["1", "0"] and data.classes is None:
        data = dataclasses.replace(data, classes=["0", "1"])
    return class_order(classes, size, data)


def _as_written(logits: np.ndarray, like: PredictionFile) -> np.ndarray:
    """In place, the kind of value that the file had, in its order and as many columns."""
    for rows in row_blocks(logits):
        block = logits[rows].astype(np.float64)
        if like.order is not None:
            block = np.take_along_axis(block, np.broadcast_to(like.order, logits.shape)[rows], 1)
        if like.written == "log_probs":
            block = special.log_expit(block) if like.multilabel else special.log_softmax(block, 1)
        elif like.written != "logits":
            block = special.expit(block) if like.multilabel else special.softmax(block, axis=1)
            block *= 100 if like.written == "percent" else 1
        elif like.binary:
            block[:, 1] -= block[:, 0]
        logits[rows] = block
    return logits[:, 1:] if like.binary else logits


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

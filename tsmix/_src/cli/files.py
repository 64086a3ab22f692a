"""The files that a command's flags name."""

import argparse
import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from tsmix._src.console.progress import stage
from tsmix._src.io.predictions.contents import PredictionFile, ReadOptions
from tsmix._src.io.predictions.load import load
from tsmix._src.io.predictions.source import STANDARD_STREAM, display_name

_INPUT_FLAGS = ("calibrator", "file", "a", "b", "labels", "test", "test_labels")


def read_options(flags: argparse.Namespace) -> ReadOptions:
    if _inputs(flags).count(STANDARD_STREAM) > 1:
        raise ValueError("only one file can be standard input")
    if flags.no_weights and flags.weight_column:
        raise ValueError("give --weight-column or --no-weights, not both")
    return ReadOptions(**{x.name: getattr(flags, x.name) for x in dataclasses.fields(ReadOptions)})


def read_labelled(
    path: str, options: ReadOptions, *, allow_impossible: bool = False
) -> PredictionFile:
    """`allow_impossible` lets a row give its true class probability 0."""
    with stage("Reading") as progress:
        return load(path, options, progress, allow_impossible)


def require_all_classes(path: str, data: PredictionFile) -> None:
    if data.kind == "top_label":
        raise ValueError(
            f"{display_name(path)}: top-label rows give the accuracy and the ECE (tsmix evaluate), "
            "but a calibrator needs every class's logit or probability; save those from the model"
        )


def require_output(flags: argparse.Namespace, flag: str) -> None:
    """Refuses, before any work, an output that cannot be written or that is an input."""
    out = Path(getattr(flags, flag))
    if str(out) == STANDARD_STREAM or (out.exists() and not out.is_file()):
        raise ValueError(f"--{flag} must name an ordinary file, not {out}")
    if not out.resolve().parent.is_dir():
        raise ValueError(f"--{flag} {out}: the folder {out.parent} does not exist")
    for path in _inputs(flags):
        same = False
        with contextlib.suppress(OSError, AttributeError):  # a missing input is reported later
            source = os.fstat(sys.stdin.fileno()) if path == STANDARD_STREAM else Path(path).stat()
            same = os.path.samestat(source, out.stat())
        if same:
            raise ValueError(f"--{flag} {out} is also an input; choose another name")


def reading_facts(data: PredictionFile) -> dict[str, Any]:
    return {
        "kind": data.kind,
        "reading": data.reading,
        "num_classes": None if data.kind == "top_label" else data.scores.shape[1],
        "classes": data.classes,
        "dropped": int((~data.kept).sum()),
        **data.counts,
    }


def reading_note(path: str, data: PredictionFile) -> str:
    note = f"Read {len(data.scores):,} rows of {display_name(path)} as {data.reading}."
    for key, words in (
        ("dropped_missing", "Dropped for a missing cell"),
        ("dropped_ignored", "Dropped for an ignored label or a weight of 0"),
        ("clipped", "Clipped"),
    ):
        if count := data.counts[key]:
            note += f" {words}: {count:,} row{'s' * (count > 1)}."
    return note


def _inputs(flags: argparse.Namespace) -> list[str]:
    return [path for flag in _INPUT_FLAGS if (path := getattr(flags, flag, None)) is not None]

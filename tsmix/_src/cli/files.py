"""What a command reads, writes and prints."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tsmix
from tsmix._src.console.progress import stage
from tsmix._src.console.tables import Report, print_report
from tsmix._src.core.storage import strict_json

STANDARD_STREAM = "-"
_JSON_FORMAT = 1
_INPUT_FLAGS = ("calibrator", "file", "a", "b", "labels", "test", "test_labels")
# How each kind of output begins.
_OUTPUTS = {
    "a calibrator": rb'(?s)\s*\{(?=.*"format"\s*:)(?=.*"method"\s*:)(?=.*"num_classes"\s*:)',
    "an HTML page": rb"(?i)\s*<!doctype html",
    "a calibrator in ONNX": rb"(?s)\x08.\x12\x05tsmix",
}


def read_options(flags: argparse.Namespace) -> dict[str, Any]:
    if _inputs(flags).count(STANDARD_STREAM) > 1:
        raise ValueError("only one file can be standard input")
    return {name: getattr(flags, name) for name in flags.reading}


def read(path: str, flags: argparse.Namespace, **options: Any) -> "tsmix.Predictions":
    options = read_options(flags) | options
    with stage("Reading") as progress:
        return tsmix.read_predictions(path, on_progress=progress, require_labels=True, **options)


@contextlib.contextmanager
def naming(rows: "tsmix.Predictions") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{rows.source.name}: {error}") from error


def scoring(flags: argparse.Namespace) -> dict[str, Any]:
    return {"mode": flags.mode, "num_bins": flags.bins}


def mode(flags: argparse.Namespace, rows: "tsmix.Predictions") -> str:
    return "positive_class" if rows.multilabel else flags.mode


def require_output(flags: argparse.Namespace, flag: str, kind: str | None) -> None:
    """Refuses, before any work, an output that would be lost or would replace something else.

    `kind` is None for predictions, which come in too many forms to be told by how they begin.
    """
    out = Path(getattr(flags, flag))
    if str(out) == STANDARD_STREAM or (out.exists() and not out.is_file()):
        raise ValueError(f"--{flag} must name an ordinary file, not {out}")
    if not out.resolve().parent.is_dir():
        raise ValueError(f"--{flag} {out}: the folder {out.parent} does not exist")
    if not out.exists():
        return
    for path in _inputs(flags):
        is_same = False
        with contextlib.suppress(OSError, AttributeError):  # a missing input is reported later
            source = os.fstat(sys.stdin.fileno()) if path == STANDARD_STREAM else Path(path).stat()
            is_same = os.path.samestat(source, out.stat())
        if is_same:
            raise ValueError(f"--{flag} {out} is also an input; choose another name")
    with out.open("rb") as file:
        start = file.read(2**16)
    found = next((name for name, pattern in _OUTPUTS.items() if re.match(pattern, start)), None)
    if start and found != kind:
        what = found or f"not {kind}"
        raise ValueError(f"--{flag} {out} exists, and is {what}; choose another name, or remove it")


def show(flags: argparse.Namespace, facts: dict[str, Any], report: Report) -> None:
    if flags.json:
        print(strict_json({"format": _JSON_FORMAT, **facts, "num_bins": flags.bins}))
    else:
        print_report(report, stderr=getattr(flags, "out", None) == STANDARD_STREAM)


def _inputs(flags: argparse.Namespace) -> list[str]:
    paths = (getattr(flags, flag, None) for flag in _INPUT_FLAGS)
    return [path for path in paths if path is not None]

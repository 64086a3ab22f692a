"""Refuses, before any work, an output that would be lost or would replace something else."""

import argparse
import contextlib
import os
import re
import sys
from pathlib import Path

STANDARD_STREAM = "-"
_INPUT_FLAGS = ("calibrator", "file", "a", "b", "labels", "test", "test_labels", "costs", "onto")
_BEGINNINGS = {
    "a calibrator": rb'(?s)\s*\{(?=.*"format"\s*:)(?=.*"method"\s*:)(?=.*"num_classes"\s*:)',
    "an HTML page": rb"(?i)\s*<!doctype html",
    "a calibrator in ONNX": rb"(?s)\x08.\x12\x05tsmix",
}


def require_output(flags: argparse.Namespace, flag: str, kind: str | None) -> None:
    """`kind` is None for predictions, which come in too many forms to be told by how they begin."""
    out = Path(getattr(flags, flag))
    if str(out) == STANDARD_STREAM or (out.exists() and not out.is_file()):
        raise ValueError(f"--{flag} must name an ordinary file, not {out}")
    if not out.resolve().parent.is_dir():
        raise ValueError(f"--{flag} {out}: the folder {out.parent} does not exist")
    if not out.exists():
        return
    for path in inputs(flags):
        with contextlib.suppress(OSError, AttributeError):  # a missing input is reported later
            source = os.fstat(sys.stdin.fileno()) if path == STANDARD_STREAM else Path(path).stat()
            if os.path.samestat(source, out.stat()):
                raise ValueError(f"--{flag} {out} is also an input; choose another name")
    with out.open("rb") as file:
        start = file.read(2**16)
    found = next((name for name, pattern in _BEGINNINGS.items() if re.match(pattern, start)), None)
    if start and found != kind:
        what = found or f"not {kind}"
        raise ValueError(f"--{flag} {out} exists, and is {what}; choose another name, or remove it")


def inputs(flags: argparse.Namespace) -> list[str]:
    paths = (getattr(flags, flag, None) for flag in _INPUT_FLAGS)
    return [path for path in paths if path is not None] + getattr(flags, "members", [])

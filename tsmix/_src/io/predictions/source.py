"""Opens a file, a gzipped file or standard input, and tells its format from its content."""

import contextlib
import gzip
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from . import arrays, delimited, json_records, limits, parquet
from .contents import ReadOptions
from .sheet import Sheet, damaged
from .text import Text

STANDARD_STREAM = "-"


class _NamedError(ValueError):
    """Its message begins with a file's name."""


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        name = "" if isinstance(error, _NamedError) else f"{display_name(path)}: "
        raise _NamedError(f"{name}{error}") from error


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_STREAM else path


@contextlib.contextmanager
def open_sheet(path: str, options: ReadOptions, progress: Callable = float) -> Iterator[Sheet]:
    with contextlib.ExitStack() as stack:
        with naming(path):
            sheet = _sheet(_seekable(path, stack), Path(path).name, options, progress)
        sheet.path = path
        yield sheet


def _seekable(path: str, stack: contextlib.ExitStack) -> IO[bytes]:
    def copy(stream: Any, packed: IO[bytes] | None = None) -> IO[bytes]:
        plain = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while plain.write(stream.read(2**22)):
            limits.require_size((packed or plain).tell(), plain.tell())
        plain.seek(0)
        return plain

    if path == STANDARD_STREAM and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("nothing is piped in")
    file = copy(sys.stdin.buffer) if path == STANDARD_STREAM else Path(path).open("rb")  # noqa: SIM115
    file = file if stack.enter_context(file).seekable() else copy(file)
    if file.read(2) == b"\x1f\x8b":
        file.seek(0)
        with damaged("its gzip stream", ValueError):
            file = copy(gzip.GzipFile(fileobj=file), file)
    limits.require(file.seek(0, 2), "bytes")
    file.seek(0)
    return file


def _sheet(file: IO[bytes], name: str, options: ReadOptions, progress: Callable) -> Sheet:
    start = file.read(16)
    if re.match(rb"\x80[\x02-\x05]|\((dp|lp)0\n|cnumpy\.", start):
        raise ValueError("it is a pickle, which could run code; save the arrays with numpy.savez")
    if re.match(rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b", start):
        raise ValueError("only plain gzip is read; unpack it first")
    if re.match(rb"PK\x03\x04|PK\x05\x06|\x93NUMPY", start):
        return arrays.ArraySheet(file, name.split(".")[0] if start[0] == 0x93 else None, options)
    if start.startswith(b"PAR1"):
        return parquet.ParquetSheet(file)
    text = Text(file, options.encoding, progress)
    opening = next(filter(json_records.is_content, text.lines(cut=True)), "").strip()
    if re.match(r"\{|\[\s*([\[{]|$)", opening):
        return json_records.JsonSheet(text, is_array=opening[0] == "[")
    return delimited.DelimitedSheet(text, options)

"""Opens a file, a gzipped file or standard input, and tells its format from its content."""

import contextlib
import gzip
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tsmix._src.io.predictions import limits
from tsmix._src.io.predictions.arrays import ArraySheet
from tsmix._src.io.predictions.delimited import DelimitedSheet
from tsmix._src.io.predictions.json_lines import JsonLinesSheet, is_remark
from tsmix._src.io.predictions.sheet import Sheet
from tsmix._src.io.predictions.text import Text

STANDARD_STREAM = "-"
_PICKLE = "it is a pickle, which could run code; save the arrays with numpy.savez"
_REFUSED = {
    rb"\x80[\x02-\x05]|\((dp|lp)0\n|cnumpy\.": _PICKLE,
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b": "only plain gzip is read; unpack it first",
}


@contextlib.contextmanager
def open_sheet(path: str, hints: frozenset[str] = frozenset()) -> Iterator[Sheet]:
    """`hints` are names that the header is known to hold."""
    with contextlib.ExitStack() as stack:
        with naming(path):
            sheet = _sheet(_seekable(path, stack), Path(path).name.partition(".")[0], hints)
        yield sheet


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts the file's name before the cause of an error."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{display_name(path)}: {error}") from error


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_STREAM else path


def _seekable(path: str, stack: contextlib.ExitStack) -> IO[bytes]:
    """A plain file, since a format is sniffed, read, and read again to be rewritten."""
    if path != STANDARD_STREAM:
        file: IO[bytes] = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
    elif sys.stdin is None or sys.stdin.isatty():
        raise ValueError("nothing is piped in")
    else:
        file = sys.stdin.buffer
    if path == STANDARD_STREAM or not file.seekable():
        file = _copy(file, stack, None)
    if file.read(2) == b"\x1f\x8b":
        file.seek(0)
        try:
            file = _copy(gzip.GzipFile(fileobj=file), stack, file)  # type: ignore[arg-type]
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"its gzip stream is truncated or damaged ({error})") from error
    limits.require_size(size := file.seek(0, 2), size)
    file.seek(0)
    return file


def _copy(stream: IO[bytes], stack: contextlib.ExitStack, packed: IO[bytes] | None) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while chunk := stream.read(2**22):
        copy.write(chunk)
        limits.require_size((packed or copy).tell(), copy.tell())
    copy.seek(0)
    return copy


def _sheet(file: IO[bytes], stem: str, hints: frozenset[str]) -> Sheet:
    start = file.read(16)
    for pattern, reason in _REFUSED.items():
        if re.match(pattern, start):
            raise ValueError(reason)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")):
        return ArraySheet(file, stem if start.startswith(b"\x93") else None)
    if start.startswith(b"PAR1"):
        from tsmix._src.io.predictions.parquet import ParquetSheet  # pyarrow is slow to import

        return ParquetSheet(file)
    text = Text(file)
    opening = next((line.strip() for line in text.lines() if not is_remark(line)), None)
    if opening is None:
        raise ValueError("it has no rows")
    if re.match(r"\[\s*([\[{]|$)", opening):
        raise ValueError("it is one JSON array; write JSON Lines, with one object on each line")
    return JsonLinesSheet(text) if opening.startswith("{") else DelimitedSheet(text, hints)

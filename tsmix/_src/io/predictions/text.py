"""A text file's encoding, and its lines."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import IO

from tsmix._src.io.predictions import limits

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Text:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = file.seek(0, 2)
        self.encoding = self._find_encoding()

    @property
    def share_read(self) -> float:
        return self._file.tell() / self._size

    def lines(self) -> Iterator[str]:
        """From the start. One pass must be left before the next begins."""
        self._file.seek(0)
        reader = _Borrowed(self._file, self.encoding, newline="")
        try:
            for number, line in enumerate(iter(lambda: reader.readline(limits.MAX_LINE), ""), 1):
                if len(line) == limits.MAX_LINE:
                    raise ValueError(
                        f"line {number} reaches {limits.MAX_LINE:,} characters, the limit"
                    )
                yield line
        except UnicodeError as error:
            raise ValueError(f"it is not valid {self.encoding} text; save it as UTF-8") from error

    @contextlib.contextmanager
    def writer(self, file: IO[bytes]) -> Iterator[IO[str]]:
        """Writes text in this file's encoding."""
        writer = _Borrowed(file, self.encoding, errors="backslashreplace", newline="")
        yield writer
        writer.flush()

    def _find_encoding(self) -> str:
        self._file.seek(0)
        start = self._file.read(4096)
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        if b"\0" in start:
            for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
                if start[high::2].count(0) > len(start) / 4 and 0 not in start[low::2]:
                    return encoding
            raise ValueError("it is none of .npz, .npy, CSV, TSV, JSON Lines and Parquet")
        self._file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: self._file.read(2**22), b""), "utf-8"):
                pass
        except UnicodeError:
            return "cp1252"  # what Excel writes in western Europe and the Americas
        return "utf-8"


class _Borrowed(io.TextIOWrapper):
    def close(self) -> None:
        """The file under it stays open."""

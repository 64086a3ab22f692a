"""A text file's encoding, and its lines."""

import io
from collections.abc import Callable, Iterator
from typing import IO

import charset_normalizer

from . import limits

# Left free, the library takes some UTF-8 tables for Korean or UTF-16: they hold too little prose.
_NARROW = ["utf_8", "utf_16", "cp1252"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


class Text:
    def __init__(self, file: IO[bytes], encoding: str | None, progress: Callable) -> None:
        self.file, self.encoding, self._progress = file, encoding or _encoding(file), progress

    def lines(self, most: int = limits.MAX_LINE, *, cut: bool = False) -> Iterator[str]:
        """From the start, one pass at a time. A longer line is `cut`, or else refused."""
        size, _ = self.file.seek(0, 2), self.file.seek(0)
        try:
            reader = _Borrowed(self.file, self.encoding, newline="")
            for number, line in enumerate(iter(lambda: reader.readline(most), ""), 1):
                if len(line) == most and not cut:
                    raise ValueError(f"line {number} reaches {most:,} characters, the limit")
                if number % 4096 == 0:
                    self._progress(self.file.tell() / size)
                yield line
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"it is not {self.encoding} text; give `encoding`") from error

    def writer(self, file: IO[bytes]) -> IO[str]:
        return _Borrowed(file, self.encoding, "backslashreplace", "", write_through=True)


def _encoding(file: IO[bytes]) -> str:
    """Judged on the first block that is more than ASCII, cut between two characters."""
    file.seek(0)
    sample, later = file.read(2**20), iter(lambda: file.read(2**20), b"")
    sample = next((x for x in later if not x.isascii()), sample) if sample.isascii() else sample
    if len(sample) == 2**20:
        sample = sample[: next((i for i in range(2**20, 0, -4) if sample[i - 1] <= ord("9")), 0)]
    size, choice = (512, _WIDE) if sample.count(0) > len(sample) / 20 else (1, _NARROW)
    found = charset_normalizer.from_bytes(sample, 1, size, threshold=9, cp_isolation=choice).best()
    if found is None:
        raise ValueError("it is not .npz, .npy, Parquet or text; for text, give `encoding`")
    return found.encoding + "_sig" * (found.bom and found.encoding == "utf_8")


class _Borrowed(io.TextIOWrapper):
    def close(self) -> None:
        """The file under it stays open."""

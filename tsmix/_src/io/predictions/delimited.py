"""CSV and TSV."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from tsmix._src.io.predictions import cells
from tsmix._src.io.predictions.layout import find_layout, is_comment, records
from tsmix._src.io.predictions.sheet import BLOCK_CELLS, PREVIEW_ROWS, Column, Sheet, batched
from tsmix._src.io.predictions.text import Text


class DelimitedSheet(Sheet):
    format = "CSV"
    suffixes = (".csv", ".tsv", ".txt")

    def __init__(self, text: Text, hints: frozenset[str]) -> None:
        self._text = text
        self._layout = layout = find_layout(text.lines(), hints)
        self.decimal, self.has_header = layout.decimal, layout.header is not None
        self.columns = [cells.unguarded(name.strip()) for name in layout.header or ()] or [
            f"column_{index + 1}" for index in range(layout.width)
        ]
        self.columns[0] = self.columns[0].removeprefix("#").strip()  # numpy.savetxt's header
        self._first = list(itertools.islice(self._rows(), min(PREVIEW_ROWS, 2**21 // layout.width)))

    def preview(self, column: int) -> Column:
        return [row[column] for row in self._first]

    def blocks(self, columns: Sequence[int]) -> Iterator[tuple[float, list[Column]]]:
        for rows in batched(self._rows(), min(2048, BLOCK_CELLS // len(self.columns))):
            transposed = list(zip(*rows, strict=True))
            yield self._text.share_read, [transposed[column] for column in columns]

    def place(self, row: int) -> str:
        next(itertools.islice(self._rows(), row, None))
        return f"row {row + 1} (line {self._reader.line_num})"

    def rewrite(
        self, file: IO[bytes], columns: Sequence[int], values: np.ndarray, kept: np.ndarray
    ) -> None:
        layout = self._layout
        is_list = cells.list_length(self.preview(columns[0])) is not None
        others = sorted(set(range(layout.width)) - set(columns))
        with self._text.writer(file) as text:
            # Python 3.11 quotes a line break only if it is part of the terminator.
            writer = csv.writer(_Lines(text, layout.newline), delimiter=layout.delimiter)
            if layout.header:
                writer.writerow(map(cells.guarded, layout.header))
            for row, new in zip(itertools.compress(self._rows(), kept), values, strict=True):
                for column in others:
                    row[column] = cells.guarded(row[column])
                if is_list:
                    row[columns[0]] = repr(new.tolist())
                else:
                    for column, value in zip(columns, new.tolist(), strict=True):
                        row[column] = repr(value).replace(".", layout.decimal)
                writer.writerow(row)

    def _rows(self) -> Iterator[list[str]]:
        """The data, without blank rows, comments, and the header where files were joined."""
        header, width = self._layout.header, self._layout.width
        self._reader = reader = records(self._text.lines(), self._layout.delimiter)
        try:
            for row in itertools.islice(reader, self._layout.skip, None):
                if len(row) != width or not row[-1].strip() or row[0].startswith("#"):
                    if not any(cell.strip(" \x1a") for cell in row) or is_comment(row):
                        continue
                    if any(map(str.strip, row[width:])):
                        raise ValueError(
                            f"line {reader.line_num} has {len(row)} cells, but there are {width} "
                            f"columns; put quotes around cells that hold {self._layout.delimiter!r}"
                        )
                    row = row[:width] + [""] * (width - len(row))
                if row != header:
                    yield row
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num} is not CSV ({error})") from error


class _Lines:
    def __init__(self, text: IO[str], newline: str) -> None:
        self._text, self._newline = text, newline

    def write(self, line: str) -> None:
        self._text.write(line.removesuffix("\r\n") + self._newline)

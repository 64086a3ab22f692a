"""CSV and TSV."""

import copy
import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from . import cells
from .contents import ReadOptions
from .layout import count_numbers, find_layout, records
from .sheet import Columns, Sheet, text_fields
from .text import Text


class DelimitedSheet(Sheet):
    format, suffixes = "CSV", (".csv", ".tsv", ".txt")

    def __init__(self, text: Text, options: ReadOptions) -> None:
        self._text = text
        self._mark, self._header, self._width, self._skip = find_layout(text, options)
        titles = self._header or [f"column_{index + 1}" for index in range(self._width)]
        titles = [title.strip() for title in (titles[0].removeprefix("#"), *titles[1:])]
        first = list(itertools.islice(self._rows(), min(200, 2 + 2**17 // self._width)))
        reals = [(f, x) for row in first for f, x in enumerate(row) if cells.number(x) % 1 > 0]
        self.decimal = max(".,", key="".join(x for _, x in reals).count)
        self.has_header = bool(self._header)
        fields = self._parse({field for field, _ in reals}) if reals else []
        super().__init__(titles, fields or text_fields(self._rows(), self._width))

    def _parse(self, floats: set[int]) -> list[Any]:
        """Nothing, unless each line is a whole row: Arrow cannot pad one, or tell a comment."""
        types = {str(f): "float64" if f in floats else "string" for f in range(self._width)}
        reading = pa.csv.ReadOptions(column_names=list(types), skip_rows=self._skip)
        # In smaller blocks the columns interleave, and dropping one frees no memory.
        reading.encoding, reading.block_size = self._text.encoding, 2**24
        converting = pa.csv.ConvertOptions(column_types=types, decimal_point=self.decimal)
        parsing = pa.csv.ParseOptions(delimiter=self._mark)
        self._text.file.seek(0)
        try:
            table = pa.csv.read_csv(self._text.file, reading, parsing, converting)
        except ValueError:
            return []
        first, texts = table[min(floats)], (x for x in table.columns if x.type == "string")
        # Only these rows can be blank, a comment or the header again.
        title = cells.number(self._header[min(floats)] if self._header else "")
        odd = table.filter(pc.equal(first, title).fill_null(True)).to_pylist()
        rows = ([cells.label_text("" if x is None else x) for x in row.values()] for row in odd)
        if any(pc.any(pc.match_substring_regex(x, '^ +"|[\r\n]')).as_py() for x in texts):
            return []
        return table.columns if all(map(self._is_data, rows)) else []

    def _rows(self) -> Iterator[list[str]]:
        return (row for _, row, _ in self._records() if row)

    def _records(self) -> Iterator[tuple[str, list[str], str | None]]:
        """Each record's text, its cells if it is data, and its quote mark."""
        (lines,), mark, width = itertools.tee(self._text.lines(), 1), self._mark, self._width
        yield "".join(itertools.islice(lines, self._skip)), [], None
        self._line = self._skip
        for line in lines:
            quote = None if '"' in line and self._has_lone_quote(line, copy.copy(lines)) else '"'
            reader = records(itertools.chain([line], copy.copy(lines)), mark, quote)
            try:
                row = next(reader)
                line += "".join(itertools.islice(lines, reader.line_num - 1))
                if reader.line_num > 1:  # a quote that is never closed would swallow rows
                    next(csv.reader([line], reader.dialect, strict=True))
            except csv.Error as error:
                raise ValueError(
                    f"line {self._line + 1} is not CSV; check its quotes ({error})"
                ) from error
            self._line += reader.line_num
            if not self._is_data(row):
                row = []
            elif "".join(row[width:]).strip():
                raise ValueError(
                    f"line {self._line} has {len(row)} cells, but there are {width} columns; "
                    f"put quotes around cells that hold {mark!r}"
                )
            yield line, row and row[:width] + [""] * (width - len(row)), quote

    def _is_data(self, row: list[str]) -> bool:
        if not "".join(row).strip(" \t\x1a") or row == self._header:
            return False
        is_marked = row[0].startswith(("#", "```")) and not count_numbers(row[1:])
        return not is_marked or (len(row) == self._width and any(row[1:]) and row[0][1:2] != " ")

    def _has_lone_quote(self, line: str, later: Iterator[str]) -> bool:
        """Whether a cell opens a quote, though this line and the next are rows as they stand."""
        row = line.split(self._mark)
        if len(row) != self._width or not any(x[:1] == '"' and x.count('"') % 2 for x in row):
            return False
        after = next((x for x in later if self._mark in x or '"' in x), line).split(self._mark)
        return len(after) == len(row) and count_numbers(row) * count_numbers(after) > 0

    def _locate(self, row: int) -> str:
        next(itertools.islice(self._rows(), row, None))
        return f"line {self._line}"

    def rewrite(self, file: IO[bytes], columns: Columns, new: np.ndarray, kept: np.ndarray) -> None:
        out, values, keep, mark = self._text.writer(file), iter(new), iter(kept), self._mark
        for text, row, quote in self._records():
            if not row:
                out.write(text)
            elif next(keep):
                line, quoted = text.rstrip("\r\n"), '(?:"(?:[^"]|"")*+"?)?' if quote else ""
                typed = re.findall(f"( *+{quoted}[^{mark}]*)[{mark}]", line + mark)
                for column, value in zip(columns, next(values).tolist(), strict=True):
                    field, key = self.paths[column]
                    dump: Any = json.dumps if '{"' in row[field] else repr
                    row[field] = cell = dump(cells.replaced(row[field], key, value))
                    cell = cell if cell[0] in "[{" else cell.replace(".", self.decimal)
                    if mark in cell or typed[field].lstrip()[:1] == '"':
                        cell = '"{}"'.format(cell.replace('"', '""'))
                    typed[field] = re.split(r"\S", typed[field])[0] + cell
                out.write(mark.join(typed) + text[len(line) :])

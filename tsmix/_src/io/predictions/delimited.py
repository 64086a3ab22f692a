"""CSV and TSV."""

import contextlib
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
        first = list(itertools.islice(self._rows(), 20))
        numbers = [
            (field, x)
            for row in first
            for field, x in enumerate(row)
            if abs(cells.number(x)) % 1 > 0
        ]
        self.decimal = max(".,", key="".join(x for _, x in numbers).count)
        self.has_header = bool(self._header)
        fields = self._parse({field for field, _ in numbers})
        super().__init__(titles, fields or text_fields(self._rows(), self._width))

    def _parse(self, floats: set[int]) -> list[Any]:
        """Nothing, unless each line is a whole row: Arrow cannot pad one, or tell a comment."""
        types = {str(f): "float64" if f in floats else "string" for f in range(self._width)}
        self._text.file.seek(0)
        with contextlib.suppress(ValueError):
            fields = pa.csv.read_csv(
                self._text.file,
                pa.csv.ReadOptions(
                    column_names=list(types),
                    skip_rows=self._skip,
                    encoding=self._text.encoding,
                    block_size=2**22,
                ),
                pa.csv.ParseOptions(delimiter=self._mark),
                pa.csv.ConvertOptions(
                    column_types=types, null_values=self._header, decimal_point=self.decimal
                ),
            ).columns
            texts = (
                pc.match_substring_regex(x, '^ +"|[\r\n]') for x in fields if x.type == "string"
            )
            if (
                floats
                and not any(x.null_count for x in fields)
                and not any(pc.any(x).as_py() for x in texts)
            ):
                return fields
        return []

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
            except csv.Error as error:
                raise ValueError(f"line {self._line + 1} is not CSV ({error})") from error
            line += "".join(itertools.islice(lines, reader.line_num - 1))
            self._line += reader.line_num
            if not "".join(row).strip(" \t\x1a") or row == self._header or self._is_comment(row):
                row = []
            elif "".join(row[width:]).strip():
                raise ValueError(
                    f"line {self._line} has {len(row)} cells, but there are {width} columns; "
                    f"put quotes around cells that hold {mark!r}"
                )
            yield line, row and row[:width] + [""] * (width - len(row)), quote

    def _is_comment(self, row: list[str]) -> bool:
        is_marked = row[0].startswith(("#", "```")) and not count_numbers(row[1:])
        return is_marked and (len(row) != self._width or not any(row[1:]) or row[0][1:2] == " ")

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

"""Finds a delimited file's delimiter, header and decimal mark from its first lines."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tsmix._src.io.predictions import cells, limits, names

_DELIMITERS = ",;\t| "
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _SAMPLE_COLUMNS = 100, 2**18, 40


@dataclasses.dataclass(frozen=True)
class Layout:
    delimiter: str
    header: list[str] | None
    width: int
    skip: int  # records before the data: titles and the header
    decimal: str
    newline: str


def records(lines: Iterable[str], delimiter: str) -> Any:
    csv.field_size_limit(limits.MAX_LINE)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def is_comment(row: list[str]) -> bool:
    return row[0].startswith(("#", "```")) and not any(map(cells.is_number, row[1:]))


def find_layout(lines: Iterator[str], hints: frozenset[str]) -> Layout:
    sample, size = [], 0
    for line in itertools.islice(lines, 100 * _SAMPLE_LINES):
        limits.require_columns(max(map(line.count, _DELIMITERS[:-1])))
        sample.append(line)
        size += max(len(line), _SAMPLE_CHARACTERS // _SAMPLE_LINES) * bool(line.strip(",;\t \r\n"))
        if size > _SAMPLE_CHARACTERS and len(sample) >= 10:
            break
    readings = {delimiter: _rows(sample, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(readings, key=lambda delimiter: _plausibility(readings[delimiter]))
    rows = readings[delimiter]
    if not rows:
        raise ValueError("it has no rows")
    limits.require_columns(max(map(len, rows.values())))
    position = _header_position(rows, hints)
    header = None if position is None else rows[position]
    if header and delimiter == " " and header[0] == "#":  # from numpy.savetxt
        header = header[1:] or None
    skip = min(rows) if position is None else position + 1
    text = " ".join(
        cell
        for index, row in rows.items()
        if index >= skip
        for cell in row
        if cells.is_number(cell)
    )
    return Layout(
        delimiter,
        header,
        len(header or rows[min(rows)]),
        skip,
        "," if len(re.findall(r"\d,\d", text)) > len(re.findall(r"\d\.\d", text)) else ".",
        "\r\n" if sample[0].endswith("\r\n") else "\n",
    )


def _rows(sample: list[str], delimiter: str) -> dict[int, list[str]]:
    """The records that hold something, by position."""
    try:
        rows = enumerate(records(sample, delimiter))
        return {index: row for index, row in rows if any(map(str.strip, row))}
    except csv.Error:
        return {}


def _plausibility(rows: dict[int, list[str]]) -> tuple[bool, float]:
    """The right delimiter gives rows of one width, whose cells are numbers or known names."""
    widths = collections.Counter(map(len, rows.values()))
    if not widths:
        return False, -1
    width = max(widths, key=lambda width: (widths[width], width))
    sample = [row[:_SAMPLE_COLUMNS] for row in rows.values() if len(row) == width]
    sample = sample[:3] + sample[3:][-8:]
    good = sum(
        cells.is_number(cell) or cells.as_list(cell) is not None or names.is_known(cell)
        for row in sample
        for cell in row
    )
    share = good / sum(map(len, sample))
    return width > 1 and share > 0, share * widths[width] / len(rows)


def _header_position(rows: dict[int, list[str]], hints: frozenset[str]) -> int | None:
    """The row with the most known names; else the last one before the numbers begin."""
    wanted = set(map(cells.folded, hints))

    def ends(row: list[str]) -> list[str]:
        return row[:_SAMPLE_COLUMNS] + row[_SAMPLE_COLUMNS:][-_SAMPLE_COLUMNS:]

    def count_numbers(row: list[str]) -> int:
        return sum(cells.is_number(x) or cells.as_list(x) is not None for x in ends(row))

    usual = max(1, sorted(map(count_numbers, rows.values()))[len(rows) // 2])
    known = {}
    for position, row in rows.items():
        is_data = count_numbers(row) >= usual
        words = [x for x in ends(row) if not is_data or x.strip().lower() not in ("true", "y")]
        known[position] = sum(cells.folded(x) in wanted or names.is_known(x) for x in words)
        if is_data:
            break
    best = max(known, key=lambda position: (known[position], position))
    if known[best] and (best != position or len(known) == 1 or known[best] > 1 or not is_data):
        return best
    if len(known) > 1:
        return (
            best
            if known[best] and len(rows[best]) > len(rows[list(known)[-2]])
            else list(known)[-2]
        )
    # pandas numbers the columns of a bare matrix.
    numbered = [cell.strip() for cell in row if cell.strip()]
    later = (x for at, row in rows.items() if at > position for x in ends(row))
    counts_up = len(numbered) > 1 and numbered == [str(index) for index in range(len(numbered))]
    fractional = any(not cell.strip().isdigit() for cell in later)
    return position if not is_data or (counts_up and fractional) else None

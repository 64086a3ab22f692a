"""A delimited file's delimiter, and its header below whatever titles it has."""

import csv
import re
import statistics
from collections.abc import Iterable
from typing import Any

from . import cells, limits, names
from .contents import ReadOptions
from .text import Text


def records(lines: Iterable[str], mark: str, quote: str | None = '"') -> Any:
    csv.field_size_limit(limits.MAX_LINE)
    return csv.reader(lines, delimiter=mark, quotechar=quote, skipinitialspace=True)


def count_numbers(row: list[str]) -> int:
    """Lists and objects of them count too."""
    return sum(cells.is_numeric(x) or bool(cells.keys(cells.parsed(x))) for x in _ends(row))


def _ends(row: list[str]) -> list[str]:
    return row[:40] + row[40:][-40:]


def find_layout(text: Text, options: ReadOptions) -> tuple[str, list[str], int, int]:
    """The delimiter, the header if any, the number of columns, and the lines before the data."""
    import clevercsv  # slow to load, and of no use to other formats

    lines, size = [], 0
    for line in text.lines():
        limits.require(max(map(line.count, ",;\t|")), "columns")
        lines.append(line)
        size += max(len(line), 2500 if line.strip(",;\t \r\n") else 25)
        if size > 2**18 and len(lines) > 9:
            break
    # What lists and quotes hold says nothing of the delimiter.
    bare = re.sub(r'\[[^][]*]|{[^{}]*}|"[^"]*"|\0|```.*', "0", "".join(lines))
    sample = "".join(line[:500] + "\n" for line in bare.splitlines())
    # Spaces part numbers, but not the words of a name.
    marks = ",;\t|" + " " * any(map(cells.is_numeric, sample.split()[-9:]))
    mark = getattr(clevercsv.Detector().detect(sample, list(marks)), "delimiter", "") or ","
    reader = records(lines, mark)
    if not (rows := {reader.line_num: row for row in reader if "".join(row).strip()}):  # noqa: B035
        raise ValueError("it has no rows")
    header = rows.get(end := _header_end(rows, options), [])
    header = header[header[:1] == ["#"] and mark == " " :]  # from numpy.savetxt
    return mark, header, len(header or rows[min(rows)]), end


def _header_end(rows: dict[int, list[str]], options: ReadOptions) -> int:
    """The row with the most known names, or else the last one before the numbers begin."""
    usual = max(1, statistics.median_high(map(count_numbers, rows.values())))
    chosen = ",".join([*options.score_columns, *options.label_columns])
    given = set(map(cells.folded, chosen.split(",")))
    known = {0: 0}
    for end, row in rows.items():
        words = list(filter(None, _ends(row)))
        is_data = count_numbers(row) >= usual
        count = sum(
            cells.folded(x) in given or names.is_known(x)
            for x in words
            if not (is_data and x.lower() in ("true", "y"))
        )
        if words[1:] and words[:40] == list(map(str, range(len(words))))[:40]:
            count += "." in str(rows.get(end + 1))  # pandas numbers the columns of a bare matrix
        if not is_data or count > max(known.values()):
            known[end] = count
        if is_data:
            break
    return max(reversed(known), key=known.__getitem__)

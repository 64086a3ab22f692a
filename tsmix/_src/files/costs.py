"""A table of costs, as people write it in a spreadsheet."""

import itertools
import math
import os
import re
from pathlib import Path

from tsmix._src.files import cells
from tsmix._src.files.table import naming

Costs = dict[str, dict[str, float]]
_OF_ACTIONS = r"(?i)(action|decision|predict\w*|choice|answer)s?(\s*[/\\].*)?"
_OF_CLASSES = r"(?i)truth|class|(true|actual)([ _]?(class|label))?"
_OF_REMARKS = r"(?i)(remark|note|comment|description)s?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2}([, ]\d\d\d)+"


def read_costs(path: str | os.PathLike[str]) -> Costs:
    r"""Reads a table of costs, as `tsmix fit --costs` does.

    Args:
      path: A CSV or TSV file. Its header names the actions, and its first column the true classes.
        It may instead have three columns: the true class, the action and the cost.

    Returns:
      The costs by true class and then by action, for `fit_calibrator`.

    Raises:
      ValueError: If a cost is missing, given twice, or no number.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "costs.csv")
      >>> _ = path.write_text("truth,pay,block\nok,0,1\nfraud,20,0\n")
      >>> tsmix.read_costs(path)["fraud"]
      {'pay': 20.0, 'block': 0.0}
    """
    from tsmix._src.files.text_formats import read_cells  # which is slow to load

    with Path(path).open("rb") as file, naming(os.fspath(path)):
        header, *rows = _table(read_cells(file))
        found: Costs = {}
        for first, second, cell in _entries(header, rows):
            true, action = (
                (second, first) if re.fullmatch(_OF_ACTIONS, header[0]) else (first, second)
            )
            of_class = found.setdefault(cells.label_text(true), {})
            if cells.label_text(action) in of_class:
                raise ValueError(f"it has two costs of {action!r} for {true!r}")
            of_class[cells.label_text(action)] = _cost(cell, f"{action!r} for {true!r}")
        return found


def _table(lines: list[list[str]]) -> list[list[str]]:
    """Without titles or remarks, and with the column of the true classes first."""
    table = list(itertools.dropwhile(lambda row: sum(map(bool, row)) < 2, lines))
    for row in table:
        if len(row) != len(table[0]):
            raise ValueError(f"the row {row[0]!r} has {len(row)} cells, not {len(table[0])}")
    columns = [x for x in zip(*table, strict=True) if not re.fullmatch(_OF_REMARKS, x[0])]
    if len(columns) < 3 or len(table) < 2:
        raise ValueError("it needs a header of actions, and a row for each true class")
    columns.sort(key=lambda x: not re.fullmatch(_OF_CLASSES, x[0]))
    return list(map(list, zip(*columns, strict=True)))


def _entries(header: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Each cost, after the names of its row and of its column."""
    has_repeats = len({row[0] for row in rows}) < len(rows)
    if len(header) == 3 and has_repeats and re.fullmatch("(?i)costs?|loss", header[2]):
        return rows
    return [[row[0], *pair] for row in rows for pair in zip(header[1:], row[1:], strict=True)]


def _cost(cell: str, place: str) -> float:
    if re.fullmatch(_THOUSANDS, cell):
        raise ValueError(f"the cost of {place}, {cell!r}, may be a decimal or thousands")
    if not math.isfinite(cells.number(cell)):
        raise ValueError(f"the cost of {place} must be a plain number, not {cells.shown(cell)}")
    return cells.number(cell)

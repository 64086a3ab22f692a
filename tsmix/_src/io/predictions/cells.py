"""Cells as people and spreadsheets write them, as numbers and as labels."""

import math
import re
import unicodedata
from typing import Any

import numpy as np

from tsmix._src.io.predictions.sheet import Column

_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "-", "?"])
_FORMULA = re.compile(r"'*\s*[=+\-@]|[\t\r]")
_LIST = re.compile(r"\s*\[(.*)\]\s*", re.DOTALL)
_GROUPED = r"[+-]?[1-9]\d{0,2}(%s\d{3})+"


class CellError(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in _MISSING
    return cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell))


def number(cell: Any, decimal: str = ".") -> float:
    """NaN for a missing cell."""
    if is_missing(cell):
        return math.nan
    if not isinstance(cell, str):
        try:
            return float(cell)
        except (TypeError, OverflowError):
            raise ValueError(f"{shown(cell)} is not a number") from None
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-").lstrip("'")
    if text in ("true", "false"):
        return float(text == "true")
    if re.fullmatch(_GROUPED % ("," if decimal == "." else r"\."), text):
        raise ValueError(f"{shown(cell)} may be a decimal or thousands; use one decimal mark")
    percent = text.endswith("%")
    try:
        if "_" not in text:  # Python would read 1_0 as 10
            return float(text.removesuffix("%").replace(",", ".")) / (100 if percent else 1)
    except ValueError:
        pass
    raise ValueError(f"{shown(cell)} is not a number")


def is_number(cell: Any) -> bool:
    try:
        return not math.isnan(number(cell.replace(",", ".") if isinstance(cell, str) else cell))
    except ValueError:
        return False


def as_list(cell: Any) -> Column | None:
    """The entries of a cell that holds several numbers, such as `[0.2, 0.8]` in a CSV file."""
    if isinstance(cell, list | np.ndarray):
        return cell
    if isinstance(cell, str) and (match := _LIST.fullmatch(cell)):
        entries = match[1].replace(",", " ").split()
        return entries if entries and is_number(entries[0]) else None
    return None


def list_length(cells: Column) -> int | None:
    """How many numbers each cell of a column holds, if they are lists."""
    entries = next((as_list(cell) for cell in cells if not is_missing(cell)), None)
    return None if entries is None else len(entries)


def numbers(cells: Column, length: int | None, decimal: str) -> np.ndarray:
    """`[N, length or 1]`, with NaN where a cell is missing. Floating arrays keep their dtype."""
    shape = len(cells), length or 1
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        if cells.size == math.prod(shape):
            return cells.reshape(shape) if cells.dtype.kind == "f" else cells.reshape(shape) * 1.0
    elif length is None and (plain := _plain_numbers(cells, decimal)) is not None:
        return plain[:, None]
    values = np.full(shape, np.nan)
    for index, cell in enumerate(cells):
        if is_missing(cell):
            continue
        entries = as_list(cell) if length else [cell]
        try:
            if entries is None or len(entries) != shape[1]:
                raise ValueError(f"{shown(cell)} is not a list of {length} numbers")
            values[index] = [x if type(x) is float else number(x, decimal) for x in entries]
        except ValueError as error:
            raise CellError(index, str(error)) from None
    return values


def _plain_numbers(cells: Any, decimal: str) -> np.ndarray | None:
    """The fast way, for a block in which nothing is odd."""
    try:
        if isinstance(cells[0], str):
            joined = "\n".join(cells)
            if "_" in joined or (decimal == "," and "." in joined):
                return None
            if decimal == ",":
                cells = [cell.replace(",", ".") for cell in cells]
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except (TypeError, ValueError, OverflowError):
        return None


def label_text(cell: Any) -> str:
    """One spelling for 3, "3", " 3 ", 3.0 and "3,0". True is 1."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if is_number(cell):
        value = number(cell.replace(",", ".") if isinstance(cell, str) else cell)
        if value.is_integer() and abs(value) < 2**53:
            return str(int(value))
    return unguarded(unicodedata.normalize("NFC", str(cell)).strip())


def folded(text: str) -> str:
    """A name without regard to letter case, spaces and separators."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", "_", text)


def guarded(cell: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) and cell[0] != "'" and not is_number(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def shown(cell: Any) -> str:
    text = repr(cell.item() if isinstance(cell, np.generic) else cell)
    return text if len(text) <= 40 else f"{text[:37]}..."

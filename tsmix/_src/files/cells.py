"""Single cells as people and programs write them: numbers, labels, lists and objects."""

import ast
import contextlib
import dataclasses
import json
import math
import re
import unicodedata
from typing import Any

MISSING = ["", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "-", "?"]
# What stands between the numbers of a list, as JSON, NumPy and PyTorch print it.
LIST_MARKS = r"""(?:, \w+=.*|np\.\w+|tensor|array|[][(),"'])+"""
_NESTED = re.compile(r"(?s)\s*(tensor\(|array\()?[\[{].*[]})]\s*")


@dataclasses.dataclass
class Digits:
    """A number as it was typed, which a float would round."""

    text: Any


def is_missing(cell: Any) -> bool:
    return str(cell).strip().lower() in MISSING


def number(cell: Any) -> float:
    """NaN for a cell that is none."""
    text = unicodedata.normalize("NFKC", str(cell)[:400]).strip().lower().lstrip("'")
    text = {"true": "1", "false": "0"}.get(text, text.replace("−", "-").replace(",", "."))
    scale = 100 if text.endswith("%") else 1
    try:
        return float(text.removesuffix("%").replace("_", "?")) / scale
    except ValueError:
        return math.nan


def is_numeric(cell: Any) -> bool:
    """Whether it is a number, or a list of them."""
    return not math.isnan(number(_first(parsed(cell))))


def is_integer(text: str) -> bool:
    return re.fullmatch(r"-?\d{1,15}", text) is not None


def label_text(cell: Any) -> str:
    """One spelling for 3, "3", " 3 ", 3.0 and "3,0". True is 1, and '=1 is =1."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    value = number(text)
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return re.sub(r"^'(?=\s*[=+@-])", "", unicodedata.normalize("NFC", text).strip())


def folded(text: str) -> str:
    """A name without regard to letter case, spaces and separators."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", "_", text)


def shown(cell: Any) -> str:
    text = repr(cell)
    return text if len(text) <= 40 else f"{text[:37]}..."


def parsed(cell: Any) -> Any:
    """The list or the object that a cell of text prints, or else the cell."""
    if not (isinstance(cell, str) and _NESTED.fullmatch(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(Exception):
            return parse(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell.strip()))
    if re.search(r"\[\s*\[", cell[:20]):  # a matrix, as NumPy or PyTorch prints it
        return [re.sub(LIST_MARKS, " ", row).split() for row in re.findall(r"\[[^][]*]", cell)]
    entries = re.sub(LIST_MARKS, " ", cell).split()
    return entries if entries and not math.isnan(number(entries[0])) else cell


def keys(cell: Any) -> list[Any]:
    """Of an object, or of a list's objects."""
    return list(_first(cell)) if isinstance(_first(cell), dict) else []


def part(cell: Any, key: Any) -> Any:
    if key is None or not isinstance(cell, list | dict):
        return cell
    if isinstance(cell, list):
        return [part(entry, key) for entry in cell]
    return None if key == "values" and cell.get("indices") else cell.get(key)  # Spark's sparse


def replaced(cell: Any, key: Any, new: Any) -> Any:
    """The cell, with `new` for its `part`. A class comes as text, and takes the cell's type."""
    if is_gap(new):
        return cell
    is_whole = isinstance(_first(new), float) and not (isinstance(new, list) and is_gap(sum(new)))
    if key is None and is_whole:
        return new
    cell = parsed(cell)
    if isinstance(cell, list):  # which is shorter than `new` if it has fewer options
        return [replaced(entry, key, x) for entry, x in zip(cell, new, strict=False)]
    if key is not None:
        return cell and cell | {key: replaced(cell.get(key), None, new)}
    kind: Any = type(cell)
    return kind(number(new)) if kind in (bool, int, float, Digits) else new


def is_gap(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _first(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and cell else cell

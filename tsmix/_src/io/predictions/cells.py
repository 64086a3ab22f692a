"""Single cells as people and programs write them: numbers, labels, lists and objects."""

import ast
import contextlib
import json
import math
import re
import unicodedata
from typing import Any

MISSING = ["", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "-", "?"]
# What stands between the numbers of a list, as JSON, NumPy and PyTorch print it.
LIST_MARKS = r"""(?:, \w+=.*|np\.\w+|tensor|array|[][(),"'])+"""


def is_missing(cell: Any) -> bool:
    return str(cell).strip().lower() in MISSING


def number(cell: Any) -> float:
    """NaN for a cell that is none."""
    text = unicodedata.normalize("NFKC", str(cell)[:400]).strip().lower().lstrip("'")
    text = {"true": "1", "false": "0"}.get(text, text.replace("−", "-").replace(",", "."))
    try:
        return float(text.removesuffix("%").replace("_", "?")) / 100 ** text.endswith("%")
    except ValueError:
        return math.nan


def is_numeric(cell: Any) -> bool:
    """Whether it is a number, or a list of them."""
    cell = parsed(cell)
    return not math.isnan(number(cell[0] if isinstance(cell, list) and cell else cell))


def label_text(cell: Any) -> str:
    """One spelling for 3, "3", " 3 ", 3.0 and "3,0". True is 1, and '=1 is =1."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    if (value := number(text)).is_integer() and abs(value) < 2**53:
        return str(int(value))
    return re.sub(r"^'(?=\s*[=+@-])", "", unicodedata.normalize("NFC", text).strip())


def folded(text: str) -> str:
    """A name without regard to letter case, spaces and separators."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", "_", text)


def parsed(cell: Any) -> Any:
    """The list or the object that a cell of text prints, or else the cell."""
    if isinstance(cell, str) and re.fullmatch(r"(?s)\s*(tensor\(|array\()?[\[{].*[]})]\s*", cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(Exception):
                return parse(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell.strip()))
        entries = re.sub(LIST_MARKS, " ", cell).split()
        return entries if entries and not math.isnan(number(entries[0])) else cell
    return cell


def objects(array: Any) -> list[Any]:
    return list(map(parsed, array.to_pylist()))


def keys(cell: Any) -> list[Any]:
    """Of an object, or of a list's objects."""
    cell = cell[0] if isinstance(cell, list) and cell else cell
    return list(cell) if isinstance(cell, dict) else []


def part(cell: Any, key: Any) -> Any:
    if key is None or not isinstance(cell, list | dict):
        return cell
    if isinstance(cell, list):
        return [part(entry, key) for entry in cell]
    return None if key == "values" and cell.get("indices") else cell.get(key)  # Spark's sparse


def replaced(cell: Any, key: Any, new: Any) -> Any:
    """The cell, with `new` for its `part`."""
    if key is not None and isinstance(cell := parsed(cell), list):
        return [entry | {key: x} for entry, x in zip(cell, new, strict=True)]
    return new if key is None else cell | {key: new}


def shown(cell: Any) -> str:
    return text if len(text := repr(cell)) <= 40 else f"{text[:37]}..."


def is_integer(text: str) -> bool:
    return re.fullmatch(r"-?\d{1,15}", text) is not None

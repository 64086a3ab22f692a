"""Whole columns as NumPy arrays. Arrow converts them, and `cells` whatever it cannot."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import cells, limits
from .sheet import Columns, Sheet


class Categories(NamedTuple):
    """`codes` are `[N, k]` indices into `texts`, whose last one is for no cell at all."""

    texts: list[str]
    codes: np.ndarray
    name: str


def numbers(sheet: Sheet, columns: Columns, *, ragged: bool = False) -> np.ndarray:
    """`[N, k]`, with NaN where a cell is missing."""
    if len(columns) == 1 and (ready := sheet.take_matrix(columns[0])) is not None:
        return ready
    for index, column in enumerate(columns):
        flat, lengths = _entries(sheet, column, ragged)
        part = _spread(_floats(sheet, column, flat, lengths), lengths, np.nan)
        if len(columns) == 1:
            return np.require(part, requirements="W")
        if index == 0:
            matrix = np.empty((len(part), len(columns)), part.dtype, "F")
        matrix[:, index : index + 1] = part
        if sheet.is_disposable and sheet.paths[column][1] is None:
            sheet.fields[sheet.paths[column][0]] = None
            pa.default_memory_pool().release_unused()
    return matrix


def categories(sheet: Sheet, columns: Columns) -> Categories:
    texts: dict[str, int] = {}
    parts = []
    for column in columns:
        flat, lengths = _entries(sheet, column, True)
        limits.require(len(distinct := pc.unique(flat)), "different labels")
        found = [cells.label_text("" if x is None else x) for x in distinct.to_pylist()]
        table = np.array([texts.setdefault(text, len(texts)) for text in found], np.int32)
        parts.append(_spread(table[np.asarray(pc.index_in(flat, distinct))], lengths, -1))
    return Categories([*texts, ""], np.hstack(parts), sheet.listing(columns, 2))


def texts(sheet: Sheet, columns: Columns) -> pa.ChunkedArray:
    """Each row's cells as one text."""
    try:
        parts = [pc.utf8_trim_whitespace(sheet.column(c).cast(pa.string())) for c in columns]
    except pa.ArrowException as error:
        raise ValueError(f"{sheet.listing(columns)} cannot be read as text ({error})") from error
    return pa.chunked_array(pc.binary_join_element_wise(*parts, ", ", null_handling="replace"))


def _entries(sheet: Sheet, column: int, ragged: bool) -> tuple[Any, Any]:
    """All of a column's values, and if its cells are lists, how many each has."""
    array = sheet.column(column)
    if not (length := sheet.length(column)) and [] not in sheet.head[column]:
        return array, None
    if array.type == pa.string() and any(map(cells.is_numeric, sheet.head[column])):
        words = pc.replace_substring_regex(_without_gaps(array), cells.LIST_MARKS, " ")
        array = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(words))
    elif array.type == pa.string():
        array = pa.array(
            [list(map(str, x)) if isinstance(x, list) else None for x in cells.objects(array)]
        )
    lengths = np.asarray(pc.list_value_length(array).fill_null(0))
    if not ragged and (bad := np.flatnonzero((lengths != length) & (lengths > 0))).size:
        raise ValueError(f"{_cell(sheet, column, bad[0])} is not a list of {length} numbers")
    return pc.list_flatten(array), lengths


def _floats(sheet: Sheet, column: int, flat: Any, lengths: Any) -> np.ndarray:
    try:
        plain = _without_gaps(flat) if flat.type == pa.string() else flat
        if flat.type == pa.string() and sheet.decimal == ",":  # and a dot may part thousands
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
        return np.asarray(
            plain.cast("float32" if flat.type in ("float16", "float32") else "float64", safe=False)
        )
    except pa.ArrowException:
        found = np.empty(len(flat))
    thousands = re.compile(rf"\s*[+-]?[1-9]\d?\d?([^\deE{sheet.decimal}]\d\d\d)+\s*")
    for index, cell in enumerate(flat.to_pylist()):
        found[index], unclear = cells.number(cell), thousands.fullmatch(str(cell))
        if unclear or (np.isnan(found[index]) and not cells.is_missing(cell)):
            row = index if lengths is None else np.searchsorted(lengths.cumsum(), index, "right")
            cause = "may be a decimal or thousands" if unclear else "is not a number"
            raise ValueError(f"{_cell(sheet, column, row)}: {cells.shown(cell)} {cause}")
    return found


def _spread(flat: np.ndarray, lengths: Any, fill: float) -> np.ndarray:
    if lengths is None or lengths.min() == lengths.max() > 0:
        return flat.reshape(len(flat if lengths is None else lengths), -1)
    limits.require(len(lengths) * (width := max(1, int(lengths.max()))), "values")
    rows = np.full((len(lengths), width), fill, flat.dtype)
    rows[np.arange(width) < lengths[:, None]] = flat
    return rows


def _without_gaps(text: Any) -> Any:
    text = pc.ascii_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(cells.MISSING)), None, text)


def _cell(sheet: Sheet, column: int, row: Any) -> str:
    return f"{sheet.place(row)}, column {sheet.listing([column])}"

"""Reads the chosen columns in one pass, into arrays that are never held twice."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tsmix._src.blocks import row_blocks
from tsmix._src.io.predictions import cells, limits
from tsmix._src.io.predictions.sheet import Column, Sheet


class _Rows:
    """An array that grows in place."""

    def __init__(self) -> None:
        self._first: np.ndarray | None = None
        self._bytes = bytearray()

    def add(self, block: np.ndarray) -> None:
        if self._first is None:
            self._first = block
            return
        for part in [block] if self._bytes else [self._first, block]:
            self._bytes += part.astype(self._first.dtype, copy=False).tobytes()
        limits.require_values(len(self._bytes) // self._first.itemsize)

    def array(self) -> np.ndarray:
        if self._first is None:
            raise ValueError("it has no rows")
        if not self._bytes:
            return np.require(self._first, requirements="W")
        return np.frombuffer(self._bytes, self._first.dtype).reshape(-1, *self._first.shape[1:])


class Numbers(_Rows):
    """Columns as one matrix, with NaN where a cell is missing."""

    def __init__(self, sheet: Sheet, columns: Sequence[int]) -> None:
        super().__init__()
        self.columns, self._sheet = columns, sheet
        self._lengths = [cells.list_length(sheet.preview(column)) for column in columns]

    def read(self, block: Sequence[Column], start: int) -> None:
        parts = []
        for column, length, values in zip(self.columns, self._lengths, block, strict=True):
            with _placing(self._sheet, column, start):
                parts.append(cells.numbers(values, length, self._sheet.decimal))
        self.add(parts[0] if len(parts) == 1 else np.hstack(parts))


class Categories(_Rows):
    """A column as indices into `texts`, where None is a missing cell."""

    def __init__(self, sheet: Sheet, column: int) -> None:
        super().__init__()
        self.columns, self._sheet = [column], sheet
        self.texts: list[str | None] = []
        self._codes: dict[Any, int] = {}

    def read(self, block: Sequence[Column], start: int) -> None:
        (values,) = block
        with _placing(self._sheet, self.columns[0], start):
            if isinstance(values, np.ndarray) and values.ndim == 1:
                distinct = np.unique(values)
                codes = np.array([self._code(cell, 0) for cell in distinct.tolist()], np.int32)
                self.add(codes[np.searchsorted(distinct, values)])
            else:
                self.add(np.array([self._code(x, i) for i, x in enumerate(values)], np.int32))

    def _code(self, cell: Any, index: int) -> int:
        if isinstance(cell, list | dict | np.ndarray):
            raise cells.CellError(index, f"{cells.shown(cell)} is not one label")
        if cell not in self._codes:
            if len(self.texts) == limits.MAX_DISTINCT_LABELS:
                raise cells.CellError(index, f"over {len(self.texts):,} labels differ, the limit")
            self._codes[cell] = len(self.texts)
            # A class may be called "none" or "NA"; that is decided with the classes' names.
            blank = cells.is_missing(cell) and not (isinstance(cell, str) and cell.strip())
            self.texts.append(None if blank else cells.label_text(cell))
        return self._codes[cell]


def gather(
    sheet: Sheet, readers: Sequence[Numbers | Categories], on_progress: Callable[[float], None]
) -> None:
    start = 0
    for share, block in sheet.blocks([c for reader in readers for c in reader.columns]):
        count = len(block[0])
        for reader in readers:
            reader.read(block[: len(reader.columns)], start)
            block = block[len(reader.columns) :]
        start += count
        on_progress(share)


def keep_rows(array: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """`array[kept]`, in the array's own memory."""
    if kept.all():
        return array
    end = 0
    for rows in row_blocks(array):
        part = array[rows][kept[rows]]
        array[end : end + len(part)] = part
        end += len(part)
    return array[:end]


@contextlib.contextmanager
def _placing(sheet: Sheet, column: int, start: int) -> Iterator[None]:
    try:
        yield
    except cells.CellError as error:
        place = sheet.place(start + error.index)
        raise ValueError(f"{place}, column {cells.shown(sheet.columns[column])}: {error}") from None

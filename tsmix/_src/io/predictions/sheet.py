"""What every format becomes: one Arrow table, with a name and the first cells of each column."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from . import cells, limits, names

Columns = Sequence[int]


class Sheet:
    """Columns go by position. A field of objects gives one for each key, named as in `p.cat`."""

    path: str
    format: str
    suffixes: tuple[str, ...]
    decimal, has_header = ".", True
    class_names: Sequence[str] = ()
    axes: tuple[int, ...] = ()  # of an array, over which its rows lie
    is_disposable = False  # whether a column is dropped once it is read, to spare memory
    order: pa.Array | None = None  # the rows to read, to match another file's

    def __init__(self, titles: Iterable[str], fields: Iterable[Any]) -> None:
        self.fields, self.names, self.head, self.paths = list(fields), [], [], []
        for field, (name, array) in enumerate(zip(titles, self.fields, strict=False)):
            count = min(
                200, 2 + 2**21 * len(array) // (array.nbytes or 1), 2**19 // len(self.fields)
            )
            first = [None]
            with contextlib.suppress(ValueError, OverflowError):  # a time that Python cannot hold
                first = cells.objects(array[:count])
            keys = dict.fromkeys(key for cell in first for key in cells.keys(cell))
            is_vector = {"type", "values"} <= set(keys) <= {"type", "size", "indices", "values"}
            for key in ["values"] if is_vector else keys or [None]:  # a vector is Spark's
                self.names.append(name if key is None or is_vector else f"{name}.{key}")
                self.head.append([cells.part(cell, key) for cell in first])
                self.paths.append((field, key))
            limits.require(len(self.names), "columns")
        if not any(self.head):
            raise ValueError("it has no rows")
        self.free = list(range(len(self.names)))  # the columns that have no meaning yet
        self._objects: dict[int, list[Any]] = {}

    def claim(self, columns: list[int]) -> list[int]:
        self.free = sorted(set(self.free) - set(columns))
        return columns

    def matching(self, pattern: str, among: Columns | None = None) -> list[int]:
        among = self.free if among is None else among
        return [column for column in among if names.matches(pattern, self.names[column])]

    def flatten(self, axes: tuple[int, ...]) -> None:
        """Makes rows of the leading `axes`, in a format that has them."""

    def column(self, column: int) -> Any:
        field, key = self.paths[column]
        array = self.fields[field]
        if key is not None:
            found = self._objects[field] = self._objects.get(field) or cells.objects(array)
            (array,) = text_fields(([cells.part(cell, key)] for cell in found), 1)
        return array if self.order is None else array.take(self.order)

    def take_matrix(self, column: int) -> np.ndarray | None:
        """A column of lists as floats that may be written over, if that needs no copy."""
        return None

    def length(self, column: int) -> int:
        """Of the column's first list; 0 if it holds none."""
        return next((len(x) for x in self.head[column] if isinstance(x, list) and x), 0)

    def listing(self, columns: Columns = (), most: int = 24) -> str:
        shown = [cells.shown(self.names[c]) for c in columns or range(len(self.names))]
        if len(shown) > most:
            return f"{shown[0]} to {shown[-1]} ({len(shown)} columns)"
        return ", ".join(shown)

    def place(self, row: Any) -> str:
        row = int(row if self.order is None else self.order[row].as_py() or 0)
        return f"row {row + 1} ({self._locate(row)})"

    def among(self, kept: np.ndarray) -> Callable[[Any], str]:
        """`place`, for rows that are counted among the `kept` ones."""
        return lambda row: self.place(np.flatnonzero(kept)[row])

    def _locate(self, row: int) -> str:
        return f"index {row}"

    def rewrite(self, file: IO[bytes], columns: Columns, new: np.ndarray, kept: np.ndarray) -> None:
        """Writes the `kept` rows with `new` scores: `[rows, columns]`, or lists `[rows, 1, K]`."""
        raise NotImplementedError


def text_fields(rows: Iterator[Sequence[Any]], width: int) -> list[pa.ChunkedArray]:
    blocks, count = [], 0
    while block := list(itertools.islice(rows, min(1024, 1 + 2**19 // (width or 1)))):
        limits.require(count := count + len(block) * width, "values")
        blocks.append(list(map(_text_array, zip(*block, strict=True))))
    return list(map(pa.chunked_array, zip(*blocks, strict=True)))


def _text_array(column: Sequence[Any]) -> pa.Array:
    with contextlib.suppress(pa.ArrowException, UnicodeError):
        return pa.array(column, pa.string()).fill_null("")
    dump = json.JSONEncoder(default=str).encode
    texts = (x if isinstance(x, str) else "" if x is None else dump(x) for x in column)
    # JSON can hold half an emoji, but Arrow cannot.
    return pa.array((text.encode(errors="replace") for text in texts), pa.string())


@contextlib.contextmanager
def damaged(what: str, *spared: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each decoder has its own
        if isinstance(error, (MemoryError, *spared)) or getattr(error, "errno", None) == 28:
            raise
        raise ValueError(f"{what} is truncated or damaged ({error})") from error

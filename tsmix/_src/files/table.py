"""What every format becomes: named Arrow columns, with what the user says about reading them."""

import contextlib
import dataclasses
import errno
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tsmix._src.files import arrow, cells, names

LIMITS = {"bytes": 2**34, "values": 2**30, "columns": 100_000, "different labels": 10**6}
LIMITS["bytes of costs"] = 2**26
# Real predictions compress by less than ten. Past this size and ratio a file is refused at once.
_FREE_BYTES, _MAX_RATIO = 2**28, 500
_ENCODER = json.JSONEncoder(default=str)

Columns = Sequence[int]
# A column's new floats or texts: [rows], lists [rows, k], or for sentences a list for each row.
# A cell stays as it is where its new value is NaN.
Changes = Mapping[int, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """All but the last four are flags of the commands."""

    kind: str | None = None
    score_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    predicted_column: str | None = None
    weight_column: str | None = None
    no_weights: bool = False
    counts: bool = False
    case_column: str | None = None
    class_axis: int | str | None = None
    member_axis: int | None = None
    votes: bool = False
    multilabel: bool = False
    positive_class: str | None = None
    by: str | None = None
    feature_columns: Sequence[str] = ()
    labels: str | None = None
    encoding: str | None = None
    classes: Sequence[str] = ()
    trust_order: bool = False
    first_label: int = 0
    ignore_label: Sequence[str] = ()
    missing_value: Sequence[float] = ()
    drop_missing: bool = False
    clip: float | None = None
    require_labels: bool = False
    require_classes: bool = False
    require_support: bool = False
    some_labels: bool = False  # whether a row may lack its label


class Categories(NamedTuple):
    """`codes` are `[N, k]` indices into `texts`, whose last one is for no cell at all."""

    texts: list[str]
    codes: np.ndarray
    name: str


class Choices(NamedTuple):
    """A new column: places among `names`, with -1 for none; or `[N, K]` flags, for sets of them."""

    chosen: np.ndarray
    names: Sequence[str]
    lengths: np.ndarray | None = None  # how many of them each cell lists, if it is a sentence's

    def cells(self) -> Iterator[Any]:
        names = np.array([*self.names, None], object)
        if self.chosen.ndim == 1:
            found = iter(names[self.chosen])
        else:
            found = (names[:-1][flags].tolist() for flags in self.chosen)
        return found if self.lengths is None else grouped(found, self.lengths)


Added = Mapping[str, Choices]


class Table:
    """Columns go by position. A field of objects gives one for each key, named as in `p.cat`."""

    name: str  # of the file, for messages
    format: str
    suffixes: tuple[str, ...]
    decimal, has_header = ".", True
    class_names: Sequence[str] = ()
    # Where a row of the file holds several predictions, each is a row here.
    axes: tuple[int, ...] = ()  # over which those lie
    owners: np.ndarray | None = None  # each one's sentence or image
    num_members = 1  # so many rows of scores in turn are an ensemble's, for one row of the rest
    may_drop = True  # whether `rewrite` can leave a row out
    is_disposable = False  # whether a column is dropped once it is read, to spare memory
    order: pa.Array | None = None  # the rows to read, to match another file's

    def __init__(self, titles: Iterable[str], fields: Iterable[Any]) -> None:
        self.fields = list(fields)
        self.names: list[str] = []
        self.head: list[list[Any]] = []  # each column's first cells
        self.paths: list[tuple[int, Any]] = []  # each column's field, and its key in the objects
        for field, (name, array) in enumerate(zip(titles, self.fields, strict=False)):
            first = _first_cells(array, min(200, 2**19 // len(self.fields)))
            # Objects in text may gain a key in any row.
            is_open = array.type == pa.string() and any(map(cells.keys, first))
            every = _objects(array) if is_open else first
            keys = dict.fromkeys(key for cell in every for key in cells.keys(cell))
            is_vector = {"type", "values"} <= set(keys) <= {"type", "size", "indices", "values"}
            for key in ["values"] if is_vector else keys or [None]:  # a vector is Spark's
                self.names.append(name if key is None or is_vector else f"{name}.{key}")
                self.head.append([cells.part(cell, key) for cell in first])
                self.paths.append((field, key))
            require_limit(len(self.names), "columns")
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

    def length(self, column: int) -> int:
        """Of the column's first list; 0 if it holds none."""
        return next((len(x) for x in self.head[column] if isinstance(x, list) and x), 0)

    def listing(self, columns: Columns = (), most: int = 2) -> str:
        shown = [cells.shown(self.names[c]) for c in columns or range(len(self.names))]
        if len(shown) > most:
            return f"{shown[0]} to {shown[-1]} ({len(shown)} columns)"
        return ", ".join(shown)

    def place(self, row: Any) -> str:
        row = int(row if self.order is None else self.order[row].as_py() or 0)
        return f"row {row + 1} ({self._locate(row)})"

    def column(self, column: int) -> Any:
        field, key = self.paths[column]
        array = self.fields[field]
        if array is None:
            raise ValueError(f"{self.listing([column])} holds scores; name another column")
        if key is not None:
            self._objects[field] = self._objects.get(field) or list(_objects(array))
            array = text_fields({0: cells.part(x, key)} for x in self._objects[field])[0]
        return array if self.order is None else array.take(self.order)

    def numbers(self, columns: Columns, *, ragged: bool = False) -> np.ndarray:
        """`[N, k]`, with NaN where a cell is missing."""
        for index, column in enumerate(columns):
            flat, lengths = self._entries(column, ragged)
            part = _spread(self._floats(column, spelled_out(flat), lengths), lengths, np.nan)
            if len(columns) == 1:
                return part
            if index == 0:
                matrix = np.empty((len(part), len(columns)), part.dtype, "F")
            matrix[:, index : index + 1] = part
            if self.is_disposable and self.paths[column][1] is None and part.size > 2**16:
                self.fields[self.paths[column][0]] = None
                pa.default_memory_pool().release_unused()
        return matrix

    def categories(self, columns: Columns, spell: Callable = cells.label_text) -> Categories:
        texts: dict[str, int] = {}
        parts = []
        for column in columns:
            flat, lengths = self._entries(column, True)
            if pa.types.is_nested(flat.type):
                raise ValueError(f"{self.listing([column])} has lists in its lists, not classes")
            distinct, codes = arrow.coded(flat)
            require_limit(len(distinct), "different labels")
            found = [texts.setdefault(spell(x), len(texts)) for x in distinct.to_pylist()]
            parts.append(_spread(np.array([*found, -1], np.int32)[codes], lengths, -1))
        return Categories([*texts, ""], np.hstack(parts), self.listing(columns))

    def is_ragged(self, column: int) -> bool:
        """Whether it holds lists of differing lengths."""
        return bool(self.length(column)) and len(set(self._entries(column, True)[1]) - {0}) > 1

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
        """Writes the `kept` rows, as they were but for the `changes` and the `added` columns."""
        raise NotImplementedError

    def _locate(self, row: int) -> str:
        return f"index {row}"

    def _cell(self, column: int, row: Any) -> str:
        return f"{self.place(row)}, column {self.listing([column])}"

    def _entries(self, column: int, ragged: bool) -> tuple[Any, Any]:
        """All of a column's values, and if its cells are lists, how many each has."""
        array, length = self.column(column), self.length(column)
        if not length and [] not in self.head[column]:
            return array, None
        array = spelled_out(array)
        if array.type == pa.string() and any(map(cells.is_numeric, self.head[column])):
            words = pc.replace_substring_regex(_without_gaps(array), cells.LIST_MARKS, " ")
            array = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(words))
        flat, lengths = entries(array)
        uneven = (lengths != length) & (lengths > 0)
        if uneven.any() and not ragged:
            cell = self._cell(column, uneven.argmax())
            raise ValueError(f"{cell} is not a list of {length} numbers")
        return flat, lengths

    def _floats(self, column: int, flat: Any, lengths: Any) -> np.ndarray:
        """Arrow converts them, or else `cells` does."""
        with contextlib.suppress(pa.ArrowException):
            plain = _without_gaps(flat) if flat.type == pa.string() else flat
            if flat.type == pa.string() and self.decimal == ",":  # and a dot may part thousands
                plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
            dtype = np.float32 if flat.type in ("float16", "float32") else np.float64
            return arrow.to_numpy(plain, dtype, np.nan)
        found = np.empty(len(flat))
        thousands = re.compile(rf"\s*[+-]?[1-9]\d?\d?([^\deE{self.decimal}]\d\d\d)+\s*")
        for index, cell in enumerate(flat.to_pylist()):
            found[index] = cells.number(cell)
            unclear = thousands.fullmatch(str(cell))
            if unclear or (np.isnan(found[index]) and not cells.is_missing(cell)):
                row = index if lengths is None else np.sum(lengths.cumsum() <= index)
                cause = "may be a decimal or thousands" if unclear else "is not a number"
                raise ValueError(f"{self._cell(column, row)}: {cells.shown(cell)} {cause}")
        return found


def text_fields(records: Iterator[Mapping[Any, Any]]) -> dict[Any, pa.ChunkedArray]:
    """A column of text for each key that has a value in any record."""
    fields: dict[Any, list[pa.Array]] = {}
    count = 0
    for first in records:
        block = [first, *itertools.islice(records, min(1023, 2**19 // (len(first) + 1)))]
        keys = dict.fromkeys(key for x in block for key in x if x[key] is not None)
        require_limit(len(keys | fields), "columns")
        require_limit((count + len(block)) * len(keys | fields), "values")
        for key in fields | keys:
            if key not in fields:
                fields[key] = [pa.repeat(arrow.text_array([""])[0], count)]
            fields[key].append(arrow.text_array([_text(x.get(key, "")) for x in block]))
        count += len(block)
    return {key: pa.chunked_array(parts) for key, parts in fields.items()}


def entries(array: Any) -> tuple[Any, np.ndarray]:
    """Those of a column's lists, and how many each list has."""
    array = spelled_out(array)
    if array.type != pa.string():
        return pc.list_flatten(array), arrow.to_numpy(pc.list_value_length(array), int)
    lists = [x if isinstance(x, list) else [] for x in _objects(array)]
    flat = arrow.text_array(map(_text, itertools.chain.from_iterable(lists)))
    return flat, np.array(list(map(len, lists)))


def grouped(values: Iterable[Any], lengths: np.ndarray) -> Iterator[list[Any]]:
    rest = iter(values)
    return (list(itertools.islice(rest, length)) for length in lengths)


def spelled_out(array: Any) -> Any:
    """A dictionary of text as plain text, if it is not far larger so."""
    if not pa.types.is_dictionary(array.type):
        return array
    require_size(array.nbytes, arrow.size_as_text(array))
    return array.cast(array.type.value_type)


def require_limit(count: int, units: str) -> None:
    if count > LIMITS[units]:
        raise ValueError(f"it holds over {LIMITS[units]:,} {units}, the limit")


def require_size(packed: int, unpacked: int) -> None:
    require_limit(unpacked, "bytes")
    if unpacked > max(_FREE_BYTES, _MAX_RATIO * packed):
        raise ValueError(f"it unpacks to over {_MAX_RATIO} times its size, the limit; unpack it")


class _NamedError(ValueError):
    """Its message begins with a file's name."""


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except _NamedError:
        raise
    except RecursionError:
        raise _NamedError(f"{name}: a value is nested too deeply; flatten or remove it") from None
    except (ValueError, pa.ArrowNotImplementedError) as error:
        raise _NamedError(f"{name}: {error}") from error


@contextlib.contextmanager
def damaged(what: str, *spared: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each decoder has its own
        if isinstance(error, (MemoryError, *spared)) or getattr(error, "errno", 0) == errno.ENOSPC:
            raise
        raise ValueError(f"{what} is truncated or damaged ({error})") from error


def _first_cells(array: Any, most: int) -> list[Any]:
    """They tell what a column holds, so they start at its first value if that comes late."""
    found, size = [], 0
    try:
        for cell in array[:most]:
            found.append(cells.parsed(cell.as_py()))
            size += len(str(found[-1]))
            if size > 2**21 and len(found) > 1:
                break
        if len(array) > most and all(map(cells.is_missing, found)):
            plain = _without_gaps(array) if array.type == pa.string() else array
            later = array.filter(pc.invert(pc.is_null(plain, nan_is_null=True)))
            return _first_cells(later[:most], most) or found
    except (ValueError, OverflowError, pa.ArrowException):  # a type that Python cannot hold
        return [None]
    return found


def _objects(array: Any) -> Iterator[Any]:
    array = spelled_out(array)
    for start in range(0, len(array), 1024):
        yield from map(cells.parsed, array[start : start + 1024].to_pylist())


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    return "" if cell is None else _ENCODER.encode(cell)


def _spread(flat: np.ndarray, lengths: Any, fill: float) -> np.ndarray:
    if lengths is None or lengths.min() == lengths.max() > 0:
        return flat.reshape(len(flat if lengths is None else lengths), -1)
    width = max(1, int(lengths.max()))
    require_limit(len(lengths) * width, "values")
    rows = np.full((len(lengths), width), fill, flat.dtype)
    rows[np.arange(width) < lengths[:, None]] = flat
    return rows


def _without_gaps(text: Any) -> Any:
    text = pc.ascii_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), arrow.text_array(cells.MISSING)), pa.NA, text)

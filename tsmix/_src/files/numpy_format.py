"""NumPy's .npz and .npy. Nothing is unpickled."""

import math
import types
import warnings
import zipfile
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from tsmix._src.files import arrow, cells, names
from tsmix._src.files.table import (
    Added,
    Changes,
    Columns,
    Table,
    damaged,
    require_limit,
    require_size,
)


class Layout(NamedTuple):
    """Without a class axis, each value is a lone score, as a mask's are."""

    shape: tuple[int, ...]
    class_axis: int | None
    member_axis: int | None

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self._inner)

    @property
    def num_members(self) -> int:
        return 1 if self.member_axis is None else self.shape[self.member_axis]

    @property
    def is_usual(self) -> bool:
        """Whether any members come first, and each has its rows before its classes."""
        return self.member_axis is None or (self.member_axis == 0 and self.class_axis != 1)

    @property
    def of_one_member(self) -> "Layout":
        shape, classes, members = self
        if members is None:
            return self
        classes = None if classes is None else classes - (classes > members)
        return Layout(shape[:members] + shape[members + 1 :], classes, None)

    @property
    def _inner(self) -> list[int]:
        return [axis for axis in (self.member_axis, self.class_axis) if axis is not None]

    def has_one_a_row(self, array: np.ndarray) -> bool:
        """Whether it lies as the rows do, but for axes of length 1."""
        return array.squeeze().shape == tuple(size for size in self.rows if size != 1)

    def as_rows(self, array: np.ndarray) -> np.ndarray:
        """An array that does not lie as the scores or the rows do stays as it is."""
        if not self.shape or not array.size:
            return array
        for layout in (self, self.of_one_member):
            if array.shape == layout.shape:
                moved = np.moveaxis(array, layout._inner, range(-len(layout._inner), 0))
                return moved.reshape(-1, *([] if self.class_axis is None else moved.shape[-1:]))
        if self.has_one_a_row(array):
            return array.reshape(-1)
        if array.shape[: len(self.rows)] == self.rows:
            return array.reshape(-1, *array.shape[len(self.rows) :])
        return array

    def from_rows(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if not self.shape:
            return rows.reshape(shape)
        array = np.empty(rows.size, rows.dtype)
        array[self.as_rows(np.arange(rows.size).reshape(shape)).ravel()] = rows.ravel()
        return array.reshape(shape)


class ArrayTable(Table):
    """A lone array is named after its file. Arrays of more axes are rows once `arrange`d."""

    def __init__(self, file: IO[bytes], lone_name: str | None) -> None:
        self.format = ".npz" if lone_name is None else ".npy"
        self.suffixes = (self.format,)
        size = file.seek(0, 2)
        self.arrays = _archive(file) if lone_name is None else {lone_name: _array(file, size)}
        for name, array in self.arrays.items():
            if names.matches(names.CLASSES, name) and array.ndim == 1:
                self.class_names = list(map(cells.label_text, array[:100_000]))
        self._rows, self._layout = self.arrays, Layout((), None, None)
        super().__init__(self._rows, map(_as_column, self._rows.values()))

    def arrange(self, layout: Layout) -> None:
        self._layout, self.axes, self.num_members = layout, layout.rows, layout.num_members
        self._rows = {name: layout.as_rows(array) for name, array in self.arrays.items()}
        fields = {name: _as_column(array) for name, array in self._rows.items()}
        if len(self.axes) > 1:
            self.owners = np.arange(self.axes[0], dtype=np.int32).repeat(math.prod(self.axes[1:]))
            for name, array in self._rows.items():  # what is said of an image holds for its pixels
                if array.shape == self.axes[:1] and not names.matches(names.CLASSES, name):
                    fields[name] = arrow.repeated(fields[name], self.owners)
        super().__init__(fields, fields.values())

    def column(self, column: int) -> Any:
        array, name = super().column(column), self.names[column]
        if array.type == pa.null():
            found = self.arrays[name]
            raise ValueError(f"{name!r} is {found.dtype} of shape {found.shape}, not rows of reals")
        return array

    def numbers(self, columns: Columns, *, ragged: bool = False) -> np.ndarray:
        array: Any = self._rows.get(self.names[columns[0]], np.empty(0))
        is_ready = array.ndim == 2 and array.size and array.dtype in (np.float32, np.float64)
        if is_ready and self.order is None and len(columns) == 1:
            return array  # only scores are written over, and `rewrite` replaces those
        return super().numbers(columns, ragged=ragged)

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
        arrays, layout = dict(self.arrays), self._layout
        if not kept.all():
            arrays |= {name: x[kept] for name, x in self._rows.items() if x.shape[:1] == kept.shape}
            layout = Layout((), None, None)
        for column, values in changes.items():
            old = arrays[self.names[column]]
            arrays[self.names[column]] = layout.from_rows(_typed_like(old, values), old.shape)
        for title, (chosen, texts, _) in added.items():
            new = chosen if chosen.ndim > 1 else np.array([*texts, ""])[chosen]
            arrays[title] = new.reshape(*layout.rows or (-1,), *new.shape[1:])
            if new.ndim > 1 and layout.member_axis is None and layout.class_axis is not None:
                arrays[title] = np.moveaxis(arrays[title], -1, layout.class_axis)
        if self.format == ".npy":
            npy.write_array(file, arrays[self.names[0]], allow_pickle=False)
            return
        # Without `seek`, which a gzip stream offers but cannot do.
        forward: Any = types.SimpleNamespace(write=file.write, flush=file.flush)
        with zipfile.ZipFile(forward, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)


def _as_column(array: np.ndarray) -> pa.Array:
    if array.ndim not in (1, 2) or array.dtype.kind not in "biufUS" or not array.size:
        return pa.nulls(min(1, array.size))
    flat = arrow.from_numpy(array.astype(np.float64) if array.dtype.char == "g" else array)
    if len(flat) == len(array):
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, array.shape[1])


def _typed_like(old: np.ndarray, values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        is_narrow = old.dtype in (np.float16, np.float32)
        return values.astype(np.float32 if is_narrow else np.float64, copy=False)
    if old.dtype.kind == "U":
        return values.astype(str)
    if old.dtype.kind == "S":
        return np.strings.encode(values.astype(str))
    numbers = {text: cells.number(text) for text in set(values.flat)}
    return np.array(list(map(numbers.get, values.flat)), old.dtype)


def _archive(file: IO[bytes]) -> dict[str, np.ndarray]:
    with damaged("it"):
        archive = zipfile.ZipFile(file)
        members = {x.filename: (archive.open(x), x.file_size) for x in archive.infolist()}
    if any(name.endswith(".pkl") for name in members):
        raise ValueError("it holds a pickle, which could run code; save with numpy.savez")
    if not members or not all(name.endswith(".npy") for name in members):
        raise ValueError("it is a zip archive, but not an .npz; unpack it, or save it as CSV")
    require_size(file.seek(0, 2), sum(length for _, length in members.values()))
    return {name[:-4]: _array(*member) for name, member in members.items()}


def _array(file: IO[bytes], size: int) -> np.ndarray:
    with damaged("it"), warnings.catch_warnings(action="ignore"):  # of a header that is no literal
        file.seek(0)
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds an object array, a pickle that could run code; use astype(str)")
    require_limit(math.prod(shape), "values")
    with damaged("it"), warnings.catch_warnings(action="ignore"):
        if math.prod(shape) * max(1, dtype.itemsize) > size:
            raise EOFError(f"too short for an array of shape {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)

"""NumPy's .npz and .npy. Nothing is unpickled."""

import math
import types
import warnings
import zipfile
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from . import cells, limits, names
from .contents import ReadOptions
from .sheet import Columns, Sheet, damaged


class ArraySheet(Sheet):
    """A lone array is named after its file. Scores `[batch, length, K]` are that many rows."""

    def __init__(self, file: IO[bytes], lone_name: str | None, options: ReadOptions) -> None:
        self.format = ".npz" if lone_name is None else ".npy"
        self.suffixes, size = (self.format,), file.seek(0, 2)
        self._arrays = (
            _archive(file, size) if lone_name is None else {lone_name: _array(file, size)}
        )
        for name, array in self._arrays.items():
            if names.matches(names.CLASSES, name) and array.ndim == 1:
                self.class_names = list(map(cells.label_text, array[:100_000]))
            if array.ndim > 2 and (lone_name or name in options.score_columns or names.kind(name)):
                self.axes = self.axes or array.shape[:-1]
        self.flatten(self.axes)

    def flatten(self, axes: tuple[int, ...]) -> None:
        self._rows = {
            name: x.reshape(math.prod(axes), *x.shape[len(axes) :])
            if axes and x.shape[: len(axes)] == axes
            else x
            for name, x in self._arrays.items()
        }
        super().__init__(self._rows, map(_arrow, self._rows.values()))

    def column(self, column: int) -> Any:
        if (array := super().column(column)).type == pa.null():
            found = self._arrays[name := self.names[column]]
            raise ValueError(f"{name!r} is {found.dtype} of shape {found.shape}, not rows of reals")
        return array

    def take_matrix(self, column: int) -> np.ndarray | None:
        array = self._rows[self.names[column]]
        is_ready = array.ndim == 2 and array.size and array.dtype in (np.float32, np.float64)
        return array if is_ready and self.is_disposable else None

    def rewrite(self, file: IO[bytes], columns: Columns, new: np.ndarray, kept: np.ndarray) -> None:
        arrays = self._arrays | {
            name: x[kept]
            for name, x in self._rows.items()
            if x.shape[:1] == kept.shape and not kept.all()
        }
        for column, values in zip(columns, new.swapaxes(0, 1), strict=True):
            old = arrays[self.names[column]]
            dtype = np.float32 if old.dtype in (np.float16, np.float32) else np.float64
            arrays[self.names[column]] = values.astype(dtype, copy=False).reshape(old.shape)
        if self.format == ".npy":
            return npy.write_array(file, arrays[self.names[0]], allow_pickle=False)
        # Without `seek`, which a gzip stream offers but cannot do.
        forward: Any = types.SimpleNamespace(write=file.write, flush=file.flush)
        with zipfile.ZipFile(forward, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)


def _arrow(array: np.ndarray) -> pa.Array:
    if array.ndim not in (1, 2) or array.dtype.kind not in "biufUS" or not array.size:
        return pa.nulls(min(1, array.size))
    dtype = np.float64 if array.dtype.char == "g" else array.dtype.newbyteorder("=")
    flat = pa.array(array.astype(dtype, copy=False).ravel())
    return (
        flat if len(flat) == len(array) else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])
    )


def _archive(file: IO[bytes], size: int) -> dict[str, np.ndarray]:
    with damaged("it"):
        archive = zipfile.ZipFile(file)
        members = {x.filename: (archive.open(x), x.file_size) for x in archive.infolist()}
    if any(name.endswith(".pkl") for name in members):
        raise ValueError("it holds a pickle, which could run code; save with numpy.savez")
    if not members or not all(name.endswith(".npy") for name in members):
        raise ValueError("it is a zip archive, but not an .npz; unpack it, or save it as CSV")
    limits.require_size(size, sum(length for _, length in members.values()))
    return {name[:-4]: _array(*member) for name, member in members.items()}


def _array(file: IO[bytes], size: int) -> np.ndarray:
    with damaged("it"), warnings.catch_warnings(action="ignore"):  # of a header that is no literal
        file.seek(0)
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds an object array, a pickle that could run code; use astype(str)")
    limits.require(math.prod(shape), "values")
    with damaged("it"), warnings.catch_warnings(action="ignore"):
        if math.prod(shape) * max(1, dtype.itemsize) > size:
            raise EOFError(f"too short for an array of shape {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)

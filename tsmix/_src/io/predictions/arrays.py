"""NumPy's .npz and .npy. Nothing is unpickled."""

import contextlib
import math
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tsmix._src.io.predictions import cells, limits, names
from tsmix._src.io.predictions.sheet import PREVIEW_ROWS, Column, Sheet


class ArraySheet(Sheet):
    """A lone array is one column, named after its file."""

    def __init__(self, file: IO[bytes], lone_name: str | None) -> None:
        self._lone = lone_name is not None
        self.format = ".npy" if self._lone else ".npz"
        self.suffixes = (self.format,)
        size = file.seek(0, 2)
        if lone_name is None:
            self._arrays = _read_archive(file, size)
        else:
            self._arrays = {lone_name: _read_array(file, size)}
        self.columns = list(self._arrays)
        for name, array in self._arrays.items():
            if names.matches(names.CLASSES, name) and array.ndim == 1:
                self.class_names = [cells.label_text(cell) for cell in array[: limits.MAX_COLUMNS]]

    def preview(self, column: int) -> Column:
        return self._column(column)[:PREVIEW_ROWS]

    def blocks(self, columns: Sequence[int]) -> Iterator[tuple[float, list[Column]]]:
        block: list[Column] = [self._column(column) for column in columns]
        lengths = {self.columns[c]: len(array) for c, array in zip(columns, block, strict=True)}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"its arrays have different numbers of rows: {lengths}")
        if len(block[0]):
            yield 1.0, block

    def rewrite(
        self, file: IO[bytes], columns: Sequence[int], values: np.ndarray, kept: np.ndarray
    ) -> None:
        arrays = {
            name: array[kept] if array.shape[:1] == kept.shape and not kept.all() else array
            for name, array in self._arrays.items()
        }
        for column, new in zip(columns, np.split(values, len(columns), axis=1), strict=True):
            old = arrays[self.columns[column]]
            dtype = np.float32 if old.dtype in (np.float16, np.float32) else np.float64
            arrays[self.columns[column]] = new.astype(dtype, copy=False).reshape(old.shape)
        if self._lone:
            npy.write_array(file, arrays[self.columns[0]], allow_pickle=False)
            return
        with zipfile.ZipFile(_Forward(file), "w") as archive:  # type: ignore[call-overload]
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)

    def _column(self, column: int) -> np.ndarray:
        array = self._arrays[self.columns[column]]
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufUS" or 0 in array.shape[1:]:
            raise ValueError(
                f"{self.columns[column]!r} is {array.dtype} of shape {array.shape}; it must hold "
                "real numbers or names, as [rows] or [rows, classes]"
            )
        if array.dtype.kind == "f" and (array.dtype.itemsize > 8 or not array.dtype.isnative):
            array = array.astype(np.float64)
        return array[:, 0] if array.shape[1:] == (1,) else array


class _Forward:
    """Hides `seek`, which a gzip stream offers but cannot do."""

    def __init__(self, file: IO[bytes]) -> None:
        self.write, self.flush = file.write, file.flush


def _read_archive(file: IO[bytes], size: int) -> dict[str, np.ndarray]:
    with _reading():
        archive = zipfile.ZipFile(file)
    members = archive.infolist()
    if any(member.filename.endswith(".pkl") for member in members):
        raise ValueError("it holds a pickle, which could run code; save with numpy.savez")
    if not members or not all(member.filename.endswith(".npy") for member in members):
        raise ValueError("it is a zip archive, but not an .npz; unpack it, or save it as CSV")
    limits.require_columns(len(members))
    limits.require_size(size, sum(member.file_size for member in members))
    arrays = {}
    for member in members:
        with _reading():
            stream = archive.open(member)
        arrays[member.filename.removesuffix(".npy")] = _read_array(stream, member.file_size)
    return arrays


def _read_array(file: IO[bytes], size: int) -> np.ndarray:
    with _reading():
        file.seek(0)
        first = npy.read_magic(file) == (1, 0)
        read_header: Any = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds an object array, a pickle that could run code; convert it with astype(str) "
            "or astype(float) before saving"
        )
    limits.require_values(math.prod(shape))
    if math.prod(shape) * max(1, dtype.itemsize) > size:
        raise ValueError(f"it is truncated: too short for an array of shape {shape}")
    with _reading():
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of a header that is no Python literal
            yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own types
        raise ValueError(f"it is truncated or damaged ({error})") from error

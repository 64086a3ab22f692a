"""NumPy's .npz and .npy, and Parquet. Nothing is unpickled."""

import itertools
import json
import math
import re
import types
import warnings
import zipfile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib import format as npy

from tsmix._src.files import arrow, cells, names
from tsmix._src.files.table import (
    Changes,
    Columns,
    ReadOptions,
    Table,
    damaged,
    require_limit,
    require_size,
)


class ArrayTable(Table):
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
                self.shape = self.shape or array.shape
        self.flatten(self.shape[:-1])

    def has_masks(self, shape: tuple[int, ...]) -> bool:
        found = self.matching("|".join(names.LABELS[:2])) if self.format == ".npz" else [0]
        masks = self._arrays[self.names[found[0]]] if found else np.empty(0)
        if masks.shape != shape or masks.dtype.kind not in "biuf":
            return False
        is_on = masks == (255 if (masks == 255).any() else 1)
        is_one_hot = any((is_on.sum(axis) == 1).all() for axis in range(len(shape)))
        return (
            bool((is_on | (masks == 0)).all() and is_on.sum(-1).max(initial=0) > 1)
            and not is_one_hot
        )

    def flatten(self, axes: tuple[int, ...]) -> None:
        self.axes, self._rows = axes, dict(self._arrays)
        for name, array in self._arrays.items():
            if axes and array.shape[: len(axes)] == axes:
                self._rows[name] = array.reshape(math.prod(axes), *array.shape[len(axes) :])
        super().__init__(self._rows, map(_as_column, self._rows.values()))

    def column(self, column: int) -> Any:
        array, name = super().column(column), self.names[column]
        if array.type == pa.null():
            found = self._arrays[name]
            raise ValueError(f"{name!r} is {found.dtype} of shape {found.shape}, not rows of reals")
        return array

    def numbers(self, columns: Columns, *, ragged: bool = False) -> np.ndarray:
        array: Any = self._rows.get(self.names[columns[0]], np.empty(0))
        is_ready = array.ndim == 2 and array.size and array.dtype in (np.float32, np.float64)
        if is_ready and self.order is None and len(columns) == 1:
            return array  # only scores are written over, and `rewrite` replaces those
        return super().numbers(columns, ragged=ragged)

    def rewrite(self, file: IO[bytes], changes: Changes, kept: np.ndarray) -> None:
        arrays = self._arrays | {
            name: x[kept]
            for name, x in self._rows.items()
            if x.shape[:1] == kept.shape and not kept.all()
        }
        for column, values in changes.items():
            old = arrays[self.names[column]]
            arrays[self.names[column]] = _typed_like(old, values).reshape(old.shape)
        if self.format == ".npy":
            return npy.write_array(file, arrays[self.names[0]], allow_pickle=False)
        # Without `seek`, which a gzip stream offers but cannot do.
        forward: Any = types.SimpleNamespace(write=file.write, flush=file.flush)
        with zipfile.ZipFile(forward, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)


class ParquetTable(Table):
    """Long texts stay in their dictionaries, so that one that many rows share is held once."""

    format, suffixes = "Parquet", (".parquet", ".pq")

    def __init__(self, file: IO[bytes]) -> None:
        with damaged("its Parquet"):
            stored = pq.read_metadata(file)
            groups = map(stored.row_group, range(stored.num_row_groups))
            chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        values = sum(chunk.num_values for chunk in chunks)
        require_limit(values, "values")
        unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
        require_size(file.seek(0, 2), max(unpacked, 4 * values))
        with damaged("its Parquet"):
            texts = {x.path_in_schema for x in chunks if x.physical_type == "BYTE_ARRAY"}
            # Arrow cannot make a dictionary of these.
            texts -= {x.path_in_schema for x in chunks if "DELTA" in str(x.encodings)}
            self._texts = sorted(texts)
            shared = _with_long_texts(file, self._texts)
            self._file = pq.ParquetFile(file, pre_buffer=False, read_dictionary=shared)
            table = self._read()
        for field in table.columns:
            if field.type.num_fields:  # lists and objects are spelled out when they are read
                require_size(field.nbytes, arrow.size_as_text(field))
        super().__init__(table.column_names, map(_plain, table.columns))

    def _read(self) -> pa.Table:
        """A group at a time, as dictionaries inside lists must be."""
        groups = list(map(self._file.read_row_group, range(self._file.num_row_groups)))
        return pa.concat_tables(groups) if groups else self._file.read()

    def rewrite(self, file: IO[bytes], changes: Changes, kept: np.ndarray) -> None:
        # Arrow cannot filter every type, but it can slice them all.
        runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist()
        whole = self._read()
        table = pa.concat_tables(whole[start:end] for start, end in runs)
        fields, columns = list(table.schema), table.columns
        for column, values in changes.items():
            field, key = self.paths[column]
            array = _with_values(pa.concat_arrays(columns[field].chunks), key, values)
            fields[field] = fields[field].with_type(array.type)
            columns[field] = pa.chunked_array([array])
        with pq.ParquetWriter(
            file,
            pa.schema(fields),
            use_dictionary=self._texts,
            dictionary_pagesize_limit=2**30,  # past it, a shared text is written for each row
            use_deprecated_int96_timestamps=any(
                x.physical_type == "INT96" for x in self._file.schema
            ),
            store_schema=False,  # the file's own, with its own types of text, is in its metadata
        ) as writer:
            writer.write_table(pa.Table.from_arrays(columns, schema=writer.schema))
            writer.add_key_value_metadata(self._file.metadata.metadata or {})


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
    if old.dtype.kind in "US":
        return (
            values.astype(str) if old.dtype.kind == "U" else np.strings.encode(values.astype(str))
        )
    numbers = {text: cells.number(text) for text in set(values.flat)}
    return np.array(list(map(numbers.get, values.flat)), old.dtype)


def _archive(file: IO[bytes], size: int) -> dict[str, np.ndarray]:
    with damaged("it"):
        archive = zipfile.ZipFile(file)
        members = {x.filename: (archive.open(x), x.file_size) for x in archive.infolist()}
    if any(name.endswith(".pkl") for name in members):
        raise ValueError("it holds a pickle, which could run code; save with numpy.savez")
    if not members or not all(name.endswith(".npy") for name in members):
        raise ValueError("it is a zip archive, but not an .npz; unpack it, or save it as CSV")
    require_size(size, sum(length for _, length in members.values()))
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


def _with_long_texts(file: IO[bytes], paths: list[str]) -> list[str]:
    """Those of the columns that may have some. A group's first row brings its whole dictionary."""
    parquet = pq.ParquetFile(file, pre_buffer=False, read_dictionary=paths)
    short = set(paths) & set(parquet.schema_arrow.names)
    for group in range(parquet.num_row_groups):
        for first in itertools.islice(parquet.iter_batches(1, [group], sorted(short)), 1):
            for name, array in zip(first.schema.names, first.columns, strict=True):
                is_text = isinstance(array, pa.DictionaryArray) and len(array.dictionary)
                if is_text and pc.max(pc.binary_length(array.dictionary)).as_py() > 100:
                    short.discard(name)
    return [path for path in paths if path not in short]


def _plain(array: Any) -> Any:
    """Text has many types in Arrow, but most of its functions take few. Times are text too."""
    if re.match(r"(large_)?string|time|date|duration", str(array.type)):
        return array.cast(pa.string())
    is_texts = re.match(r"\w*list<\w+: (dictionary<values=)?(large_)?string", str(array.type))
    return array.cast(pa.list_(pa.string())) if is_texts else array


def _with_values(old: pa.Array, key: Any, values: np.ndarray) -> pa.Array:
    """As `cells.replaced`, for a whole column whose lists are of one length."""
    if isinstance(old, pa.StructArray):
        parts = dict(zip((field.name for field in old.type), old.flatten(), strict=True))
        parts[key] = _with_values(parts[key], None, values)
        return pa.StructArray.from_arrays(list(parts.values()), list(parts))
    if old.type.num_fields:
        entries = _with_values(old.flatten(), key, values.ravel())
        return pa.FixedSizeListArray.from_arrays(entries, len(entries) // len(old))
    if key is not None or values.ndim > 1:  # objects or lists in text
        pairs = zip(old.to_pylist(), values.tolist(), strict=True)
        return arrow.text_array(json.dumps(cells.replaced(cell, key, x)) for cell, x in pairs)
    is_class = values.dtype == object and pa.types.is_primitive(old.type)
    keeps_type = is_class or old.type == pa.float32()
    return arrow.from_numpy(values).cast(old.type) if keeps_type else arrow.from_numpy(values)

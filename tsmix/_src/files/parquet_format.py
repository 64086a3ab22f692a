"""Parquet. Long texts stay in their dictionaries, so that one that many rows share is held once."""

import itertools
import json
import re
import urllib.parse
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tsmix._src.files import arrow, cells
from tsmix._src.files.table import (
    Added,
    Changes,
    Choices,
    Table,
    damaged,
    naming,
    require_limit,
    require_size,
)


class ParquetTable(Table):
    format, suffixes = "Parquet", (".parquet", ".pq")

    def __init__(self, file: pa.NativeFile) -> None:
        self._texts = _checked_texts(file)
        with damaged("its Parquet"):
            shared = _with_long_texts(file, self._texts)
            self._file = pq.ParquetFile(file, pre_buffer=False, read_dictionary=shared)
            table = _read(self._file)
        for field in table.columns:
            if field.type.num_fields:  # lists and objects are spelled out when they are read
                require_size(field.nbytes, arrow.size_as_text(field))
        super().__init__(table.column_names, map(_plain, table.columns))

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
        # Arrow cannot filter every type, but it can slice them all.
        runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist()
        whole = _read(self._file)
        table = pa.concat_tables(whole[start:end] for start, end in runs)
        fields, columns = list(table.schema), table.columns
        for column, values in changes.items():
            field, key = self.paths[column]
            array = _with_values(pa.concat_arrays(columns[field].chunks), key, values)
            fields[field] = fields[field].with_type(array.type)
            columns[field] = pa.chunked_array([array])
        for title, choices in added.items():
            columns.append(_as_column(choices))
            fields.append(pa.field(title, columns[-1].type))
        with pq.ParquetWriter(
            file,
            pa.schema(fields),
            use_dictionary=self._texts,
            dictionary_pagesize_limit=2**30,  # past it, a shared text is written for each row
            use_deprecated_int96_timestamps="INT96" in (x.physical_type for x in self._file.schema),
            store_schema=False,  # the file's own, with its own types of text, is in its metadata
        ) as writer:
            writer.write_table(pa.Table.from_arrays(columns, schema=writer.schema))
            writer.add_key_value_metadata(self._file.metadata.metadata or {})


def merge_parts(folder: Path, out: IO[bytes]) -> None:
    """Writes a folder of parts as one file. A subfolder such as `site=a` adds that column."""
    if (folder / "_delta_log").exists():
        raise ValueError("it is a Delta table, whose parts may be stale; save it as plain Parquet")
    tables, size = [], 0
    for path in sorted(x for x in folder.rglob("*") if x.is_file()):
        steps = path.relative_to(folder).parts
        if any(step[0] in "._" and "=" not in step for step in steps):
            continue
        with path.open("rb") as part, naming(str(path)), arrow.reopened(part) as file:
            if file.read(4) != b"PAR1":
                raise ValueError(
                    "a folder is read only if all its parts are Parquet; name one file"
                )
            texts = _checked_texts(file)
            with damaged("its Parquet"):
                table = _read(pq.ParquetFile(file, pre_buffer=False, read_dictionary=texts))
        for step in (x for x in steps[:-1] if "=" in x):
            key, value = map(urllib.parse.unquote, step.split("=", 1))
            cell = arrow.text_array(["" if value == "__HIVE_DEFAULT_PARTITION__" else value])
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(cell[0], len(table)))
        tables.append(table)
        require_limit(size := size + table.nbytes, "bytes")
    if not tables:
        raise ValueError("it is a folder with no Parquet parts")
    try:
        if len({frozenset(table.column_names) for table in tables}) > 1:
            raise ValueError("their names differ")
        whole = pa.concat_tables(tables, promote_options="permissive")
    except (ValueError, TypeError) as error:
        raise ValueError(f"its parts have different columns ({error}); name one file") from error
    pq.write_table(whole, out, store_schema=False, dictionary_pagesize_limit=2**30)


def _checked_texts(file: pa.NativeFile) -> list[str]:
    """The columns that can be read as dictionaries, of a file that is within the limits."""
    with damaged("its Parquet"):
        stored = pq.read_metadata(file)
        groups = map(stored.row_group, range(stored.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    values = sum(chunk.num_values for chunk in chunks)
    require_limit(values, "values")
    unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
    require_size(file.size(), max(unpacked, 4 * values))
    with damaged("its Parquet"):
        texts = {x.path for x in stored.schema if x.physical_type == "BYTE_ARRAY"}
        # Arrow cannot make a dictionary of these.
        return sorted(texts - {x.path_in_schema for x in chunks if "DELTA" in str(x.encodings)})


def _read(parquet: pq.ParquetFile) -> pa.Table:
    """A group at a time, as dictionaries inside lists must be."""
    groups = list(map(parquet.read_row_group, range(parquet.num_row_groups)))
    return pa.concat_tables(groups) if groups else parquet.read()


def _as_column(choices: Choices) -> pa.Array:
    chosen, names = choices.chosen, arrow.text_array(choices.names)
    if chosen.ndim == 1:
        column = names.take(arrow.from_numpy(chosen, chosen >= 0))
    else:
        column = arrow.as_lists(names.take(arrow.from_numpy(chosen.nonzero()[1])), chosen.sum(1))
    return column if choices.lengths is None else arrow.as_lists(column, choices.lengths)


def _with_long_texts(file: pa.NativeFile, paths: list[str]) -> list[str]:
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
    """As `cells.replaced`, for a whole column."""
    if isinstance(old, pa.StructArray):
        parts = dict(zip((field.name for field in old.type), old.flatten(), strict=True))
        parts[key] = _with_values(parts[key], None, values)
        return pa.StructArray.from_arrays(list(parts.values()), list(parts))
    if old.type.num_fields:
        lengths = arrow.to_numpy(pc.list_value_length(old), int)
        if values.ndim > 1:
            values = values[np.arange(values.shape[1]) < lengths[:, None]]
        else:
            values = np.array(list(itertools.chain.from_iterable(values)))
        return arrow.as_lists(_with_values(old.flatten(), key, values), lengths)
    if key is not None or values.ndim > 1 or isinstance(values[0], list):  # in text
        pairs = zip(old.to_pylist(), values.tolist(), strict=True)
        return arrow.text_array(json.dumps(cells.replaced(cell, key, x)) for cell, x in pairs)
    is_class = values.dtype.kind in "OU"
    new = arrow.from_numpy(values, None if is_class else ~np.isnan(values))
    keeps_type = pa.types.is_primitive(old.type) if is_class else old.type == pa.float32()
    return new.cast(old.type) if keeps_type else new

"""Parquet. Long texts stay in their dictionaries, so that one that many rows share is held once."""

import itertools
import json
import re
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
    require_limit,
    require_size,
)


class ParquetTable(Table):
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

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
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


def _as_column(choices: Choices) -> pa.Array:
    chosen, names = choices.chosen, arrow.text_array(choices.names)
    if chosen.ndim == 1:
        return names.take(arrow.from_numpy(chosen, chosen >= 0))
    ends = arrow.from_numpy(np.r_[0, chosen.sum(1).cumsum()].astype(np.int32))
    return pa.ListArray.from_arrays(ends, names.take(arrow.from_numpy(chosen.nonzero()[1])))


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

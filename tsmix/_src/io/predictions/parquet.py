"""Parquet."""

import re
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import cells, limits
from .sheet import Columns, Sheet, damaged


class ParquetSheet(Sheet):
    format, suffixes = "Parquet", (".parquet", ".pq")

    def __init__(self, file: IO[bytes]) -> None:
        with damaged("its Parquet"):
            self._file = pq.ParquetFile(file, pre_buffer=False)
            groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
            chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        limits.require(values := sum(chunk.num_values for chunk in chunks), "values")
        unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
        limits.require_size(file.seek(0, 2), max(unpacked, 4 * values))
        with damaged("its Parquet"):
            table = self._file.read()
            super().__init__(table.column_names, map(_plain, table.columns))

    def rewrite(self, file: IO[bytes], columns: Columns, new: np.ndarray, kept: np.ndarray) -> None:
        # Arrow cannot filter every type, but it can slice them all.
        runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist()
        table = self._file.read()
        table = pa.concat_tables(table[start:end] for start, end in runs)
        for column, values in zip(columns, new.swapaxes(0, 1), strict=True):
            field, key = self.paths[column]
            old, changed = table.field(field), values if values.ndim == 1 else list(values)
            if key is not None:
                pairs = zip(table[field].to_pylist(), values.tolist(), strict=True)
                changed = [cells.replaced(cell, key, value) for cell, value in pairs]
            array = pa.array(
                changed, old.type if re.search(r"(float|double)\b", str(old.type)) else None
            )
            table = table.set_column(field, old.with_type(array.type), array)
        from_spark = any(column.physical_type == "INT96" for column in self._file.schema)
        pq.write_table(table, file, use_deprecated_int96_timestamps=from_spark)


def _plain(array: Any) -> Any:
    """Text has many types in Arrow, but most of its functions take few of them."""
    text = re.match(r"(\w*list<\w+: )?(dictionary|(large_)?string)", str(array.type))
    return array.cast(pa.list_(pa.string()) if text[1] else pa.string()) if text else array

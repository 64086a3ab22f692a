"""Parquet."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tsmix._src.io.predictions import limits
from tsmix._src.io.predictions.sheet import BLOCK_CELLS, PREVIEW_ROWS, Column, Sheet


class ParquetSheet(Sheet):
    format = "Parquet"
    suffixes = (".parquet", ".pq")

    def __init__(self, file: IO[bytes]) -> None:
        with _reading():
            self._file = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            metadata = self._file.metadata
            limits.require_columns(metadata.num_columns)
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
            values = max(sum(chunk.num_values for chunk in chunks), metadata.num_rows, 1)
            limits.require_values(values)
            unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
            limits.require_size(file.seek(0, 2), max(unpacked, 4 * values))
            self._block = max(1, 4 * BLOCK_CELLS * metadata.num_rows // values)
            self.columns = self._file.schema_arrow.names
            self._first = next(self._file.iter_batches(min(PREVIEW_ROWS, self._block)), None)

    def preview(self, column: int) -> Column:
        with _reading():
            return [] if self._first is None else _cells(self._first.column(column))

    def blocks(self, columns: Sequence[int]) -> Iterator[tuple[float, list[Column]]]:
        names, done = [self.columns[column] for column in columns], 0
        with _reading():
            for batch in self._batches(list(dict.fromkeys(names))):
                done += len(batch)
                yield done / self._file.metadata.num_rows, [_cells(batch[name]) for name in names]

    def rewrite(
        self, file: IO[bytes], columns: Sequence[int], values: np.ndarray, kept: np.ndarray
    ) -> None:
        read = written = 0
        with _reading(), contextlib.ExitStack() as stack:
            for batch in self._batches(None):
                table = pa.Table.from_batches([batch]).filter(kept[read : read + len(batch)])
                new = values[written : written + len(table)]
                for index, column in enumerate(columns):
                    old = table.field(column)
                    array = _like(old.type, new, index)
                    table = table.set_column(column, old.with_type(array.type), array)
                if read == 0:
                    writer = stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table)
                read, written = read + len(batch), written + len(table)

    def _batches(self, names: list[str] | None) -> Iterator[Any]:
        # A group at a time: asked for all of them, Arrow keeps what it has read.
        for group in range(self._file.num_row_groups):
            yield from filter(len, self._file.iter_batches(self._block, [group], names))


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _cells(array: Any) -> Column:
    if _is_list(array.type) and pa.types.is_floating(array.type.value_type):
        lengths = array.value_lengths().to_numpy(zero_copy_only=False)
        if not array.null_count and (lengths == lengths[0]).all():
            return array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), lengths[0])
    if pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
        return array.to_numpy(zero_copy_only=False)
    return array.to_pylist()


def _like(kind: Any, values: np.ndarray, index: int) -> Any:
    if not _is_list(kind):
        return pa.array(values[:, index], kind if kind == pa.float32() else pa.float64())
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return lists.cast(
        kind if kind.value_type in (pa.float32(), pa.float64()) else pa.list_(pa.float64())
    )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, KeyError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValueError(f"it is truncated or damaged Parquet ({error})") from error

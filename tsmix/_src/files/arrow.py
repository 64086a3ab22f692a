"""Arrow to NumPy and back. pyarrow's own ways import pandas, which outlasts a small file's work."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def reopened(file: IO[bytes]) -> pa.NativeFile:
    """Arrow's threads let go of a Python file late, and that aborts a process which is ending."""
    path = Path(file.name).absolute()
    own = pa.OSFile(os.fsencode(path))
    if not os.path.samestat(path.stat(), os.fstat(file.fileno())):
        raise ValueError("it was replaced while it was read; try again")
    own.seek(0)  # where /dev/stdin is a duplicate, its place is shared
    return own


def from_numpy(values: np.ndarray, present: np.ndarray | None = None) -> pa.Array:
    """Flattened, and null where not `present`."""
    if values.dtype.kind in "USO":
        return text_array(values.flat)
    if values.dtype == bool:
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).ravel()
    bits = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    buffers = [bits, pa.py_buffer(flat)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), buffers)


def to_numpy(array: Any, dtype: Any, gap: float = 0) -> np.ndarray:
    """A copy, with `gap` for null."""
    filler = from_numpy(np.array([gap], dtype))[0]
    filled = array.cast(filler.type, safe=False).fill_null(filler)
    parts = [np.from_dlpack(x) for x in getattr(filled, "chunks", [filled]) if len(x)]
    return np.concatenate(parts or [np.empty(0, dtype)])


def text_array(texts: Iterable[str | bytes]) -> pa.Array:
    builder = pa.lib.StringBuilder()
    for text in texts:  # JSON can hold half an emoji, but Arrow cannot
        builder.append(text.encode(errors="replace") if isinstance(text, str) else bytes(text))
    return builder.finish()


def repeated(array: Any, rows: np.ndarray) -> Any:
    """Those rows. A text is held once, however many rows share it."""
    if array.type != pa.string():
        return array.take(from_numpy(rows))
    distinct, codes = coded(array)
    places = from_numpy(codes[rows], codes[rows] >= 0)
    return pa.chunked_array([pa.DictionaryArray.from_arrays(places, distinct)])


def as_lists(entries: pa.Array, lengths: np.ndarray) -> pa.Array:
    offsets = np.r_[0, lengths.cumsum()].astype(np.int32)
    return pa.ListArray.from_arrays(from_numpy(offsets), entries)


def coded(array: Any) -> tuple[pa.Array, np.ndarray]:
    """The distinct values, and each one's place among them: -1 for null."""
    if pa.types.is_dictionary(array.type):
        whole = array.combine_chunks()
        used, codes = coded(whole.indices)
        return whole.dictionary.take(used), codes
    distinct = pc.unique(array).drop_null()
    return distinct, places(array, distinct)


def places(wanted: Any, among: Any) -> np.ndarray:
    """Where each value first stands among the others, or -1."""
    return to_numpy(pc.index_in(wanted, among), np.int32, -1)


def joined_text(arrays: Sequence[Any]) -> Any:
    """Each row's cells as one text."""
    parts = [pc.utf8_trim_whitespace(array.cast(pa.string())) for array in arrays]
    return pc.binary_join_element_wise(*parts, text_array([", "])[0], null_handling="replace")


def size_as_text(array: Any) -> int:
    """How many bytes its dictionaries stand for."""
    if isinstance(array, pa.ChunkedArray):
        return sum(map(size_as_text, array.chunks))
    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(size_as_text, array.flatten()))
    return size_as_text(array.flatten()) if array.type.num_fields == 1 else 0

"""JSON Lines. The fields of a nested object are columns too, named as in `probs.cat`."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from tsmix._src.io.predictions import cells, limits
from tsmix._src.io.predictions.sheet import BLOCK_CELLS, PREVIEW_ROWS, Column, Sheet, batched
from tsmix._src.io.predictions.text import Text

Record = dict[str, Any]


class JsonLinesSheet(Sheet):
    format = "JSON Lines"
    suffixes = (".jsonl", ".ndjson", ".json")

    def __init__(self, text: Text) -> None:
        self._text = text
        self._first: list[Record] = []
        size = 0
        for record in itertools.islice(self._records(), PREVIEW_ROWS):
            self._first.append(record)
            size += self._line_length
            if size > limits.MAX_LINE:
                break
        self._block = min(2048, 16 * BLOCK_CELLS * len(self._first) // size)
        self._paths = list(dict.fromkeys(path for x in self._first for path in _paths(x)))
        limits.require_columns(len(self._paths))
        self.columns = [".".join(path) for path in self._paths]

    def preview(self, column: int) -> Column:
        return [_get(record, self._paths[column]) for record in self._first]

    def blocks(self, columns: Sequence[int]) -> Iterator[tuple[float, list[Column]]]:
        for records in batched(self._records(), self._block):
            block: list[Column] = [[_get(x, self._paths[c]) for x in records] for c in columns]
            yield self._text.share_read, block

    def place(self, row: int) -> str:
        next(itertools.islice(self._records(), row, None))
        return f"row {row + 1} (line {self._line})"

    def rewrite(
        self, file: IO[bytes], columns: Sequence[int], values: np.ndarray, kept: np.ndarray
    ) -> None:
        is_list = cells.list_length(self.preview(columns[0])) is not None
        # JSON has no infinity; such a logit is probability 0 all the same.
        values = np.clip(values, -1e38, 1e38)
        with self._text.writer(file) as text:
            for record, new in zip(itertools.compress(self._records(), kept), values, strict=True):
                for column, value in zip(columns, [new] if is_list else new, strict=True):
                    *outer, key = self._paths[column]
                    (record[outer[0]] if outer else record)[key] = value.tolist()
                text.write(json.dumps(record, ensure_ascii=False) + "\n")

    def _records(self) -> Iterator[Record]:
        for number, line in enumerate(self._text.lines(), 1):
            if is_remark(line):
                continue
            self._line, self._line_length = number, len(line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise ValueError(
                    f"line {number} is not a whole JSON object; JSON Lines has one on each line"
                )
            yield record


def is_remark(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def _paths(record: Record) -> Iterator[tuple[str, ...]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from ((key, inner) for inner in value)
        elif value is not None:
            yield (key,)


def _get(record: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record

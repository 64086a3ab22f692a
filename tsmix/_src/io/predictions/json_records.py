"""JSON Lines, and a JSON array of records."""

import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from . import cells
from .sheet import Columns, Sheet, text_fields
from .text import Text


class _Typed(str):
    """A number as it was typed, which a float would round."""


class JsonSheet(Sheet):
    format, suffixes = "JSON", (".jsonl", ".ndjson", ".json")

    def __init__(self, text: Text, *, is_array: bool) -> None:
        self._text, self._is_array = text, is_array
        self._unit = "item" if is_array else "line"
        first = itertools.islice(self._records(), 200)
        self._keys = list(dict.fromkeys(k for x in first for k in x if x[k] is not None))
        rows = ([record.get(key, "") for key in self._keys] for record in self._records())
        super().__init__(self._keys, text_fields(rows, len(self._keys)))

    def _records(self, number: type = str) -> Iterator[dict[str, Any]]:
        decode, self._at = json.JSONDecoder(parse_float=number).decode, 1
        items: Any = self._text.lines(2**30) if self._is_array else self._text.lines()
        try:
            for item in decode("".join(filter(is_content, items))) if self._is_array else items:
                if self._is_array or is_content(item):
                    yield (item if self._is_array else decode(item)) | {}
                self._at += 1
        except (json.JSONDecodeError, RecursionError, TypeError) as error:
            raise ValueError(
                f"{self._unit} {self._at} is not a whole JSON object ({error})"
            ) from None

    def _locate(self, row: int) -> str:
        next(itertools.islice(self._records(), row, None))
        return f"{self._unit} {self._at}"

    def rewrite(self, file: IO[bytes], columns: Columns, new: np.ndarray, kept: np.ndarray) -> None:
        out, records = self._text.writer(file), itertools.compress(self._records(_Typed), kept)
        # JSON has no infinity; such a logit is probability 0 all the same.
        for row, (record, values) in enumerate(zip(records, new.clip(-1e38, 1e38), strict=True)):
            for column, value in zip(columns, values.tolist(), strict=True):
                field, key = self.paths[column]
                record[self._keys[field]] = cells.replaced(record[self._keys[field]], key, value)
            out.write(("," if row else "[") * self._is_array + _dumps(record) + "\n")
        out.write("]\n" * self._is_array)


def is_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(("#", "//", "```"))


def _dumps(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dumps(k)}: {_dumps(x)}" for k, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_dumps, value))}]"
    return value if isinstance(value, _Typed) else json.dumps(value, ensure_ascii=False)

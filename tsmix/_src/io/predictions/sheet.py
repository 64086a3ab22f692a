"""What every format is read as: named columns, whose cells are numbers, text or lists."""

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np

Column: TypeAlias = Sequence[Any] | np.ndarray
Item = TypeVar("Item")

PREVIEW_ROWS = 200
BLOCK_CELLS = 2**18


class Sheet(abc.ABC):
    """Columns go by position, since their names may repeat."""

    format: str
    suffixes: tuple[str, ...]
    columns: list[str]
    decimal = "."
    has_header = True
    class_names: list[str] | None = None

    @abc.abstractmethod
    def preview(self, column: int) -> Column:
        """The first cells of a column."""

    @abc.abstractmethod
    def blocks(self, columns: Sequence[int]) -> Iterator[tuple[float, list[Column]]]:
        """The share of the file that is read, and the next cells of those columns."""

    @abc.abstractmethod
    def rewrite(
        self, file: IO[bytes], columns: Sequence[int], values: np.ndarray, kept: np.ndarray
    ) -> None:
        """Writes the `kept` rows in the same format, with a row of `values` in `columns`."""

    def place(self, row: int) -> str:
        """Where a user finds the row with this index."""
        return f"row {row + 1} (index {row})"


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, max(1, size))):
        yield batch

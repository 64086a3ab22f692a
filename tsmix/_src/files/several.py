"""A row of a file that holds several predictions: an image, a sentence or an ensemble."""

import contextlib
import dataclasses
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.files import arrow, cells, columns, labels, names, pairing
from tsmix._src.files.axes import find_layout, known_member_axis
from tsmix._src.files.numpy_format import ArrayTable
from tsmix._src.files.scores import Known
from tsmix._src.files.table import (
    Added,
    Changes,
    ReadOptions,
    Table,
    entries,
    grouped,
    spelled_out,
)


def as_rows(
    tables: list[Table], options: ReadOptions, known: Known, *, needs_labels: bool
) -> list[Table]:
    """The scores' table, and the labels' if that is another, with a row for each prediction."""
    table, truth, true = tables[0], tables[-1], None
    table.free = list(range(len(table.names)))
    with contextlib.suppress(ValueError):  # it is raised when the labels are read
        (true,) = columns.find_labels(truth, options, alone=truth is not table)
    scored = [c for c in table.free if names.kind(table.names[c]) or len(table.names) == 1]
    if options.score_columns:
        scored = columns.chosen(table, options.score_columns, "score_columns")
    if not isinstance(table, ArrayTable):
        return _from_lists(tables, scored, true, options)
    arrays = [table.arrays[table.names[column]] for column in scored]
    scores = max(arrays, key=lambda x: (x.dtype.kind == "f", x.ndim), default=np.empty(0))
    if options.member_axis is None:
        options = dataclasses.replace(options, member_axis=known_member_axis(scores.shape, known))
    has_axes = options.class_axis is not None or options.member_axis is not None
    if scores.size and scores.ndim > (1 if has_axes else 2):
        try:
            layout = find_layout(scores, _as_array(truth, true), options, known)
        except ValueError:
            if needs_labels:
                raise
            layout = find_layout(scores, None, options, known)
        for each in tables:
            if isinstance(each, ArrayTable):
                each.arrange(layout)
    return tables


def mean_of(members: np.ndarray, kind: str, multilabel: bool) -> np.ndarray:
    """The mean of `[N, M, K]` members' probabilities, as scores of their kind."""
    if kind == "probs":
        return members.mean(axis=1)
    if multilabel:
        yes, no = (np.logaddexp.reduce(-np.logaddexp(0, x), axis=1) for x in (-members, members))
        return yes - no
    return NUMPY.mean_of_members(members)


class TokenTable(Table):
    """Each entry of the lists that have those `lengths` is a row. Other cells are repeated."""

    may_drop = False

    def __init__(self, whole: Table, lengths: np.ndarray) -> None:
        self._whole, self._lengths = whole, lengths
        self.name, self.format, self.has_header = whole.name, whole.format, whole.has_header
        self._owners = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        self.owners, self.axes = self._owners, (1, len(self._owners))
        super().__init__(whole.names, map(self._field, range(len(whole.names))))

    def _field(self, column: int) -> Any:
        if not self._whole.length(column):
            return arrow.repeated(self._whole.column(column), self._owners)
        flat, lengths = _entries(self._whole, column)
        return flat if np.array_equal(lengths, self._lengths) else pa.nulls(len(self._owners))

    def place(self, row: Any) -> str:
        owner = self._owners[row]
        return f"{self._whole.place(owner)}, entry {row - self._lengths[:owner].sum() + 1}"

    def rewrite(self, file: IO[bytes], changes: Changes, added: Added, kept: np.ndarray) -> None:
        lists = {}
        for column, values in changes.items():
            field, key = self.paths[column]
            if key is not None or not self._whole.length(field):
                raise ValueError(f"{self.listing([column])} cannot be written; make it plain lists")
            finite = values if values.dtype == object else values.clip(-1e38, 1e38)  # for JSON
            lists[field] = np.fromiter(grouped(finite.tolist(), self._lengths), object)
        added = {title: x._replace(lengths=self._lengths) for title, x in added.items()}
        self._whole.rewrite(file, lists, added, np.ones(len(self._lengths), bool))


class MemberTable(TokenTable):
    """Only the matrices of scores are taken apart."""

    def __init__(self, whole: Table, lengths: np.ndarray) -> None:
        super().__init__(whole, lengths)
        self.owners, self.axes, self.num_members = None, (), int(lengths[0])

    def _field(self, column: int) -> Any:
        is_matrix = _holds_matrices(self._whole, column)
        return super()._field(column) if is_matrix else self._whole.column(column)

    def place(self, row: Any) -> str:
        return self._whole.place(row)

    def _cell(self, column: int, row: Any) -> str:
        is_matrix = _holds_matrices(self._whole, self.paths[column][0])
        return super()._cell(column, row // self.num_members if is_matrix else row)


def _from_lists(
    tables: list[Table], scored: list[int], true: int | None, options: ReadOptions
) -> list[Table]:
    table, truth = tables[0], tables[-1]
    found = [column for column in scored if _holds_matrices(table, column)]
    is_matrix = bool(found)
    if options.class_axis not in (None, -1, 1 + is_matrix):
        raise ValueError("`class_axis` is for NumPy's arrays; in lists the classes come last")
    if options.member_axis is not None:
        lengths = _entries(table, found[0])[1] if found else np.zeros(1)
        if options.member_axis not in (1, -2) or not 0 < lengths.min() == lengths.max():
            raise ValueError(
                "in a table, `member_axis` is 1, and each row lists every member's scores"
            )
        return [MemberTable(table, lengths), *tables[1:]]
    may_be_tags = not (found or options.multilabel or options.votes)
    if may_be_tags and true is not None and _are_tags(truth, true):
        found = [column for column in scored if table.length(column)]
    if not found:
        return tables
    lengths, name = _entries(table, found[0])[1], table.listing(found[:1])
    if true is not None:
        if not truth.length(true):
            raise ValueError(
                f"each row has several predictions in {name}, but one label; if they are an "
                "ensemble's, give `member_axis=1`, and if they are tokens', list a label for each"
            )
        if truth is not table:
            pairing.join(truth, table, options)
        counts = _entries(truth, true)[1]
        if not is_matrix and np.mean(counts[:200] == np.resize(lengths, len(counts))[:200]) < 0.9:
            return tables  # they are votes
        if len(counts) != len(lengths):
            raise ValueError(f"it has {len(counts)} lists of labels for {len(lengths)} rows")
        if (counts != lengths).any():
            row = (counts != lengths).argmax()
            raise ValueError(
                f"{table.place(row)} has {counts[row]} labels for {lengths[row]} predictions; give "
                "each token a label, and leave some out with `ignore_label`"
            )
    return [TokenTable(each, lengths) for each in tables]


def _entries(table: Table, column: int) -> tuple[Any, np.ndarray]:
    return entries(spelled_out(table.column(column)))


def _holds_matrices(table: Table, column: int) -> bool:
    firsts = (cell[0] for cell in table.head[column] if isinstance(cell, list) and cell)
    return any(isinstance(first, list) and cells.is_numeric(first) for first in firsts)


def _are_tags(table: Table, column: int) -> bool:
    """Whether its lists are sentences' labels: of differing lengths, and no ranking or choice."""
    lists = [cell for cell in table.head[column] if isinstance(cell, list) and cell]
    repeats = any(len(set(map(str, cell))) < len(cell) for cell in lists)
    return repeats and len(set(map(len, lists))) > 1 and not labels.are_one_hot(lists)


def _as_array(table: Table, column: int | None) -> np.ndarray | None:
    """Of labels in another format, only the number matters."""
    if column is None:
        return None
    if isinstance(table, ArrayTable):
        return np.atleast_1d(table.arrays[table.names[column]])
    return np.zeros(len(table.column(column)))

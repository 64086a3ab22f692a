"""A row of a file that holds several predictions: an image, a sentence or an ensemble."""

import contextlib
import dataclasses
import itertools
import math
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.files import arrow, cells, columns, labels, names, pairing
from tsmix._src.files.numpy_format import ArrayTable, Layout
from tsmix._src.files.scores import Known
from tsmix._src.files.table import Added, Changes, ReadOptions, Table, entries, grouped

_IN_MASKS = (0, 1, 255, -1, -100)  # no, yes, and the usual marks of a pixel without a label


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
        options = dataclasses.replace(options, member_axis=_known_member_axis(scores.shape, known))
    has_axes = options.class_axis is not None or options.member_axis is not None
    if scores.size and scores.ndim > (1 if has_axes else 2):
        try:
            layout = _find_layout(scores, _as_array(truth, true), options, known)
        except ValueError:
            if needs_labels:
                raise
            layout = _find_layout(scores, None, options, known)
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
        flat, lengths = entries(self._whole.column(column))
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
        lengths = entries(table.column(found[0]))[1] if found else np.zeros(1)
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
    lengths, name = entries(table.column(found[0]))[1], table.listing(found[:1])
    if true is not None:
        if not truth.length(true):
            raise ValueError(
                f"each row has several predictions in {name}, but one label; if they are an "
                "ensemble's, give `member_axis=1`, and if they are tokens', list a label for each"
            )
        if truth is not table:
            pairing.join(truth, table, options)
        counts = entries(truth.column(true))[1]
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


def _find_layout(
    scores: np.ndarray, labels: np.ndarray | None, options: ReadOptions, known: Known
) -> Layout:
    """The one that fits the labels, or without labels, a calibrator's number of classes."""
    shape, rank = scores.shape, scores.ndim
    of_classes: list[int | None] = [axis for axis in range(1, rank) if shape[axis] > 1]
    of_members: list[int | None] = [None]
    if labels is not None:
        of_members += [axis for axis in (0, 1) if shape[axis] > 1]
    if options.member_axis is not None:
        of_members = [_axis("member_axis", options.member_axis, shape)]
    if options.class_axis is not None:
        of_classes = [_axis("class_axis", options.class_axis, shape)]
    elif not (options.multilabel or options.votes):
        of_classes.append(None)
    found = [
        Layout(shape, classes, members)
        for classes, members in itertools.product(of_classes, of_members)
        if members is None or members != classes
        if classes is not None or members is None or options.member_axis is not None
    ]
    found = [layout for layout in found if layout.rows]
    if labels is not None:
        found = _fitting_labels(found, scores, labels, options)
    elif options.class_axis is None:
        found = _fitting_classes(found, known)
    if len(found) == 1 and (found[0].is_usual or options.member_axis is not None):
        return found[0]
    beside = "" if labels is None else f", with labels of shape {labels.shape},"
    fault = "leave their axes in doubt" if found else "do not fit"
    raise ValueError(
        f"scores of shape {shape}{beside} {fault}; name the classes' axis with `class_axis` (none "
        "if each value is a yes-or-no score), and an ensemble's with `member_axis`"
    )


def _known_member_axis(shape: tuple[int, ...], known: Known) -> int | None:
    """The one axis, of the first two, that is as long as a calibrator's members are many."""
    outer = shape[:-1] if shape[-1:] == (known.size,) else shape
    found = [axis for axis, size in enumerate(outer[:2]) if size == known.num_members]
    return found[0] if len(found) == 1 and len(outer) > 1 else None


def _axis(name: str, axis: Any, shape: tuple[int, ...]) -> int | None:
    if axis != "none" and not -len(shape) <= axis < len(shape):
        raise ValueError(f"`{name}` is {axis}, but the scores have the shape {shape}")
    return None if axis == "none" else axis % len(shape)


def _fitting_labels(
    layouts: list[Layout], scores: np.ndarray, labels: np.ndarray, options: ReadOptions
) -> list[Layout]:
    classed = [x for x in layouts if x.class_axis is not None]
    whole = [x for x in classed if labels.shape == x.of_one_member.shape]  # a value for each class
    found = [x for x in whole if _are_shares(x.as_rows(labels))]
    found += [x for x in classed if x.has_one_a_row(labels)]
    if not found:
        lone = [x for x in layouts if x.class_axis is None and x.has_one_a_row(labels)]
        found = [x for x in lone if _are_masks(labels, options)]
    if not found:
        flat = [x for x in layouts if x.member_axis is None and len(labels) == math.prod(x.rows)]
        is_said = options.member_axis is not None
        found = flat or _last_if_sequences([x for x in whole if is_said or x.member_axis is None])
    if len(found) > 1 and labels.dtype.kind in "iu" and all(x.member_axis is None for x in found):
        # As many positions as classes: the last axis is the classes' if the labels clearly say so.
        hits = [_hits(layout, scores, labels) for layout in found]
        if hits[-1] - max(hits[:-1]) > 2 * math.sqrt(labels.size):
            return found[-1:]
    return found


def _fitting_classes(layouts: list[Layout], known: Known) -> list[Layout]:
    classed = [x for x in layouts if x.class_axis is not None]
    lone = [x for x in layouts if x.class_axis is None and known.size in (None, 2)]
    if any(x.shape[-1] == 1 or (len(x.shape) > 3 and x.shape[1] == 1) for x in lone):
        return lone
    found = [x for x in classed if known.size in (None, x.shape[x.class_axis or 0])]
    return _last_if_sequences(found) or (lone if known.has_event else [])


def _last_if_sequences(layouts: list[Layout]) -> list[Layout]:
    """Three axes are `[batch, length, K]`, or an ensemble's, unless something says otherwise."""
    return [x for x in layouts if len(x.shape) == 3 and x.class_axis == 2] or layouts


def _are_shares(rows: np.ndarray) -> bool:
    """Whether most rows sum to 1, and the rest are padding."""
    if rows.dtype.kind not in "biuf" or rows.min() < 0:
        return False
    sums = rows.sum(axis=1) / (255 if rows.max() == 255 else 1)
    is_one = abs(sums - 1) < 0.02
    return bool((is_one | (sums == 0)).all() and is_one.mean() > 0.25)


def _are_masks(labels: np.ndarray, options: ReadOptions) -> bool:
    usual = [*_IN_MASKS, *map(cells.number, options.ignore_label)]
    is_said = options.class_axis is not None or labels.dtype.kind not in "biuf"
    return is_said or bool((np.isin(labels, usual) | np.isnan(labels)).all())


def _hits(layout: Layout, scores: np.ndarray, labels: np.ndarray) -> int:
    rows, true = layout.as_rows(scores), layout.as_rows(labels)
    return int(np.sum(rows.argmax(1) == true)) if rows.ndim - 1 == true.ndim == 1 else 0

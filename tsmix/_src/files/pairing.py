"""Finds the same examples in two files: scores and their labels, or two models' predictions."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from tsmix._src.core.intake import in_order_of, with_members
from tsmix._src.core.predictions import Predictions
from tsmix._src.files import arrow, cells, columns, names
from tsmix._src.files.table import ReadOptions, Table, naming, spelled_out


def pair_predictions(
    a: Predictions, b: Predictions, *, drop_missing: bool = False
) -> tuple[Predictions, Predictions]:
    r"""Lines up two models' predictions of the same examples, for `compare`.

    Rows are matched by id if both files have ids, and otherwise by position. Classes are matched
    by name if both have names.

    Args:
      a: From `read_predictions`.
      b: The same, of another model.
      drop_missing: Leaves out the ids that only one of them has.

    Returns:
      Both, in the order of `a`'s rows and classes.

    Raises:
      ValueError: If their ids, classes, labels or weights differ.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> a, b = (pathlib.Path(tempfile.mkdtemp(), name) for name in ("a.csv", "b.csv"))
      >>> _ = a.write_text("id,logit_cat,logit_dog,label\nx,2,0,cat\ny,0,1,dog\n")
      >>> _ = b.write_text("id,logit_dog,logit_cat,label\ny,4,0,dog\nx,0,3,cat\n")
      >>> first, second = tsmix.pair_predictions(*map(tsmix.read_predictions, (a, b)))
      >>> second.scores.tolist()
      [[3.0, 0.0], [0.0, 4.0]]
    """
    for rows in (a, b):
        if rows.source is None or rows.labels is None or len(rows.scores) != rows.source.kept.sum():
            raise ValueError("pair_predictions takes whole labelled files, from read_predictions")
    of_a, b = _matched(a, b, drop_missing)
    return a.take(of_a), b


def join_predictions(models: Sequence[Predictions], *, drop_missing: bool = False) -> Predictions:
    r"""Makes several models' predictions of the same examples an ensemble, for `fit_calibrator`.

    Rows and classes are matched as by `pair_predictions`. The labels and all else are the first's.

    Args:
      models: From `read_predictions`. Give them in the same order whenever you apply the fit.
      drop_missing: Leaves out the ids that some of them lack.

    Returns:
      `Predictions` with `members`, whose `scores` are the logits of their mean.

    Raises:
      ValueError: If their ids, classes, labels or weights differ.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> a, b = (pathlib.Path(tempfile.mkdtemp(), name) for name in ("a.csv", "b.csv"))
      >>> _ = a.write_text("id,logit_cat,logit_dog,label\nx,2,0,cat\ny,0,1,dog\n")
      >>> _ = b.write_text("id,logit_dog,logit_cat\ny,4,0\nx,0,3\n")
      >>> members = tsmix.join_predictions([tsmix.read_predictions(x) for x in (a, b)]).members
      >>> (members[..., 0] - members[..., 1]).tolist()  # the log-odds of cat, by row and model
      [[2.0, 3.0], [-1.0, -4.0]]
    """
    for rows in models:
        if rows.source is None or len(rows.scores) != rows.source.kept.sum():
            raise ValueError("join_predictions takes whole files, from read_predictions")
        if rows.members is not None or rows.multilabel or rows.kind == "confidences":
            raise ValueError(f"{rows.source.name} must hold one model's scores of every class")
    first, *others = models
    matches = [_matched(first, other, drop_missing) for other in others]
    common = functools.reduce(np.intersect1d, (x for x, _ in matches), np.arange(len(first.scores)))
    logits = [other.logits()[np.isin(of_first, common)] for of_first, other in matches]
    kept = first.source.kept.copy()
    kept[kept] = np.isin(np.arange(len(first.scores)), common)
    reading = f"{first.source.reading}; {len(models)} files are its members"
    files = tuple(PurePath(x.source.name).name for x in models)
    source = dataclasses.replace(first.source, kept=kept, reading=reading, member_files=files)
    rows = first.take(common)
    scores = np.stack([rows.logits(), *logits])
    return with_members(dataclasses.replace(rows, scores=scores, kind="logits", source=source), 0)


def _matched(a: Predictions, b: Predictions, drop_missing: bool) -> tuple[np.ndarray, Predictions]:
    """The rows of `a` that `b` has too, in order; and `b` as it is on those."""
    both = f"{a.source.name} and {b.source.name}"
    has_classes = "confidences" not in (a.kind, b.kind)  # or the labels say only who was right
    if has_classes:
        with naming(b.source.name):
            b = in_order_of(a, b)
    by_id = bool(a.source.ids and b.source.ids)
    of_a, of_b = _by_id(a.source, b.source, drop_missing) if by_id else _by_position(a, b)
    if not len(of_a):
        raise ValueError(f"{both} have no row in common")
    a, b = a.take(of_a), b.take(of_b)

    def require_same(what: str, first: np.ndarray, second: np.ndarray, remedy: str) -> None:
        if first.shape != second.shape:
            raise ValueError(f"the {what} of {both} disagree: only one has soft ones")
        rtol = 1e-4 if first.dtype.kind == "f" else 0
        differ = ~np.isclose(first, second, rtol, atol=0).reshape(len(first), -1).all(axis=1)
        if differ.any():
            row = np.flatnonzero(a.source.kept)[of_a[differ.argmax()]]
            place = f"id {as_text(a.source.ids)[row].as_py()!r}" if by_id else f"row {row + 1}"
            raise ValueError(
                f"{both} disagree on the {what} of {differ.sum():,} of {len(differ):,} rows, "
                f"first at {place}; {remedy}"
            )

    if has_classes and a.labels is not None and b.labels is not None:
        order = "" if by_id else ", in the same order or with an id column"
        require_same("labels", a.labels, b.labels, f"they must hold the same examples{order}")
    first, second = (np.ones(len(of_a)) if x.weights is None else x.weights for x in (a, b))
    require_same("weights", first / first.sum(), second / second.sum(), "see `no_weights`")
    return of_a, b


def find_ids(table: Table, num_rows: int) -> list[Any]:
    """The first column whose ids differ, or else all the columns of ids."""
    found = [c for c in table.matching(names.ID) if not names.is_known(table.names[c])]
    found = [c for c in found if not table.length(c) and len(table.column(c)) == num_rows]
    found.sort(key=lambda column: table.names[column].lower() != "id")
    alone = [c for c in found if len(set(map(str, table.head[c]))) == len(table.head[c])]
    return list(map(table.column, alone[:1] or found))


def as_text(ids: Iterable[Any]) -> Any:
    """One id for each row, from any number of columns."""
    return pa.chunked_array(arrow.joined_text(list(map(spelled_out, ids))))


def join(truth: Table, scores: Table, options: ReadOptions) -> str:
    """Sets `truth.order` by the ids that the two share, and says so."""
    theirs = {cells.folded(scores.names[c]): c for c in scores.free if not scores.length(c)}
    shared = {}
    for column in truth.free if truth.has_header else ():
        title = truth.names[column]
        is_key = cells.folded(title) in theirs and not names.is_known(title)
        if is_key and not truth.length(column) and columns.is_classes(truth, column):
            shared[column] = theirs[cells.folded(title)]
    ids = truth.matching(names.ID, list(shared))
    counters = truth.matching(names.COUNTER, list(shared))
    ours = ids or [column for column in shared if column not in counters] or counters
    wanted = [shared[column] for column in ours]
    if not ours:
        ours, wanted = truth.matching(names.ID)[:1], scores.matching(names.ID)[:1]
    if not (ours and wanted):
        return ""
    have, want = as_text(map(truth.column, ours)), as_text(map(scores.column, wanted))
    if have.equals(want):
        return ""
    order, back = arrow.places(want, have), arrow.places(have, want)
    name = truth.listing(ours, 24)
    if not ids and np.mean(order < 0) > 0.5:  # so they are not the same rows' keys
        return ""
    if ours == counters:
        # pandas writes its index whether it names the rows or only counts them.
        if min(order.min(), back.min()) < 0:
            return ""
        raise ValueError(
            f"its index, {name}, is in another order than the scores'; name it id in both files to "
            "join on it, or remove it to match by position"
        )
    _refuse(name, have, _repeated(have), "is repeated")
    _refuse(name, want, _repeated(want), "is repeated in the scores")
    if not options.drop_missing:
        _refuse(name, want, order < 0, "has no label; `drop_missing` leaves it out")
        _refuse(name, have, back < 0, "has no scores; `drop_missing` leaves it out")
    truth.order = arrow.from_numpy(order, present=order >= 0)
    unmatched = f" ({np.sum(back < 0):,} have no scores)" if back.min() < 0 else ""
    return f", joined on {name}{unmatched}"


def _by_position(a: Predictions, b: Predictions) -> list[np.ndarray]:
    first, second = a.source.kept, b.source.kept
    if len(first) != len(second):
        raise ValueError(
            f"{a.source.name} has {len(first):,} rows and {b.source.name} has {len(second):,}; "
            "give both an id column, or the same rows in the same order"
        )
    return [np.flatnonzero((first & second)[kept]) for kept in (first, second)]


def _by_id(a: Any, b: Any, drop_missing: bool) -> list[np.ndarray]:
    first, second = (as_text(x.ids).filter(arrow.from_numpy(x.kept)) for x in (a, b))
    if first.equals(second):
        return [np.arange(len(first))] * 2
    for ids, others, own, other in ((first, second, a, b), (second, first, b, a)):
        name = f"{own.name}: id"
        _refuse(name, ids, _repeated(ids), "is repeated, so the rows cannot be matched")
        if not drop_missing:
            fault = f"is not in {other.name}; `drop_missing` compares the rows that both have"
            _refuse(name, ids, arrow.places(ids, others) < 0, fault)
    places = arrow.places(first, second)
    return [np.flatnonzero(places >= 0), places[places >= 0]]


def _repeated(ids: Any) -> np.ndarray:
    return arrow.places(ids, ids) != np.arange(len(ids))


def _refuse(name: str, ids: Any, faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        first = cells.shown(ids[faulty.argmax()].as_py())
        raise ValueError(f"{name} {first} {fault} ({faulty.sum():,} in all)")

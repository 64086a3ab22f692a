"""Finds the same examples in two files."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from tsmix._src.audit.rows import Rows
from tsmix._src.cli.calibrate import in_order_of
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.io.predictions.source import naming


def pair_rows(
    read: Sequence[PredictionFile], names: Sequence[str], drop_missing: bool
) -> tuple[list[Rows], str]:
    """Both files' rows in the first's order and classes, and what matched them."""
    a, b = read
    has_classes = "top_label" not in (a.kind, b.kind)  # or the labels say only who was right
    if has_classes:
        with naming(names[1]):
            b = in_order_of(a, b)
    by_id = a.ids is not None and b.ids is not None
    of_a, of_b = _by_id(read, names, drop_missing) if by_id else _by_position(read, names)
    if not len(of_a):
        raise ValueError(f"{names[0]} and {names[1]} have no row in common")
    models = [a.take(of_a), b.take(of_b)]

    def require_same(what: str, first: np.ndarray, second: np.ndarray, remedy: str) -> None:
        differ = (
            ~np.isclose(first, second, rtol=1e-4, atol=0)
            if first.dtype.kind == "f"
            else first != second
        )
        if (differ := differ.reshape(len(differ), -1).any(1)).any():
            row = of_a[differ.argmax()]
            place = (
                f"id {a.ids[row].as_py()!r}" if by_id else f"row {np.flatnonzero(a.kept)[row] + 1}"
            )
            raise ValueError(
                f"{names[0]} and {names[1]} disagree on the {what} of {differ.sum():,} of "
                f"{len(differ):,} rows, first at {place}; {remedy}"
            )

    if has_classes:
        labels = [x.labels for x in models]
        if labels[0].ndim != labels[1].ndim:
            raise ValueError(
                f"the labels of {names[0]} and {names[1]} disagree: only one has soft ones"
            )
        order = "" if by_id else ", in the same order or with an id column"
        require_same("labels", labels[0], labels[1], f"they must hold the same examples{order}")
    first, second = (np.ones(len(of_a)) if x.weights is None else x.weights for x in models)
    require_same("weights", first / first.sum(), second / second.sum(), "see `no_weights`")
    return models, "id" if by_id else "position"


def _by_position(read: Sequence[PredictionFile], names: Sequence[str]) -> list[np.ndarray]:
    a, b = (data.kept for data in read)
    if len(a) != len(b):
        raise ValueError(
            f"{names[0]} has {len(a):,} rows and {names[1]} has {len(b):,}; "
            "give both an id column, or the same rows in the same order"
        )
    return [np.flatnonzero((a & b)[kept]) for kept in (a, b)]


def _by_id(
    read: Sequence[PredictionFile], names: Sequence[str], drop_missing: bool
) -> list[np.ndarray]:
    a, b = (data.ids for data in read)
    if a.equals(b):
        return [np.arange(len(a))] * 2
    for ids, others, (name, other) in ((a, b, names), (b, a, names[::-1])):
        repeated = np.asarray(pc.index_in(ids, ids)) != np.arange(len(ids))
        absent = np.asarray(pc.index_in(ids, others).is_null()) & (not drop_missing)
        for rows, fault in (
            (repeated, "is repeated, so the rows cannot be matched"),
            (absent, f"is not in {other}; `drop_missing` compares the rows that both have"),
        ):
            if rows.any():
                first = ids[rows.argmax()].as_py()
                raise ValueError(f"{name}: id {first!r} {fault} ({rows.sum():,} in all)")
    places = pc.index_in(a, b)
    return [np.flatnonzero(np.asarray(places.is_valid())), np.asarray(places.drop_null())]

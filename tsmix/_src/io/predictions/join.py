"""Matches the rows of a file of labels to those of the scores."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from . import cells, columns, names, values
from .contents import ReadOptions
from .sheet import Sheet


def join(labels: Sheet, scores: Sheet, options: ReadOptions) -> str:
    """Sets `labels.order` by the ids that the two share, and says so."""
    theirs = {cells.folded(scores.names[c]): c for c in scores.free if not scores.length(c)}
    shared = {
        column: theirs[cells.folded(name)]
        for column in labels.free
        if cells.folded(name := labels.names[column]) in theirs and not names.is_known(name)
        if labels.has_header and not labels.length(column) and columns.is_classes(labels, column)
    }
    ids = labels.matching(names.ID, list(shared))
    counters = labels.matching(names.COUNTER, list(shared))
    ours = ids or [column for column in shared if column not in counters] or counters
    wanted = [shared[column] for column in ours]
    if not ours:
        ours, wanted = labels.matching(names.ID)[:1], scores.matching(names.ID)[:1]
    if not (ours and wanted):
        return ""
    if (have := values.texts(labels, ours)).equals(want := values.texts(scores, wanted)):
        return ""
    order, back, name = pc.index_in(want, have), pc.index_in(have, want), labels.listing(ours)
    if not ids and order.null_count > len(order) / 2:  # so they are not the same rows' keys
        return ""
    if ours == counters:
        # pandas writes its index whether it names the rows or only counts them.
        if order.null_count or back.null_count:
            return ""
        raise ValueError(
            f"its index, {name}, is in another order than the scores'; name it id in both files to "
            "join on it, or remove it to match by position"
        )
    faults = {"is repeated": _repeated(have), "is repeated in the scores": _repeated(want)}
    if not options.drop_missing:
        faults["has no label; `drop_missing` leaves it out"] = want.filter(order.is_null())
        faults["has no scores; `drop_missing` leaves it out"] = have.filter(back.is_null())
    for fault, keys in faults.items():
        if len(keys):
            raise ValueError(
                f"{name} {cells.shown(keys[0].as_py())} {fault} ({len(keys):,} in all)"
            )
    labels.order = order
    return f", joined on {name}" + f" ({back.null_count:,} have no scores)" * bool(back.null_count)


def _repeated(keys: Any) -> Any:
    return keys.filter(np.asarray(pc.index_in(keys, keys)) != np.arange(len(keys)))

"""What tells rows apart: their ids, and their groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from . import columns, names, values
from .sheet import Sheet


def ids(sheet: Sheet, kept: np.ndarray) -> Any:
    """As Arrow text, from the first column whose ids differ, or else from all of them together."""
    found = [c for c in sheet.matching(names.ID) if not names.is_known(sheet.names[c])]
    found = [c for c in found if not sheet.length(c) and len(sheet.column(c)) == len(kept)]
    found.sort(key=lambda column: sheet.names[column].lower() != "id")
    alone = [c for c in found if len(set(map(str, sheet.head[c]))) == len(sheet.head[c])]
    return values.texts(sheet, alone[:1] or found).filter(kept) if found else None


def groups(sheets: Sequence[Sheet], name: str) -> np.ndarray:
    """Each row's cell as it was typed, from the first of the `sheets` that has the column."""
    sheet = next((x for x in sheets if name in x.names), sheets[0])
    found = columns.only(sheet, columns.chosen(sheet, [name], "by"), "groups", "by")
    if sheet.length(found[0]):
        raise ValueError(f"`by` names {name!r}, which holds lists; name a column of single values")
    distinct = pc.unique(text := values.texts(sheet, found))
    return np.array(distinct.to_pylist(), str)[np.asarray(pc.index_in(text, distinct))]

"""Labels that may be true at once, each with its own yes-or-no forecast."""

import functools
import re
from typing import Any

import numpy as np

from . import cells, columns, labels, names, scores
from .contents import ReadOptions
from .sheet import Columns, Sheet


def paired(sheet: Sheet, of_scores: Sheet) -> list[int]:
    """The columns of whole numbers that are named for the same labels as some scores."""

    def label(pattern: str, title: str) -> str:
        return cells.folded(names.class_of(pattern, title) or title)

    real = [of_scores.names[c] for c in of_scores.free if not columns.is_classes(of_scores, c)]
    scored = {label(pattern, title) for title in real for pattern in names.SCORES.values()}
    found = [c for c in sheet.free if label(names.LABEL_PREFIXES, sheet.names[c]) in scored]
    found = [column for column in found if columns.is_classes(sheet, column)]
    return found if len(found) > 1 else []


def split(text: str) -> list[str]:
    return [cells.label_text(part) for part in re.split("[|;,]", text) if part.strip()]


def from_flags(
    sheet: Sheet, found: Columns, classes: list[str], size: int, options: ReadOptions
) -> labels.Read:
    flags = labels.aligned(sheet, found, classes, size)
    ignored = np.isin(flags, list(map(cells.number, options.ignore_label))).any(axis=1)
    missing = (np.isnan(flags) | np.isin(flags, options.missing_value)).any(axis=1)
    if (bad := ((flags != 0) & (flags != 1)).any(axis=1) & ~ignored & ~missing).any():
        raise ValueError(f"{sheet.place(bad.argmax())} has a label that is neither 0 nor 1")
    status = np.select([ignored, missing], [labels.IGNORED, labels.MISSING], 0)
    return (flags == 1).astype(np.int32), status, "as 0 or 1 for each"


def from_names(sheet: Sheet, column: int, classes: list[str], options: ReadOptions) -> labels.Read:
    """From `["a", "b"]`, `[0, 2]` or `a|b`. In the last form, an empty cell has no true label."""
    ignored = set(map(cells.label_text, options.ignore_label))

    @functools.cache
    def read(cell: Any) -> tuple[list[int], int]:
        if isinstance(cell := cells.parsed(cell), list | tuple):
            texts = list(map(cells.label_text, cell))
        elif cell in classes:
            texts = [cell]
        elif cells.is_missing(cell) and (cell != "" or is_listed):
            return [], labels.MISSING
        else:
            texts = split(str(cell))
            if len(texts) == 1 and labels.match(texts, classes)[0] < 0 and texts[0] not in ignored:
                texts = texts[0].split()
        if ignored & {*texts}:
            return [], labels.IGNORED
        found = labels.match(texts, classes)
        return found, min([0, *found]) if len(set(found)) == len(found) else labels.UNKNOWN

    is_listed = any(isinstance(cell, list) for cell in sheet.head[column])
    rows = sheet.column(column).to_pylist()
    flags, status = np.zeros((len(rows), len(classes)), np.int32), np.zeros(len(rows), np.int32)
    for row, cell in enumerate(rows):
        found, status[row] = read(tuple(cell) if isinstance(cell, list) else cell)
        if status[row] == labels.UNKNOWN:
            raise ValueError(
                f"{sheet.place(row)} has {cells.shown(cell)}, which is not a set of the "
                f"labels {cells.shown(classes)}; name them in order with `classes`"
            )
        flags[row, found] = 1
    return flags, status, "as lists of the true ones"


def checked(
    is_logits: bool, matrix: np.ndarray, clip: float | None, place: scores.Place
) -> tuple[np.ndarray, int]:
    """Log-odds or probabilities, and how many rows were clipped."""
    if is_logits:
        high = np.log1p(-clip) - np.log(clip) if clip else np.inf
        low = -high
    else:
        scores.require_range(matrix, clip, place)
        low, high = clip or 0, 1 - (clip or 0)
    clipped = ((matrix < low) | (matrix > high)).any(axis=1).sum() if clip else 0
    return matrix.clip(low, high, dtype=np.float64 if clip else None), int(clipped)

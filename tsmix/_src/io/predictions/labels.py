"""Turns labels as written into class indices, or into soft labels."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from tsmix._src.io.predictions import cells
from tsmix._src.io.predictions.gather import Categories
from tsmix._src.io.predictions.options import ReadOptions
from tsmix._src.io.predictions.scores import Place

MISSING, IGNORED, _UNKNOWN = -1, -2, -3
_BINARY_NAMES = (("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos"), ("f", "t"))


@dataclasses.dataclass(frozen=True)
class Labels:
    values: np.ndarray
    missing: np.ndarray
    ignored: np.ndarray
    classes: list[str] | None  # where the labels themselves told them
    form: str


def from_categories(
    column: Categories,
    classes: Sequence[str] | None,
    num_classes: int,
    options: ReadOptions,
    place: Place,
) -> Labels:
    """By the classes' names if they fit the labels, and otherwise by position.

    `classes` may hold one name, that of a binary score's positive class.
    """
    special = _special(column, options, classes or ())
    seen = [text for text, code in zip(column.texts, special, strict=True) if text and not code]
    if classes is None or len(classes) == 1:
        classes = _binary_classes(seen, classes) if num_classes == 2 else None
    first = options.first_label
    positions = [str(first + index) for index in range(num_classes)]
    # Columns numbered from 1 are positions too, if some label is 0.
    from_one = list(classes or ()) == [str(index + 1) for index in range(num_classes)]
    named = classes is not None and not (from_one and "0" in seen and classes[-1] not in seen)
    if named and classes is not None:
        whole = sum(map(_is_integer, seen)) > len(seen) / 2
        named = not (whole and not all(map(_is_integer, classes))) or set(seen) <= set(classes)
        named &= not (first and list(classes) == [str(index) for index in range(num_classes)])
    wanted = list(classes or ()) if named else positions

    table = np.array(
        [code or found for code, found in zip(special, match(column.texts, wanted), strict=True)],
        np.int32,
    )
    values = table[column.array()]
    if (table == _UNKNOWN).any():
        row = int(np.argmax(values == _UNKNOWN))
        label = column.texts[column.array()[row]] or ""
        raise ValueError(f"{place(row)} has {_unknown_label(label, seen, wanted)}")
    form = "by name" if named and not all(map(_is_integer, wanted)) else f"counted from {wanted[0]}"
    told = list(classes) if classes is not None else None
    return Labels(values, values == MISSING, values == IGNORED, told, form)


def from_matrix(matrix: np.ndarray, num_classes: int, place: Place) -> Labels:
    """One-hot rows, vote counts or soft labels. Each row counts once, whatever its sum."""
    if matrix.shape[1] != num_classes:
        raise ValueError(f"there are labels for {matrix.shape[1]} classes, not for {num_classes}")
    bad = np.flatnonzero(((matrix < 0) | np.isinf(matrix)).any(axis=1))
    if bad.size:
        raise ValueError(f"{place(bad[0])} has a vote count that is negative or infinite")
    with np.errstate(over="ignore"):
        sums = matrix.sum(axis=1, dtype=np.float64)
    missing, none = ~((sums > 0) & np.isfinite(sums)), np.zeros(len(matrix), bool)
    if (missing | (np.count_nonzero(matrix, axis=1) == 1)).all():
        return Labels(matrix.argmax(axis=1).astype(np.int32), missing, none, None, "one-hot")
    shares = matrix / np.where(missing, 1, sums)[:, None]
    return Labels(shares, missing, none, None, "as shares of votes")


def from_top_label(truth: Categories, predicted: Categories, options: ReadOptions) -> Labels:
    """1 where the prediction is right."""
    index: dict[str, int] = {}

    def codes(column: Categories) -> np.ndarray:
        table = [
            code or index.setdefault(cells.folded(text or ""), len(index))
            for text, code in zip(column.texts, _special(column, options, ()), strict=True)
        ]
        return np.array(table, np.int32)[column.array()]

    true, guessed = codes(truth), codes(predicted)
    numbered = {all(map(_is_integer, filter(None, x.texts[:2]))) for x in (truth, predicted)}
    if len(numbered) > 1 and not (true == guessed).any():
        raise ValueError("its true and predicted labels are names and numbers; use one of the two")
    missing = (true == MISSING) | (guessed == MISSING)
    right = (true == guessed).astype(np.int32)
    return Labels(right, missing, true == IGNORED, None, "compared with the predicted ones")


def match(texts: Sequence[str | None], classes: Sequence[str]) -> list[int]:
    """Each text's class, or a negative number. Letter case counts only where it tells two apart."""
    exact = {name: index for index, name in enumerate(classes)}
    loose: dict[str, int] = {}
    for index, name in enumerate(map(cells.folded, classes)):
        loose[name] = _UNKNOWN if name in loose else index
    return [exact.get(text or "", loose.get(cells.folded(text or ""), _UNKNOWN)) for text in texts]


def _special(column: Categories, options: ReadOptions, classes: Sequence[str]) -> list[int]:
    ignored = {cells.folded(cells.label_text(text)) for text in options.ignore_label}
    gaps = {cells.label_text(value) for value in options.missing_value}

    def code(text: str | None, known: int) -> int:
        if text is not None and cells.folded(text) in ignored:
            return IGNORED
        return (
            MISSING if text is None or text in gaps or (cells.is_missing(text) and known < 0) else 0
        )

    return list(map(code, column.texts, match(column.texts, classes)))


def _binary_classes(seen: Sequence[str], positive: Sequence[str] | None) -> list[str] | None:
    distinct = {cells.folded(text): text for text in seen}
    if positive and (cells.folded(positive[0]) in distinct or positive[0] == "0"):
        others = [text for key, text in distinct.items() if key != cells.folded(positive[0])]
        if len(others) == 1 and positive[0] != "1":
            return [others[0], positive[0]]
        if not others and positive[0] != "1":
            return ["1" if positive[0] == "0" else f"not {positive[0]}", positive[0]]
    return next(
        (list(pair) for pair in _BINARY_NAMES if seen and distinct.keys() <= set(pair)), None
    )


def _unknown_label(label: str, seen: Sequence[str], classes: Sequence[str]) -> str:
    size = len(classes)
    listed = ", ".join(classes) if size <= 6 else f"{classes[0]} to {classes[-1]}"
    cause = f"the label {cells.shown(label)}, which is none of the {size} classes ({listed[:200]})"
    if classes[0] == "0" and label == str(size) and set(seen) <= set(map(str, range(1, size + 1))):
        return f"{cause}; the labels seem to count from 1: give --first-label 1"
    ignore = f"leave such rows out with --ignore-label={label[:40]}"
    if all(map(_is_integer, classes)) and (not _is_integer(label) or size == 2):
        return f"{cause}; name the classes in order with --classes, or {ignore}"
    return f"{cause}; {ignore}"


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"-?\d+", text) is not None

"""Turns labels as written into class indices, or into soft labels."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from . import cells, columns, names, values
from .contents import ReadOptions
from .sheet import Columns, Sheet
from .values import Categories

MISSING, IGNORED, UNKNOWN = -1, -2, -3
_SEVERAL = (
    "has several labels; if they are true at once, give `multilabel`, and if they are votes for "
    "one true class, give `votes`"
)
Read = tuple[np.ndarray, np.ndarray, str]  # the labels; negative where there is none; their form


def match(texts: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Each text's class, or a negative number. Letter case counts only where it tells two apart."""
    exact, loose = {name: index for index, name in enumerate(classes)}, {}
    for index, name in enumerate(map(cells.folded, classes)):
        loose[name] = UNKNOWN if name in loose else index
    return [exact.get(text, loose.get(cells.folded(text), UNKNOWN)) for text in texts]


def indices(column: Categories, classes: Sequence[str], options: ReadOptions) -> np.ndarray:
    """Each text's class, or why it has none. A class may be called "none" or "NA"."""
    table = np.array(match(column.texts, classes), np.int32)
    gaps = list(map(cells.label_text, options.missing_value))
    for code, text in enumerate(column.texts):
        if not text or text in gaps or (table[code] < 0 and cells.is_missing(text)):
            table[code] = MISSING
    ignored = [cells.folded(cells.label_text(text)) for text in options.ignore_label]
    return np.where([cells.folded(text) in ignored for text in column.texts], IGNORED, table)


def usable(column: Categories, options: ReadOptions) -> list[str]:
    return list(itertools.compress(column.texts, indices(column, (), options) == UNKNOWN))


def given_classes(options: ReadOptions) -> list[str]:
    given = options.classes[0].split(",") if len(options.classes) == 1 else options.classes
    return list(map(cells.label_text, given))


def binary_classes(seen: Sequence[str], named: Sequence[str]) -> list[str]:
    """The two classes of a lone score. Its name may give one of them."""
    words = {cells.folded(text): text for text in seen or named}
    for pair in names.BINARY.items():
        if words and words.keys() <= {*pair}:
            return list(pair)
    others = [text for key, text in words.items() if named and key != cells.folded(named[0])]
    return [*(others or [f"not {named[0]}"]), named[0]] if named and len(others) < 2 else []


def is_first(name: str, classes: Sequence[str]) -> bool:
    (index,) = match([name], classes)
    is_negative = cells.folded(name) in names.BINARY or names.matches("no[nt]?_.+", name)
    return index == 0 or (index < 0 and is_negative)


def spelled(seen: Sequence[str], classes: list[str], size: int, options: ReadOptions) -> list[str]:
    """The classes' names if they fit the labels `seen` best, and otherwise their positions."""
    positions = [str(options.first_label + x) for x in range(size)]
    choices = [classes or positions, positions][:: -1 if options.first_label else 1]
    return max(choices, key=lambda names: sum(x >= 0 for x in match(seen, names)))


def from_categories(
    sheet: Sheet, column: Categories, classes: list[str], size: int, options: ReadOptions
) -> Read:
    wanted = spelled(seen := usable(column, options), classes, size, options)
    by_position = wanted == spelled((), [], size, options)
    found = indices(column, wanted, options)[column.codes]
    row, entry = divmod(int(found.argmin()), found.shape[1])
    if found[row, entry] == UNKNOWN:
        label = column.texts[column.codes[row, entry]]
        raise ValueError(f"{sheet.place(row)} {_unknown(label, seen, wanted, by_position)}")
    if not (several := (found[:, 1:] >= 0).any(axis=1)).any():
        form = f"counted from {wanted[0]}" if by_position else "by name"
        return found[:, 0], found[:, 0], form
    if not options.votes:
        raise ValueError(f"in {column.name}, {sheet.place(several.argmax())} {_SEVERAL}")
    votes = np.stack([(found == index).sum(axis=1) for index in range(size)], axis=1)
    return votes / votes.sum(axis=1, keepdims=True).clip(1), found.max(axis=1), "as shares of votes"


def _unknown(label: str, seen: list[str], wanted: list[str], by_position: bool) -> str:
    if min(match(re.split(r"\s*[|;,+ ]\s*", label), wanted)) >= 0:
        return f"has several labels, {cells.shown(label)}; give `multilabel`"
    size = len(wanted)
    remedy = f"leave such rows out with `ignore_label={label[:40]}`"
    if wanted[0] == "0" and {*seen} <= set(map(str, range(1, size + 1))):
        remedy = "the labels seem to count from 1: give `first_label=1`"
    elif by_position and (size == 2 or not cells.is_integer(label)):
        remedy = f"name the classes in order with `classes`, or {remedy}"
    if size == 2 == len(seen) and by_position:
        remedy = f"name a lone score's class with `positive_class`, {remedy}"
    if size == 2 < len(seen):
        remedy += "; if the score is the predicted class's, give `predicted_column`"
    listed = ", ".join(wanted)[:200] if size <= 6 else f"{wanted[0]} to {wanted[-1]}"
    cause = f"has the label {cells.shown(label)}, which is none of the {size} classes"
    return f"{cause} ({listed}); {remedy}"


def aligned(sheet: Sheet, found: Columns, classes: list[str], size: int) -> np.ndarray:
    """A number for each row and class, with the columns matched to the classes by name."""
    named = columns.classes_of(sheet, found, names.LABEL_PREFIXES, ())
    found, own = list(named.values()) or found, list(named)
    if own and sorted(order := match(classes, own)) == list(range(len(own))):
        found = [found[index] for index in order]
    elif own and classes and not (classes[0].isdigit() or own[0].isdigit()):
        raise ValueError(f"its labels are for {own}, but its scores for {classes}")
    votes, name = values.numbers(sheet, found), sheet.listing(found, 2)
    if votes.shape[1] != size:
        raise ValueError(f"{name} has {votes.shape[1]} labels a row, but there are {size} classes")
    return votes


def from_matrix(
    sheet: Sheet, found: Columns, classes: list[str], size: int, options: ReadOptions
) -> Read:
    """One-hot rows, vote counts or soft labels. Each row counts once, whatever its sum."""
    votes, name = aligned(sheet, found, classes, size), sheet.listing(found, 2)
    if (bad := ((votes < 0) | (votes > 1e30)).any(axis=1)).any():
        raise ValueError(f"{sheet.place(bad.argmax())} has a negative or infinite vote count")
    sums = votes.sum(axis=1, dtype=np.float64)
    status = np.where(sums > 0, votes.argmax(axis=1), MISSING).astype(np.int32)
    if ((status < 0) | (np.count_nonzero(votes, axis=1) == 1)).all():
        return status, status, "one-hot"
    is_said = options.votes or sheet.matching(r".*(votes?|counts?)(_.*|\d*)", found)
    if (several := sums > 1.1).any() and not (is_said or (votes > 1).any()):
        raise ValueError(f"in {name}, {sheet.place(several.argmax())} {_SEVERAL}")
    return votes / np.where(status < 0, 1, sums)[:, None], status, "as shares of votes"


def from_top_label(
    truth: Categories | None, predicted: Categories | None, options: ReadOptions
) -> Read:
    """1 where the prediction is right."""
    if not (truth and predicted) or (truth.codes[:, 1:] >= 0).any():
        raise ValueError("top-label rows need one true label each, not several")
    true, guessed = usable(truth, options), usable(predicted, options)
    both = [list({cells.folded(text): text for text in true + guessed}.values())] * 2
    if len({any(map(cells.is_integer, x)) for x in (true, guessed) if x}) > 1:
        given = given_classes(options)
        both = [spelled(seen, given, len(given), options) for seen in (true, guessed)]
        if min(match(true, both[0]) + match(guessed, both[1])) < 0:
            raise ValueError(
                f"of {truth.name} and {predicted.name}, one has names and one numbers; list the "
                "names in order with `classes`"
            )
    pairs = zip((truth, predicted), both, strict=True)
    label, guess = (indices(x, classes, options)[x.codes[:, 0]] for x, classes in pairs)
    right = np.select([label < 0, guess == MISSING], [label, MISSING], label == guess)
    return right, right, f"compared with {predicted.name}"

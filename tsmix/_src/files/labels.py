"""Turns labels as written into class indices, soft labels, or a yes or no for each label."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.files import cells, columns, names
from tsmix._src.files.table import Categories, ReadOptions, Table, spelled_out

MISSING, IGNORED, UNKNOWN = -1, -2, -3
_SEVERAL = (
    "has several labels; if they are true at once, give `multilabel`, and if they are votes for "
    "one true class, give `votes`"
)
_ALIKE = "name each pair alike, as in prob_cat and label_cat"
Read = tuple[np.ndarray, np.ndarray, str]  # the labels; negative where there is none; their form


class Written(NamedTuple):
    """Labels before their classes are known. One-hot rows and votes are not `categories`."""

    table: Table
    columns: list[int]
    categories: Categories | None
    seen: list[str]  # the classes that they name
    joined: str = ""  # a note of how they were joined to the scores


def as_written(table: Table, found: list[int], options: ReadOptions) -> Written:
    lists = [x for x in table.head[found[0]] if isinstance(x, list) and x]
    is_even = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    is_choice = not options.multilabel and are_one_hot(lists)  # among differing numbers of options
    if len(found) > 1 or is_choice or (is_even and cells.is_numeric(lists[0])):
        named = columns.classes_of(table, found, names.LABEL_PREFIXES, ())
        return Written(table, found, None, list(named) if options.multilabel else [])
    categories = table.categories(found)
    seen = _usable(categories, options)
    if options.multilabel:
        seen = list(dict.fromkeys(part for text in seen for part in _split(text)))
    return Written(table, found, categories, seen)


def are_one_hot(lists: Sequence[list[Any]]) -> bool:
    rows = [sorted(map(cells.number, entries)) for entries in lists]
    return bool(rows) and all(len(x) > 1 and x == [0] * (len(x) - 1) + [1] for x in rows)


def read_labels(
    written: Written, classes: list[str], size: int, options: ReadOptions, *, is_ragged: bool
) -> Read:
    """`is_ragged` says that the rows may have differing numbers of options."""
    table, found, categories, seen, _ = written
    is_short = not categories and 0 < table.length(found[0]) < size
    if is_short and (columns.head(table, found) > 1).any() and not options.votes:
        # Too few for a count of each class, so they list the true ones.
        categories = table.categories(found)
    if options.multilabel and categories:
        return _from_sets(table, found[0], spelled(seen, classes, size, options), options)
    if categories:
        return _from_categories(table, categories, classes, size, options)
    matrix = _aligned(written, classes, size, is_ragged)
    if options.multilabel:
        return _from_flags(table, matrix, options)
    return _from_votes(written, matrix, options)


def read_outcomes(
    truth: Categories | None, predicted: Categories | None, options: ReadOptions
) -> Read:
    """1 where the prediction is right."""
    if not (truth and predicted) or (truth.codes[:, 1:] >= 0).any():
        raise ValueError("top-label rows need one true label each, not several")
    true, guessed = _usable(truth, options), _usable(predicted, options)
    of_true = of_guessed = list({cells.folded(text): text for text in true + guessed}.values())
    if len({any(map(cells.is_integer, x)) for x in (true, guessed) if x}) > 1:
        given = list(options.classes)
        of_true, of_guessed = (spelled(x, given, len(given), options) for x in (true, guessed))
        if min(match(true, of_true) + match(guessed, of_guessed)) < 0:
            raise ValueError(
                f"of {truth.name} and {predicted.name}, one has names and one numbers; list the "
                "names in order with `classes`"
            )
    label = indices(truth.texts, of_true, options)[truth.codes[:, 0]]
    guess = indices(predicted.texts, of_guessed, options)[predicted.codes[:, 0]]
    right = np.select([label < 0, guess == MISSING], [label, MISSING], label == guess)
    return right, right, f"compared with {predicted.name}"


def match(texts: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Each text's class, or a negative number. Letter case counts only where it tells two apart."""
    exact = {name: index for index, name in enumerate(classes)}
    loose: dict[str, int] = {}
    for index, name in enumerate(map(cells.folded, classes)):
        loose[name] = UNKNOWN if name in loose else index
    return [exact.get(text, loose.get(cells.folded(text), UNKNOWN)) for text in texts]


def indices(texts: Sequence[str], classes: Sequence[str], options: ReadOptions) -> np.ndarray:
    """Each text's class, or why it has none. A class may be called "none" or "NA"."""
    found = np.array(match(texts, classes), np.int32)
    gaps = list(map(cells.label_text, options.missing_value))
    for code, text in enumerate(texts):
        if not text or text in gaps or (found[code] < 0 and cells.is_missing(text)):
            found[code] = MISSING
    ignored = list(map(cells.folded, options.ignore_label))
    return np.where([cells.folded(text) in ignored for text in texts], IGNORED, found)


def spelled(seen: Sequence[str], classes: list[str], size: int, options: ReadOptions) -> list[str]:
    """The classes' names if they fit the labels `seen` best, and otherwise their positions."""
    positions = [str(options.first_label + x) for x in range(size)]
    choices = [positions, classes] if options.first_label else [classes or positions, positions]
    if size == 2 and set(seen) == {"0", "255"}:  # as an image holds a mask
        choices.append(["0", "255"])
    return max(choices, key=lambda names: sum(x >= 0 for x in match(seen, names)))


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


def _usable(column: Categories, options: ReadOptions) -> list[str]:
    return list(itertools.compress(column.texts, indices(column.texts, (), options) == UNKNOWN))


def _from_categories(
    table: Table, column: Categories, classes: list[str], size: int, options: ReadOptions
) -> Read:
    seen = _usable(column, options)
    wanted = spelled(seen, classes, size, options)
    by_position = wanted == spelled((), [], size, options)
    found = indices(column.texts, wanted, options)[column.codes]
    row, entry = divmod(int(found.argmin()), found.shape[1])
    if found[row, entry] == UNKNOWN:
        label = column.texts[column.codes[row, entry]]
        raise ValueError(f"{table.place(row)} {_unknown(label, seen, wanted, by_position)}")
    several = (found[:, 1:] >= 0).any(axis=1)
    if not several.any():
        return found[:, 0], found[:, 0], f"counted from {wanted[0]}" if by_position else "by name"
    if not options.votes:
        raise ValueError(f"in {column.name}, {table.place(several.argmax())} {_SEVERAL}")
    votes = np.stack([(found == index).sum(axis=1) for index in range(size)], axis=1)
    return votes / votes.sum(axis=1, keepdims=True).clip(1), found.max(axis=1), "as shares of votes"


def _unknown(label: str, seen: list[str], wanted: list[str], by_position: bool) -> str:
    if min(match(re.split(r"\s*[|;,+ ]\s*", label[:1000]), wanted)) >= 0:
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


def _aligned(written: Written, classes: list[str], size: int, is_ragged: bool) -> np.ndarray:
    """A number for each row and class, with the columns matched to the classes by name."""
    table = written.table
    named = columns.classes_of(table, written.columns, names.LABEL_PREFIXES, ())
    own = list(named)
    found = list(named.values()) or written.columns
    order = match(classes, own)
    if min(order, default=0) < 0:  # as prob1_outcome is for prob1, and home_won for p_home
        order = match(columns.cores(classes), columns.cores(own))
    if own and sorted(order) == list(range(len(own))):
        found = [found[index] for index in order]
    elif own and classes and not (classes[0].isdigit() or own[0].isdigit()):
        raise ValueError(f"its labels are for {own}, but its scores for {classes}; {_ALIKE}")
    votes, name = table.numbers(found, ragged=is_ragged), table.listing(found)
    if is_ragged:
        votes = np.nan_to_num(votes, posinf=np.inf, neginf=-np.inf)
    if votes.shape[1] != size:
        raise ValueError(f"{name} has {votes.shape[1]} labels a row, but there are {size} classes")
    return votes


def _from_votes(written: Written, votes: np.ndarray, options: ReadOptions) -> Read:
    """One-hot rows, vote counts or soft labels. Each row counts once, whatever its sum."""
    table, name = written.table, written.table.listing(written.columns)
    bad = ((votes < 0) | (votes > 1e30)).any(axis=1)
    if bad.any():
        raise ValueError(f"{table.place(bad.argmax())} has a negative or infinite vote count")
    sums = votes.sum(axis=1, dtype=np.float64)
    status = np.where(sums > 0, votes.argmax(axis=1), MISSING).astype(np.int32)
    if ((status < 0) | (np.count_nonzero(votes, axis=1) == 1)).all():
        return status, status, "one-hot"
    is_said = options.votes or table.matching(r".*(votes?|counts?)(_.*|\d*)", written.columns)
    # Flags and images' masks have values above 1 too, but not counts that vary along each row.
    are_counts = ((votes > 1) & (votes != 255)).any() and not table.axes
    several = sums > 1.1
    if several.any() and not (is_said or are_counts):
        raise ValueError(f"in {name}, {table.place(several.argmax())} {_SEVERAL}")
    return votes / np.where(status < 0, 1, sums)[:, None], status, "as shares of votes"


def _from_flags(table: Table, flags: np.ndarray, options: ReadOptions) -> Read:
    ignored = np.isin(flags, list(map(cells.number, options.ignore_label))).any(axis=1)
    missing = (np.isnan(flags) | np.isin(flags, options.missing_value)).any(axis=1)
    is_yes = flags == (1 if (flags == 1).any() else 255)
    bad = ((flags != 0) & ~is_yes).any(axis=1) & ~ignored & ~missing
    if bad.any():
        raise ValueError(f"{table.place(bad.argmax())} has a label that is neither 0 nor 1")
    status = np.select([ignored, missing], [IGNORED, MISSING], 0)
    return is_yes.astype(np.int32), status, "as 0 or 1 for each"


def _from_sets(table: Table, column: int, classes: list[str], options: ReadOptions) -> Read:
    """From `["a", "b"]`, `[0, 2]` or `a|b`. In the last form, an empty cell has no true label."""
    ignored = set(options.ignore_label)
    is_listed = any(isinstance(cell, list) for cell in table.head[column])

    @functools.cache
    def read(cell: Any) -> tuple[list[int], int]:
        cell = cells.parsed(cell)
        if isinstance(cell, list | tuple):
            texts = list(map(cells.label_text, cell))
        elif cell in classes:
            texts = [cell]
        elif cells.is_missing(cell) and (cell != "" or is_listed):
            return [], MISSING
        else:
            texts = _split(str(cell))
            if len(texts) == 1 and match(texts, classes)[0] < 0 and texts[0] not in ignored:
                texts = texts[0].split()
        if ignored & {*texts}:
            return [], IGNORED
        found = match(texts, classes)
        return found, min([0, *found]) if len(set(found)) == len(found) else UNKNOWN

    rows = spelled_out(table.column(column)).to_pylist()
    flags = np.zeros((len(rows), len(classes)), np.int32)
    status = np.zeros(len(rows), np.int32)
    for row, cell in enumerate(rows):
        found, status[row] = read(tuple(cell) if isinstance(cell, list) else cell)
        if status[row] == UNKNOWN:
            raise ValueError(
                f"{table.place(row)} has {cells.shown(cell)}, which is not a set of the "
                f"labels {cells.shown(classes)}; name them in order with `classes`"
            )
        flags[row, found] = 1
    return flags, status, "as lists of the true ones"


def _split(text: str) -> list[str]:
    return [cells.label_text(part) for part in re.split("[|;,]", text) if part.strip()]

"""Scores that come with their classes: listed by rank, or for the predicted class alone."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from . import cells, columns, labels, names, scores, values
from .contents import ReadOptions
from .sheet import Sheet
from .values import Categories

_MANY_ROWS = 8  # so many are not all sorted by chance
_RANK = re.compile(r"\d+(st|nd|rd|th)?|first|second|third|fourth|fifth", re.IGNORECASE)


class Ranked(NamedTuple):
    """Two columns of lists, or two runs of numbered columns."""

    scores: list[int]
    classes: list[int]


def find_ranks(sheet: Sheet, options: ReadOptions) -> Ranked | None:
    runs = collections.defaultdict(list)
    for column, name in enumerate(sheet.names):
        runs[column if sheet.length(column) else _RANK.sub("#", name)].append(column)
    groups = [x for x in runs.values() if len(x) > 1 or sheet.length(x[0])]
    whole = [x for x in groups if columns.is_classes(sheet, x[0])]
    real = [x for x in groups if x not in whole]
    scored = [x for x in real if names.kind(sheet.names[x[0]])]
    scored = scored or [x for x in real if sheet.matching("(.+_)?values?", x)]
    if options.score_columns:
        scored = [columns.chosen(sheet, options.score_columns, "score_columns")]
    for pair in (Ranked(a, b) for a in scored for b in whole if a != b):
        if _are_ranks(sheet, pair, options):
            sheet.claim(pair.classes)
            return pair
    return None


def _are_ranks(sheet: Sheet, pair: Ranked, options: ReadOptions) -> bool:
    found, listed = columns.head(sheet, pair.scores), columns.head(sheet, pair.classes, str)
    rows = [row for row in listed.tolist() if not all(map(cells.is_missing, row))]
    if not rows or any(len(set(row) - {""}) != found.shape[1] - row.count("") for row in rows):
        return False
    name, steps = sheet.names[pair.classes[0]], np.diff(found)
    is_sorted = not ((steps > 0).any() and (steps < 0).any())
    is_numbers, is_said = cells.is_numeric(rows[0][0]), names.matches(names.RANKED, name)
    is_one_hot = set(map(cells.number, np.ravel(rows))) == {0, 1}
    if is_numbers and (is_one_hot or len(rows) < _MANY_ROWS) and not options.labels:
        # Votes can look like ranks. They are votes if no other column holds the labels.
        others = [column for column in sheet.free if column not in pair.classes]
        if not sheet.matching("|".join(names.LABELS), others):
            return False
    varies = len(np.unique(listed, axis=0)) > 1
    if is_sorted and (varies or is_numbers):
        return (is_said or len(rows) >= _MANY_ROWS) and (varies or not (steps > 0).any())
    # Scores in class order may have a ranking beside them, which then starts with the largest's.
    tops = set(zip(found.argmax(axis=1), listed[:, 0], strict=False))
    is_beside = len(tops) == len(dict(tops)) == len(set(listed[:, 0])) and (varies or is_numbers)
    is_shuffled = len(set(np.ravel(rows))) == found.shape[1] and not is_one_hot
    return is_said and not is_beside and (is_shuffled or not is_numbers)


def unrank(
    matrix: np.ndarray, ranked: Categories, given: list[str], seen: Sequence[str]
) -> tuple[np.ndarray, list[str], np.ndarray | None, Categories | None]:
    """The scores in class order, the classes and each score's; or else the top score and class."""
    if matrix.shape != ranked.codes.shape:
        raise ValueError("its rows list different numbers of classes and of scores")
    found = [text for text in ranked.texts if text]
    if len(alike := {cells.folded(text): text for text in found}) == matrix.shape[1]:
        found = list(alike.values())
    if all(map(cells.is_integer, found)):
        found.sort(key=int)
    elif (ranked.codes != ranked.codes[0]).any():
        found.sort()
        if seen and all(map(cells.is_integer, seen)) and not given:
            raise ValueError("its labels are numbers, but its ranked classes names; give `classes`")
    classes = given if set(found) <= set(given) else found
    order = np.array(labels.match(ranked.texts, classes))[ranked.codes]
    if len(classes) == order.shape[1] > 1 and ((order < 0) == (order[:, :1] < 0)).all():
        placed = np.full_like(matrix, np.nan)
        np.put_along_axis(placed, order.clip(-1), matrix, axis=1)
        return placed, classes, order, None
    # A listed class's NaN comes out on top, and so makes its row a missing one.
    is_listed = np.array([not cells.is_missing(text) for text in ranked.texts])[ranked.codes]
    matrix = np.where(np.isnan(matrix) & ~is_listed & is_listed[:, :1], -np.inf, matrix)
    best = np.arange(len(matrix)), matrix.argmax(axis=1)
    return matrix[best][:, None], [], None, ranked._replace(codes=ranked.codes[best][:, None])


def second_labels(sheet: Sheet, options: ReadOptions, words: Collection[str]) -> Categories | None:
    """A `label` that is not the true one, which beside a lone score may be the model's."""
    found = [c for c in sheet.free if re.fullmatch(r"(?i)(.+\.)?label|.+\.class", sheet.names[c])]
    found = [c for c in found if columns.holds(sheet, c, words) and not options.predicted_column]
    return values.categories(sheet, found[:1]) if found else None


def is_top_label(
    lone: np.ndarray, kind: str | None, said: str | None, guess: Categories, words: Collection[str]
) -> bool:
    """Whether a lone score is the predicted class's, rather than always the same class's."""
    found = {x: code for code, x in enumerate(map(cells.folded, guess.texts)) if x}
    if len(found.keys() & words or found) > 2:
        return True
    score = scores.converted(lone, scores.find_kind(lone, kind or "probs", True, ""))[:, 0]
    groups = {x: score[(guess.codes[:, 0] == code) & (score >= 0)] for x, code in found.items()}
    groups = {x: group for x, group in groups.items() if group.size and not cells.is_missing(x)}
    if len(groups) == 2:
        low, high = sorted(groups.values(), key=np.mean)
        # One threshold parts the two predictions, and hardly by chance.
        if low.max() <= high.min() and scipy.special.comb(low.size + high.size, low.size) > 1000:
            return False
    # Where the first class is predicted, the second's probability would be below a half.
    firsts = [group for x, group in groups.items() if x not in names.BINARY.values()]
    return said == "top_label" or (bool(firsts) and np.quantile(np.hstack(firsts), 0.1) >= 0.5)

"""Tells an option that a question does not have from a score that is missing."""

import string
from collections.abc import Sequence

import numpy as np

from tsmix._src.files.scores import Known, Scores

_FEWEST_ROWS = 3  # with blanks, for those to be a habit of the file
_CLEAR_LABELS = 5  # so many would have fallen on a column's blanks, were those lost scores


def may_vary(scores: Scores) -> bool:
    is_plain = not scores.table.axes and scores.table.num_members == 1 and scores.order is None
    return is_plain and scores.size > 2 and bool(np.isnan(scores.matrix).any())


def with_letters(scores: Scores, seen: Sequence[str]) -> Scores:
    """Options that have no names are A, B, C and so on, if the labels call them that."""
    letters = list(string.ascii_uppercase[: scores.size])
    is_lettered = seen and len(letters) == scores.size and {x.upper() for x in seen} <= {*letters}
    is_wanted = is_lettered and not scores.classes and may_vary(scores)
    return scores._replace(classes=letters) if is_wanted else scores


def find_absent(
    scores: Scores, gaps: np.ndarray, true: np.ndarray | None, known: Known
) -> np.ndarray | None:
    """Those of the `[N, K]` gaps that are absent options. A row's label is never one."""
    if not (gaps.any() and may_vary(scores)):
        return None
    is_short = gaps.any(axis=1) & ((~gaps).sum(axis=1) > 1)
    is_answered, by_chance = np.zeros(len(gaps), bool), np.zeros(scores.size)
    if true is not None:
        chosen = true[:, None] == np.arange(scores.size) if true.ndim == 1 else true > 0
        is_answered = is_short & (chosen & gaps).any(axis=1)
        by_chance = gaps[is_short].sum(axis=0) * chosen.mean(axis=0)
    is_lettered = all(len(name) == 1 and name.isalpha() for name in scores.classes or ["?"])
    in_order = gaps[:, np.argsort(scores.classes)] if is_lettered else gaps
    is_last = ~(in_order[:, :-1] & ~in_order[:, 1:]).any(axis=1)
    if known.has_options:
        is_absent = is_short
    elif scores.table.is_ragged(scores.columns[0]):
        is_absent = is_last
    elif is_short.sum() < _FEWEST_ROWS or is_answered.sum() > by_chance.sum() / 10:
        return None
    elif scores.written in ("probs", "percent"):
        is_absent = abs(np.nansum(scores.matrix, axis=1) - 1) < 0.03
        is_absent &= is_absent[is_short].mean() > 0.9
    else:
        is_usual = (is_lettered or is_short.mean() >= 0.1) and is_last[is_short].mean() > 0.9
        is_absent = (is_last & is_usual) | ~gaps[:, by_chance < _CLEAR_LABELS].any(axis=1)
    absent = gaps & (is_absent & is_short & ~is_answered)[:, None]
    return absent if absent.any() else None

"""Reads the scores, by class, by rank or alone, and settles their classes and their kind."""

import collections
import math
import re
import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tsmix._src.files import cells, columns, labels, names
from tsmix._src.files.table import Categories, ReadOptions, Table

SUM_TOLERANCE = 2.5e-3
_MANY_ROWS = 8  # so many are not all sorted by chance
_FEWEST_ROWS = 3  # with blanks, for those to be a habit of the file
_CLEAR_LABELS = 5  # so many would have fallen on a column's blanks, were those lost scores


class Ranked(NamedTuple):
    """Two columns of lists, or two runs of numbered columns."""

    scores: list[int]
    classes: list[int]


class Known(NamedTuple):
    """What the labels, or a calibrator, say of the classes."""

    classes: Sequence[str] = ()
    lone: Sequence[str] = ()  # the class of a lone score that names none
    are_placed: bool = False  # whether labels have a value for each column, in the columns' order
    size: int | None = None  # a calibrator's number of classes
    has_options: bool = False  # whether a row may lack some of those
    has_event: bool = False  # whether it may have been fitted to a lone score
    num_members: int = 0  # of the ensemble that it was fitted to


class Scores(NamedTuple):
    """`matrix` has logits or probabilities, or if `is_top_label`, that of the `predicted` class."""

    table: Table
    matrix: np.ndarray
    columns: list[int]
    classes: list[str]
    order: np.ndarray | None  # the class of each of the file's scores, if they are not in order
    written: str  # the file's own kind, which may be "log_probs" or "percent" too
    name: str
    predicted: Categories | None
    ranked: Ranked | None
    is_top_label: bool
    is_named: bool  # whether the header gives a class
    is_said: bool  # whether the header or the user gives the kind
    width: int  # how many of the classes have a place in the file

    @property
    def is_lone(self) -> bool:
        return self.matrix.shape[1] == 1

    @property
    def size(self) -> int:
        """The number of classes. A lone score stands for two."""
        return max(2, self.matrix.shape[1])

    @property
    def may_lack_options(self) -> bool:
        is_plain = not self.table.axes and self.table.num_members == 1 and self.order is None
        return is_plain and self.size > 2 and bool(np.isnan(self.matrix).any())


def sample(scores: np.ndarray, values: int = 2**20) -> slice:
    """Evenly spaced rows that hold about so many values."""
    return slice(None, None, max(1, scores.size // values))


def whole_sample(scores: np.ndarray) -> np.ndarray:
    """Some rows that have no gap; or if all lack an option, the rows with 0 for those."""
    rows = scores[sample(scores)]
    gaps = np.isnan(rows)
    whole = rows[~gaps.any(axis=1)]
    return whole if len(whole) else np.where(gaps, 0, rows)[~gaps.all(axis=1)]


def read_scores(table: Table, options: ReadOptions, ranked: Ranked | None, known: Known) -> Scores:
    given, seen = list(options.classes), known.classes
    words = dict.fromkeys(map(cells.folded, given or seen))
    of_predicted = columns.find_predicted(table, options, words)
    found = ranked.scores if ranked else columns.find_scores(table, options, words, of_predicted)
    said = names.kind(*(table.names[column] for column in table.claim(found)))
    kind = options.kind or {"unsaid": None, "top_label": "probs"}.get(said or "", said)
    named = {} if ranked else columns.classes_of(table, found, names.SCORES.get(said or ""), words)
    classes = given if set(given) == set(named) else list(named)
    is_yes_first = tuple(map(cells.folded, classes[::-1])) in names.NO_AND_YES
    if is_yes_first and not (given or known.are_placed):
        classes.reverse()  # a label of 1 is a yes, wherever its column stands
    found = [named[name] for name in classes] or found
    matrix = table.numbers(found, ragged=bool(ranked) or not options.multilabel)
    name, width = table.listing(found), matrix.shape[1]
    with np.errstate(over="ignore"):
        for gap in np.array(options.missing_value, matrix.dtype):
            matrix[matrix == gap] = np.nan

    order, is_top = None, False
    is_predicted = {*of_predicted} - {*found} and not options.multilabel
    predicted = _predicted(table, of_predicted, matrix) if is_predicted else None
    if ranked:
        matrix, classes, order, top = _unrank(matrix, table.categories(ranked.classes), given, seen)
        predicted, is_top = top or predicted, top is not None
    if known.has_options and order is None and 1 < matrix.shape[1] < (known.size or 0):
        lacking = (known.size or 0) - width
        matrix = np.pad(matrix, ((0, 0), (0, lacking)), constant_values=np.nan)
        rest = [x for x in seen or map(str, range(width + lacking)) if x not in classes]
        classes = classes + rest if len(rest) == lacking else classes
    is_lone = matrix.shape[1] == 1
    if options.multilabel and is_lone:
        raise ValueError(f"`multilabel` needs every label's score, but {name} gives one a row")
    is_named = any(cells.folded(x) in words or x.isdigit() for x in classes)
    if is_lone and not (ranked or is_named or kind == "logits" or table.num_members > 1):
        likely = predicted or _predicted(table, _second_labels(table, options, words), matrix)
        if likely and _is_top_label(matrix, kind, said, likely, words):
            predicted, is_top = likely, True
        elif not likely and said == "top_label" and not options.kind:
            raise ValueError(
                f"{name} may be the predicted class's; give `predicted_column`, or `kind=probs` if "
                "it is the second class's"
            )
    each = matrix.reshape(-1, 1) if options.multilabel else matrix
    written = _find_kind(each, kind, is_top or is_named or len(classes) > 1, name)
    if is_top and written == "logits":
        raise ValueError(f"{name}: a top class's logit alone gives no probability; save them all")

    size = max(2, matrix.shape[1])
    if given and not is_top and not len(given) == len(set(given)) == size:
        raise ValueError(f"`classes` must give {size} different names, one per class")
    stored = list(table.class_names)
    stored = stored if len(stored) == len(set(stored)) == size else []
    if is_top:
        classes = []
    elif is_lone:
        own = classes  # the one in its name, if any
        lone = [] if options.first_label else known.lone
        classes = given or stored or labels.binary_classes(seen, own or lone)
        order = np.array([[1, 0]]) if own and labels.is_first(own[0], classes) else None
    else:
        classes = given or classes or stored
    matrix = _converted(each, written).reshape(matrix.shape)
    reading = predicted, ranked, is_top, is_named, written == kind
    return Scores(table, matrix, found, classes, order, written, name, *reading, width)


def find_ranks(table: Table, options: ReadOptions) -> Ranked | None:
    runs = [x for x in columns.runs(table, table.free) if len(x) > 1 or table.length(x[0])]
    whole = [x for x in runs if columns.is_classes(table, x[0])]
    whole.sort(key=lambda run: not table.matching(names.RANKED, run[:1]))
    real = [x for x in runs if not columns.is_classes(table, x[0])]
    scored = [x for x in real if names.kind(table.names[x[0]])]
    scored = scored or [x for x in real if table.matching("(.+_)?values?", x)]
    if options.score_columns:
        scored = [columns.chosen(table, options.score_columns, "score_columns")]
    for pair in (Ranked(a, b) for a in scored for b in whole if a != b):
        if _are_ranks(table, pair, options) and (options.score_columns or _is_widest(table, pair)):
            table.claim(pair.classes)
            return pair
    return None


def with_letters(scores: Scores, seen: Sequence[str]) -> Scores:
    """Options that have no names are A, B, C and so on, if the labels call them that."""
    letters = list(string.ascii_uppercase[: scores.size])
    is_lettered = seen and len(letters) == scores.size and {x.upper() for x in seen} <= {*letters}
    is_wanted = is_lettered and not scores.classes and scores.may_lack_options
    return scores._replace(classes=letters) if is_wanted else scores


def find_absent(
    scores: Scores, gaps: np.ndarray, true: np.ndarray | None, known: Known
) -> np.ndarray | None:
    """Those of the `[N, K]` gaps that are absent options. A row's label is never one."""
    if not (gaps.any() and scores.may_lack_options):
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


def _find_kind(scores: np.ndarray, kind: str | None, has_classes: bool, name: str) -> str:
    """`kind` is what the names or the user say. One stray value settles nothing."""
    rows = whole_sample(scores).astype(np.float64)
    if not len(rows):
        return kind or "probs"
    is_lone = rows.shape[1] == 1
    positive = (rows >= 0).all(axis=1)
    in_range = np.mean(positive & (rows <= 1 + SUM_TOLERANCE).all(axis=1)) >= 0.75
    with np.errstate(invalid="ignore", over="ignore"):
        sums = rows.sum(axis=1)
    sum_to_1 = np.mean(positive & (abs(sums - 1) < 0.03)) >= 0.75
    sum_to_100 = np.mean(positive & (abs(sums - 100) < 3)) >= 0.75
    is_large = is_lone and positive.mean() > 0.98 and np.mean(rows > 1) > 0.25
    may_scale = kind == "probs" or (kind is None and has_classes and not is_lone)
    is_percent = (is_large and 10 < rows.max() <= 100) if is_lone else sum_to_100
    if may_scale and is_percent:
        return "percent"
    if kind is not None:
        return kind
    if has_classes and in_range and (is_lone or sum_to_1):
        return "probs"
    if is_large or (sum_to_100 and not is_lone):
        doubt = "percentages; give `kind=percent`"
    elif is_lone and rows.max() <= 0 and (rows.max() > -0.1 or len(rows) >= 30):
        doubt = "logarithms; give `kind=log_probs`"
    elif in_range:
        doubt = "probabilities; give `kind=probs`"
    else:
        return "logits"
    raise ValueError(f"{name} could be either logits or {doubt} or `kind=logits`")


def _converted(scores: np.ndarray, kind: str) -> np.ndarray:
    """To logits or probabilities. Logarithms of several probabilities are logits as they are."""
    if kind == "log_probs" and scores.shape[1] == 1:
        return np.exp(scores.clip(max=99), dtype=np.float64)
    return scores / 100 if kind == "percent" else scores


def _are_ranks(table: Table, pair: Ranked, options: ReadOptions) -> bool:
    found, listed = columns.head(table, pair.scores), columns.head(table, pair.classes, str)
    rows = [row for row in listed.tolist() if not all(map(cells.is_missing, row))]
    if not rows or any(len(set(row) - {""}) != found.shape[1] - row.count("") for row in rows):
        return False
    steps = np.diff(found)
    is_sorted = not ((steps > 0).any() and (steps < 0).any())
    is_numbers = cells.is_numeric(rows[0][0])
    is_said = names.matches(names.RANKED, table.names[pair.classes[0]])
    is_one_hot = set(map(cells.number, np.ravel(rows))) == {0, 1}
    if is_numbers and (is_one_hot or len(rows) < _MANY_ROWS) and not options.labels:
        # Votes can look like ranks. They are votes if no other column holds the labels.
        others = sorted({*table.free} - {*pair.classes})
        if not table.matching("|".join(names.LABELS), others):
            return False
    varies = len(np.unique(listed, axis=0)) > 1
    if is_sorted and (varies or is_numbers):
        return (is_said or len(rows) >= _MANY_ROWS) and (varies or not (steps > 0).any())
    # Scores in class order may have a ranking beside them, which then starts with the largest's.
    tops = set(zip(found.argmax(axis=1), listed[:, 0], strict=False))
    is_beside = len(tops) == len(dict(tops)) == len(set(listed[:, 0])) and (varies or is_numbers)
    is_shuffled = len(set(np.ravel(rows))) == found.shape[1] and not is_one_hot
    return is_said and not is_beside and (is_shuffled or not is_numbers)


def _is_widest(table: Table, pair: Ranked) -> bool:
    """A top few may stand beside the scores of every class."""
    widths: collections.Counter = collections.Counter()
    for column in {*table.free} - {*pair.scores, *pair.classes}:
        if not columns.is_classes(table, column):
            widths[names.kind(table.names[column])] += table.length(column) or 1
    del widths[None]
    return max(widths.values(), default=0) <= (table.length(pair.scores[0]) or len(pair.scores))


def _unrank(
    matrix: np.ndarray, ranked: Categories, given: list[str], seen: Sequence[str]
) -> tuple[np.ndarray, list[str], np.ndarray | None, Categories | None]:
    """The scores in class order, the classes and each score's; or else the top score and class."""
    if matrix.shape != ranked.codes.shape:
        raise ValueError("its rows list different numbers of classes and of scores")
    found = [text for text in ranked.texts if text]
    alike = {cells.folded(text): text for text in found}
    if len(alike) == matrix.shape[1]:
        found = list(alike.values())
    if all(map(cells.is_integer, found)):
        found.sort(key=int)
    elif ((ranked.codes != ranked.codes.max(axis=0)) & (ranked.codes >= 0)).any():
        found.sort()
        if seen and all(map(cells.is_integer, seen)) and not given:
            raise ValueError("its labels are numbers, but its ranked classes names; give `classes`")
    classes = given if set(found) <= set(given) else found
    order = np.array(labels.match(ranked.texts, classes))[ranked.codes]
    is_listed_in_order = ((order == np.arange(order.shape[1])) | (order < 0)).all()
    if len(classes) == order.shape[1] and is_listed_in_order and (order[:, :1] > order).any():
        return matrix, classes, None, None  # the names of each row's options, and no ranking
    if len(classes) == order.shape[1] > 1 and ((order < 0) == (order[:, :1] < 0)).all():
        placed = np.full_like(matrix, np.nan)
        np.put_along_axis(placed, order.clip(-1), matrix, axis=1)
        return placed, classes, order, None
    # A listed class's NaN comes out on top, and so makes its row a missing one.
    is_listed = np.array([not cells.is_missing(text) for text in ranked.texts])[ranked.codes]
    matrix = np.where(np.isnan(matrix) & ~is_listed & is_listed[:, :1], -np.inf, matrix)
    best = np.arange(len(matrix)), matrix.argmax(axis=1)
    return matrix[best][:, None], [], None, ranked._replace(codes=ranked.codes[best][:, None])


def _predicted(table: Table, found: list[int], matrix: np.ndarray) -> Categories | None:
    if not found:
        return None
    count, num_rows = len(table.column(found[0])), len(matrix) // table.num_members
    if count != num_rows:
        raise ValueError(
            f"{table.listing(found)} has {count} values for {num_rows} rows; if these are not the "
            "predicted classes, give `predicted_column=none`"
        )
    return table.categories(found)


def _second_labels(table: Table, options: ReadOptions, words: Collection[str]) -> list[int]:
    """A `label` that is not the true one, which beside a lone score may be the model's."""
    found = [c for c in table.free if re.fullmatch(r"(?i)(.+\.)?label|.+\.class", table.names[c])]
    return [c for c in found if columns.holds(table, c, words) and not options.predicted_column][:1]


def _is_top_label(
    lone: np.ndarray, kind: str | None, said: str | None, guess: Categories, words: Collection[str]
) -> bool:
    """Whether a lone score is the predicted class's, rather than always the same class's."""
    found = {x: code for code, x in enumerate(map(cells.folded, guess.texts)) if x}
    if len(found.keys() & words or found) > 2:
        return True
    score = _converted(lone, _find_kind(lone, kind or "probs", True, ""))[:, 0]
    groups = {x: score[(guess.codes[:, 0] == code) & (score >= 0)] for x, code in found.items()}
    groups = {x: group for x, group in groups.items() if group.size and not cells.is_missing(x)}
    if len(groups) == 2:
        low, high = sorted(groups.values(), key=np.mean)
        # One threshold parts the two predictions, and hardly by chance.
        orders = math.comb(low.size + high.size, min(low.size, high.size, 10))
        if low.max() <= high.min() and orders > 1000:
            return False
    # Where the first class is predicted, the second's probability would be below a half.
    firsts = [group for x, group in groups.items() if x not in names.BINARY.values()]
    return said == "top_label" or (bool(firsts) and np.quantile(np.hstack(firsts), 0.1) >= 0.5)

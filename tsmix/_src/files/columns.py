"""Finds the columns of the scores, the labels and the predicted classes."""

import collections
import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from tsmix._src.files import cells, names
from tsmix._src.files.table import Columns, ReadOptions, Table


def find_labels(table: Table, options: ReadOptions, *, alone: bool) -> list[int]:
    """A file of labels `alone` needs no name for them."""
    if options.label_columns:
        return chosen(table, options.label_columns, "label_columns")
    for pattern in names.LABELS:
        found = table.matching(pattern)
        if found:
            return only(table, found, "labels", "label_columns")
    unknown = [column for column in table.free if not names.is_known(table.names[column])]
    family = _family(table, names.LABEL_PREFIXES, unknown)
    if len(family) > 1:
        return family
    rest = sorted({*table.free} - {*table.matching(f"{names.ID}|{names.COUNTER}")}) or table.free
    if alone and len(rest) == 1:
        return rest
    if alone or options.require_labels:
        listed = table.listing(most=24)
        raise ValueError(f"found no labels among {listed}; give `label_columns` or `labels`")
    return []


def find_label_flags(table: Table, of_scores: Table) -> list[int]:
    """The columns of whole numbers that are named for the same labels as some scores."""

    def label(pattern: str, title: str) -> str:
        return cells.folded(names.class_of(pattern, title) or title)

    real = [of_scores.names[c] for c in of_scores.free if not is_classes(of_scores, c)]
    scored = {label(pattern, title) for title in real for pattern in names.SCORES.values()}
    found = [c for c in table.free if label(names.LABEL_PREFIXES, table.names[c]) in scored]
    found = [column for column in found if is_classes(table, column)]
    return found if len(found) > 1 else []


def find_outcomes(table: Table) -> dict[str, str]:
    """The names of the scores that each have their own column of 0 and 1, with that column's."""
    real, pairs = {}, {}
    flags = {c: names.class_of(names.OUTCOME, table.names[c]) for c in table.free}
    if table.matching("|".join(names.LABELS)) or sum(map(bool, flags.values())) < 2:
        return {}
    for title in (table.names[c] for c in reversed(table.free) if not is_classes(table, c)):
        for pattern in reversed(names.SCORES.values()):
            real[cells.folded(names.class_of(pattern, title) or title)] = title
    for column, name in flags.items():
        if name and cells.folded(name) in real and is_classes(table, column):
            pairs[real[cells.folded(name)]] = table.names[column]
    return pairs if len(pairs) > 1 else {}


def find_predicted(table: Table, options: ReadOptions, labels: Collection[str]) -> list[int]:
    name = options.predicted_column
    if name is not None:
        return [] if name == "none" else chosen(table, [name], "predicted_column")[:1]
    found = sorted(table.matching(names.PREDICTED), key=lambda c: bool(names.kind(table.names[c])))
    found += [c for c in table.matching(names.MAYBE_PREDICTED) if holds(table, c, labels)]
    return [c for c in found if is_classes(table, c) and not table.length(c)][:1]


def find_scores(
    table: Table, options: ReadOptions, labels: Collection[str], predicted: Columns
) -> list[int]:
    if options.score_columns:
        found = chosen(table, options.score_columns, "score_columns")
        if not set(found) <= set(table.free):
            raise ValueError("`score_columns` includes the labels; name other columns")
        return found
    kinds = sorted(names.SCORES, key=lambda kind: kind != options.kind)
    free = [column for column in table.free if table.names[column] != options.weight_column]
    numeric = [c for c in free if is_numeric(table, c)]
    numeric = [c for c in numeric if c not in predicted] or numeric
    for kind in kinds:
        lists = list(filter(table.length, table.matching(names.SCORES[kind], numeric)))
        if lists:
            return only(table, lists, "predictions", "score_columns")
        family = _family(table, names.SCORES[kind], [c for c in free if c not in predicted])
        if len(family) > 1 and set(family) & set(numeric):
            return family
    confidences = table.matching(names.SCORES["top_label"], numeric)
    has_odds = len(labels) <= 2 and table.matching(names.SCORES["logits"], numeric)
    if predicted and len(confidences) == 1 and not has_odds:
        return confidences

    rest = sorted({*numeric} - {*table.matching(names.NOT_SCORES, numeric)})
    rest = [column for column in rest if not _counts_rows(table, column)]
    family = _unnamed_family(table, rest, labels)
    if family:
        return family
    for kind in kinds:
        found = [c for c in numeric if names.kind(table.names[c]) == kind]
        if found:
            found = [c for c in found if not is_classes(table, c)] or found
            return only(table, found, "predictions", "score_columns")
    rest = [column for column in rest if not is_classes(table, column)] or rest
    if len(rest) == 1 and (options.kind or table.length(rest[0]) or len(table.names) == 1):
        return rest
    raise ValueError(
        f"cannot tell which of {table.listing(most=24)} hold the predictions; give `score_columns`"
    )


def runs(table: Table, among: Iterable[int]) -> list[list[int]]:
    """The columns whose names differ only in a number, together; each column of lists, alone."""
    found = collections.defaultdict(list)
    for column in among:
        key = column if table.length(column) else names.RANK.sub("#", table.names[column])
        found[key].append(column)
    return list(found.values())


def classes_of(
    table: Table, columns: Columns, pattern: str | None, labels: Collection[str]
) -> dict[str, int]:
    """Each column, by the class in its name. Numbered classes go in the order of their numbers."""
    titles = [table.names[column] for column in columns]
    if any(map(table.length, columns)):
        only(table, list(columns), "predictions", "score_columns")
    if table.length(columns[0]) or not table.has_header:
        return {}
    found = list(filter(None, (pattern and names.class_of(pattern, title) for title in titles)))
    if len(found) < len(titles) > 1:
        is_numbered = len(set(map(_stem, titles))) == 1
        found = [re.sub(r".*\D(?=\d+$)", "", title) if is_numbered else title for title in titles]
    # The words around a class are the ones that leave most labels.
    told = list(_by_labels(table, columns, labels).values())
    start = os.path.commonprefix(titles)  # noqa: RUF071
    ends = [title.removeprefix(start) for title in titles]
    choices = [found, ends]
    if len(told) == len(titles) and (len(told) > 1 or told[0].isalpha()):
        choices.append(told)
    found = max(choices, key=lambda x: sum(cells.folded(name) in labels for name in x))
    classes = list(map(cells.label_text, found))
    for name, count in collections.Counter(classes).items():
        if count > 1:
            raise ValueError(f"two columns are for class {cells.shown(name)}; rename or remove one")
    named = dict(zip(classes, columns, strict=False))
    order = sorted(classes, key=int) if all(map(cells.is_integer, classes)) else classes
    return {name: named[name] for name in order}


def cores(titles: Sequence[str]) -> list[str]:
    """Less the start and the end that they all share."""
    for _ in range(2):
        start = os.path.commonprefix(titles)  # noqa: RUF071
        titles = [title.removeprefix(start)[::-1] for title in titles]
    return list(titles)


def only(table: Table, found: list[int], what: str, argument: str) -> list[int]:
    if len(found) > 1:
        listed = table.listing(found, 24)
        raise ValueError(f"{listed} could each be the {what}; choose with `{argument}`")
    return found


def chosen(table: Table, wanted: Sequence[str], argument: str) -> list[int]:
    columns: list[int] = []
    exact = collections.defaultdict(list)
    for column, title in enumerate(table.names):
        exact[title].append(column)
    titles = list(map(cells.folded, table.names))
    patterns = []
    for text in wanted:
        patterns += [text] if text in exact else text.split(",")
    for name in patterns:
        matches = re.compile(fnmatch.translate(cells.folded(name))).match
        found = exact.get(name) or [c for c, x in enumerate(titles) if matches(x)]
        if not found:
            listed = table.listing(most=24)
            raise ValueError(f"`{argument}` names {name!r}, but the columns are {listed}")
        columns += found
    return list(dict.fromkeys(columns))


def head(table: Table, columns: Columns, convert: Callable = cells.number) -> np.ndarray:
    """The first rows of some columns, or of one of lists, less those of another length."""
    rows: Iterable = zip(*(table.head[column] for column in columns), strict=False)
    length = table.length(columns[0])
    if length:
        rows = (x for x in table.head[columns[0]] if isinstance(x, list) and len(x) == length)
    return np.array([list(map(convert, row)) for row in rows])


def is_classes(table: Table, column: int) -> bool:
    """Whether it holds names or whole numbers."""
    lists = (cell if isinstance(cell, list) else [cell] for cell in table.head[column])
    return not any(cells.number(x) % 1 > 0 for entries in lists for x in entries)


def holds(table: Table, column: int, labels: Collection[str]) -> bool:
    """Whether most of its first cells are among the `labels`."""
    found = [cells.folded(cells.label_text(cell)) in labels for cell in table.head[column]]
    return sum(found) > len(found) / 2


def is_numeric(table: Table, column: int) -> bool:
    return any(map(cells.is_numeric, table.head[column]))


def _counts_rows(table: Table, column: int) -> bool:
    return list(map(cells.number, table.head[column][:8])) in ([*range(8)], [*range(1, 9)])


def _stem(title: str) -> str:
    return re.sub(r"\d+$", "#", cells.folded(title))


def _family(table: Table, pattern: str, among: Columns) -> list[int]:
    """The columns that are each named for a class. Beside numbered ones, others are not."""
    every = ((column, names.class_of(pattern, table.names[column])) for column in among)
    found = {column: name for column, name in every if name}
    if {name.lower() for name in found.values()} != {"true", "false"}:  # as in p_true
        found = {column: name for column, name in found.items() if name.lower() != "true"}
    numbered = [column for column, name in found.items() if name.isdigit()]
    return numbered if len(numbered) > max(1, len(found) / 2) else list(found)


def _unnamed_family(table: Table, among: Columns, labels: Collection[str]) -> list[int]:
    """One column a class, told by the labels in their names, by their sum or by their numbering."""
    among = [column for column in among if not table.length(column)]
    real = [column for column in among if not is_classes(table, column)] or among
    named = _by_labels(table, among, labels) if table.has_header else {}
    sure = [column for column, name in named.items() if name in labels]
    likely = sorted({*sure, *(named.keys() & real)})
    is_outdone = any(names.kind(table.names[column]) for column in among)
    groups = [x for x in (sure, likely, list(named)) if len(x) > 1 and set(x) & set(real)]
    gaps = [np.mean(np.fmin(abs(head(table, x).sum(axis=1) - 1), 0.1)) for x in groups]
    if min(gaps, default=1) < 0.02 and (sure or not is_outdone):
        return groups[np.argmin(gaps)]
    if is_outdone:
        return []
    stems = {_stem(table.names[column]) for column in real}
    if len(stems) == 1:
        found = [column for column in among if _stem(table.names[column]) in stems]
        return found if len(found) > 1 else []
    if len(sure) < max(1, len(labels)):
        return []
    # A class that no row has stands among the others, or is like a logit. A loss is neither.
    outer = [c for c in likely if not sure[0] <= c <= sure[-1] and head(table, [c]).min() >= 0]
    return likely if len(likely) > 1 and not outer else []


def _by_labels(table: Table, among: Columns, labels: Collection[str]) -> dict[int, str]:
    """The class in each name, once the words that most often stand around a label are off."""
    titles = {column: cells.folded(table.names[column]) for column in among}
    patterns = [
        re.compile(rf"(.*(?<![a-z\d])){re.escape(x[:1000])}((?![a-z\d]).*)")
        for x in list(labels)[:50]
    ]
    matches = (pattern.fullmatch(title) for title in titles.values() for pattern in patterns)
    found = [match.groups() for match in matches if match]
    start, end = collections.Counter(found or [("", "")]).most_common(1)[0][0]
    alike = {c: x for c, x in titles.items() if x.startswith(start) and x.endswith(end)}
    return {column: x[len(start) : len(x) - len(end)] for column, x in alike.items()}

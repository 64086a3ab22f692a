"""Finds the columns of the scores, the labels, the predicted classes and the weights."""

import collections
import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from . import cells, names
from .contents import ReadOptions
from .sheet import Columns, Sheet


def find_labels(sheet: Sheet, options: ReadOptions, *, alone: bool) -> list[int]:
    if options.label_columns:
        return chosen(sheet, options.label_columns, "label_columns")
    for pattern in names.LABELS:
        if found := sheet.matching(pattern):
            return only(sheet, found, "labels", "label_columns")
    unknown = [column for column in sheet.free if not names.is_known(sheet.names[column])]
    if len(family := _family(sheet, names.LABEL_PREFIXES, unknown)) > 1:
        return family
    rest = sorted({*sheet.free} - {*sheet.matching(f"{names.ID}|{names.COUNTER}")}) or sheet.free
    if alone and len(rest) == 1:
        return rest
    raise ValueError(f"found no labels among {sheet.listing()}; give `label_columns` or `labels`")


def find_predicted(sheet: Sheet, options: ReadOptions, labels: Collection[str]) -> list[int]:
    if (name := options.predicted_column) is not None:
        return [] if name == "none" else chosen(sheet, [name], "predicted_column")[:1]
    found = sorted(sheet.matching(names.PREDICTED), key=lambda c: bool(names.kind(sheet.names[c])))
    found += [c for c in sheet.matching(names.MAYBE_PREDICTED) if holds(sheet, c, labels)]
    return [c for c in found if is_classes(sheet, c) and not sheet.length(c)][:1]


def find_weights(sheet: Sheet, options: ReadOptions, *, is_last: bool) -> list[int]:
    """Unless this sheet `is_last`, another may hold the column that was asked for."""
    found = sheet.matching(names.WEIGHT + "|(attention_|loss_)?mask" * bool(sheet.axes))
    found = [c for c in found if _is_numeric(sheet, c) and not sheet.length(c)]
    if name := options.weight_column:
        found = chosen(sheet, [name], "weight_column") if is_last or name in sheet.names else []
    return [] if options.no_weights else only(sheet, found, "weights", "weight_column")


def find_scores(
    sheet: Sheet, options: ReadOptions, labels: Collection[str], predicted: Columns
) -> list[int]:
    if options.score_columns:
        found = chosen(sheet, options.score_columns, "score_columns")
        if not set(found) <= set(sheet.free):
            raise ValueError("`score_columns` includes the labels; name other columns")
        return found
    kinds = sorted(names.SCORES, key=lambda kind: kind != options.kind)
    free = [column for column in sheet.free if sheet.names[column] != options.weight_column]
    numeric = [c for c in free if _is_numeric(sheet, c)]
    numeric = [c for c in numeric if c not in predicted] or numeric
    for kind in kinds:
        if lists := list(filter(sheet.length, sheet.matching(names.SCORES[kind], numeric))):
            return only(sheet, lists, "predictions", "score_columns")
        family = _family(sheet, names.SCORES[kind], [c for c in free if c not in predicted])
        if len(family) > 1 and any(column in numeric for column in family):
            return family
    if predicted and len(found := sheet.matching(names.SCORES["top_label"], numeric)) == 1:
        return found

    rest = sorted({*numeric} - {*sheet.matching(names.NOT_SCORES, numeric)})
    rest = [column for column in rest if not _counts_rows(sheet, column)]
    if found := _unnamed_family(sheet, rest, labels):
        return found
    for kind in kinds:
        if found := [c for c in numeric if names.kind(sheet.names[c]) == kind]:
            found = [c for c in found if not is_classes(sheet, c)] or found
            return only(sheet, found, "predictions", "score_columns")
    rest = [column for column in rest if not is_classes(sheet, column)] or rest
    if len(rest) == 1 and (options.kind or sheet.length(rest[0]) or len(sheet.names) == 1):
        return rest
    raise ValueError(
        f"cannot tell which of {sheet.listing()} hold the predictions; give `score_columns`"
    )


def classes_of(
    sheet: Sheet, columns: Columns, pattern: str | None, labels: Collection[str]
) -> dict[str, int]:
    """Each column, by the class in its name. Numbered classes go in the order of their numbers."""
    titles = [sheet.names[column] for column in columns]
    if any(map(sheet.length, columns)):
        only(sheet, list(columns), "predictions", "score_columns")
    if sheet.length(columns[0]) or not sheet.has_header:
        return {}
    found = [name for title in titles if pattern and (name := names.class_of(pattern, title))]
    if len(found) < len(titles) > 1:
        is_numbered = len(set(map(_stem, titles))) == 1
        found = [re.sub(r".*\D(?=\d+$)", "", title) if is_numbered else title for title in titles]
    # The words around a class are the ones that leave most labels.
    told = [x for x in _by_labels(sheet, columns, labels).values() if titles[1:] or x.isalpha()]
    ends = [title.removeprefix(os.path.commonprefix(titles)) for title in titles]  # noqa: RUF071
    choices = [found, ends, told] if len(told) == len(titles) else [found, ends]
    found = max(choices, key=lambda x: sum(cells.folded(name) in labels for name in x))
    classes = list(map(cells.label_text, found))
    for name, count in collections.Counter(classes).items():
        if count > 1:
            raise ValueError(f"two columns are for class {cells.shown(name)}; rename or remove one")
    named = dict(zip(classes, columns, strict=False))
    order = sorted(classes, key=int) if all(map(cells.is_integer, classes)) else classes
    return {name: named[name] for name in order}


def only(sheet: Sheet, found: list[int], what: str, argument: str) -> list[int]:
    if len(found) > 1:
        raise ValueError(
            f"{sheet.listing(found)} could each be the {what}; choose with `{argument}`"
        )
    return found


def chosen(sheet: Sheet, wanted: Sequence[str], argument: str) -> list[int]:
    columns: list[int] = []
    for name in (part for x in wanted for part in ([x] if x in sheet.names else x.split(","))):
        found = [c for c, title in enumerate(sheet.names) if title == name] or [
            c
            for c, x in enumerate(sheet.names)
            if fnmatch.fnmatchcase(cells.folded(x), cells.folded(name))
        ]
        if not found:
            raise ValueError(f"`{argument}` names {name!r}, but the columns are {sheet.listing()}")
        columns += found
    return list(dict.fromkeys(columns))


def head(sheet: Sheet, columns: Columns, convert: Callable = cells.number) -> np.ndarray:
    """The first rows of some columns, or of one of lists, less those of another length."""
    rows: Iterable = zip(*(sheet.head[column] for column in columns), strict=False)
    if length := sheet.length(columns[0]):
        rows = (x for x in sheet.head[columns[0]] if isinstance(x, list) and len(x) == length)
    return np.array([list(map(convert, row)) for row in rows])


def is_classes(sheet: Sheet, column: int) -> bool:
    """Whether it holds names or whole numbers."""
    return not any(x % 1 > 0 for x in head(sheet, [column]).ravel().tolist())


def holds(sheet: Sheet, column: int, labels: Collection[str]) -> bool:
    """Whether most of its first cells are among the `labels`."""
    found = [cells.folded(cells.label_text(cell)) in labels for cell in sheet.head[column]]
    return sum(found) > len(found) / 2


def _is_numeric(sheet: Sheet, column: int) -> bool:
    return any(map(cells.is_numeric, sheet.head[column]))


def _counts_rows(sheet: Sheet, column: int) -> bool:
    return list(map(cells.number, sheet.head[column][:8])) in ([*range(8)], [*range(1, 9)])


def _stem(title: str) -> str:
    return re.sub(r"\d+$", "#", cells.folded(title))


def _family(sheet: Sheet, pattern: str, among: Columns) -> list[int]:
    """The columns that are each named for a class. Beside numbered ones, others are not."""
    found = {c: name for c in among if (name := names.class_of(pattern, sheet.names[c]))}
    if {name.lower() for name in found.values()} != {"true", "false"}:  # as in p_true
        found = {column: name for column, name in found.items() if name.lower() != "true"}
    numbered = [column for column, name in found.items() if name.isdigit()]
    return numbered if len(numbered) > max(1, len(found) / 2) else list(found)


def _unnamed_family(sheet: Sheet, among: Columns, labels: Collection[str]) -> list[int]:
    """One column a class, told by the labels in their names, by their sum or by their numbering."""
    among = [column for column in among if not sheet.length(column)]
    real = [column for column in among if not is_classes(sheet, column)] or among
    named = _by_labels(sheet, among, labels) if sheet.has_header else {}
    sure = [column for column, name in named.items() if name in labels]
    likely = sorted({*sure, *(named.keys() & real)})
    is_outdone = any(names.kind(sheet.names[column]) for column in among)
    groups = [x for x in (sure, likely, list(named)) if len(x) > 1 and set(x) & set(real)]
    gaps = [np.mean(np.fmin(abs(head(sheet, x).sum(axis=1) - 1), 0.1)) for x in groups]
    if min(gaps, default=1) < 0.02 and (sure or not is_outdone):
        return groups[np.argmin(gaps)]
    if is_outdone:
        return []
    if len(stems := {_stem(sheet.names[column]) for column in real}) == 1:
        found = [column for column in among if _stem(sheet.names[column]) in stems]
        return found if len(found) > 1 else []
    if len(sure) < max(1, len(labels)):
        return []
    # A class that no row has stands among the others, or is like a logit. A loss is neither.
    outer = [c for c in likely if not sure[0] <= c <= sure[-1] and head(sheet, [c]).min() >= 0]
    return likely if len(likely) > 1 and not outer else []


def _by_labels(sheet: Sheet, among: Columns, labels: Collection[str]) -> dict[int, str]:
    """The class in each name, once the words that most often stand around a label are off."""
    titles = {column: cells.folded(sheet.names[column]) for column in among}
    patterns = [
        re.compile(rf"(.*(?<![a-z\d])){re.escape(x)}((?![a-z\d]).*)") for x in list(labels)[:50]
    ]
    found = [match.groups() for x in titles.values() for p in patterns if (match := p.fullmatch(x))]
    start, end = collections.Counter(found or [("", "")]).most_common(1)[0][0]
    return {
        c: x[len(start) : len(x) - len(end)]
        for c, x in titles.items()
        if x.startswith(start) and x.endswith(end)
    }

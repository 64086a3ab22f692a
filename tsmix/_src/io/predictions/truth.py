"""Reads what the scores are judged by: each row's true label, and its weight."""

from typing import NamedTuple

import numpy as np

from . import cells, columns, labels, multilabel, names, values
from .contents import ReadOptions
from .join import join
from .scored import Scored
from .sheet import Sheet
from .source import naming


class Found(NamedTuple):
    """Labels as written. One-hot rows and votes are not `categories`."""

    sheet: Sheet
    columns: list[int]
    categories: values.Categories | None
    seen: list[str]
    joined: str


class Targets(NamedTuple):
    labels: np.ndarray | None
    status: np.ndarray  # negative for a row to leave out
    weights: np.ndarray | None
    note: str


def find(sheet: Sheet, of_scores: Sheet, options: ReadOptions) -> Found:
    if is_apart := sheet is not of_scores:
        sheet.flatten(of_scores.axes)
    may_pair = options.multilabel and not options.label_columns
    found = multilabel.paired(sheet, of_scores) if may_pair else []
    found = sheet.claim(found or columns.find_labels(sheet, options, alone=is_apart))
    joined = join(sheet, of_scores, options) if is_apart else ""
    lists = [x for x in sheet.head[found[0]] if isinstance(x, list) and x]
    is_even = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    if len(found) > 1 or (is_even and cells.is_numeric(lists[0])):
        named = columns.classes_of(sheet, found, names.LABEL_PREFIXES, ())
        return Found(sheet, found, None, list(named) if options.multilabel else [], joined)
    seen = labels.usable(categories := values.categories(sheet, found), options)
    if options.multilabel:
        seen = list(dict.fromkeys(part for text in seen for part in multilabel.split(text)))
    return Found(sheet, found, categories, seen, joined)


def read(found: Found, of_scores: Sheet, scored: Scored, options: ReadOptions) -> Targets:
    sheet, size = found.sheet, max(2, scored.matrix.shape[1])
    with naming(sheet.path):
        is_short = not found.categories and 0 < sheet.length(found.columns[0]) < size
        if is_short and (columns.head(sheet, found.columns) > 1).any() and not options.votes:
            # Too few for a count of each class, so they list the true ones.
            found = found._replace(categories=values.categories(sheet, found.columns))
        if (count := len(sheet.column(found.columns[0]))) != len(scored.matrix):
            raise ValueError(f"it has {count} labels for {len(scored.matrix)} rows")
        if scored.is_top_label:
            read = labels.from_top_label(found.categories, scored.predicted, options)
        elif options.multilabel and found.categories:
            classes = labels.spelled(found.seen, scored.classes, size, options)
            read = multilabel.from_names(sheet, found.columns[0], classes, options)
        elif options.multilabel:
            read = multilabel.from_flags(sheet, found.columns, scored.classes, size, options)
        elif found.categories:
            read = labels.from_categories(sheet, found.categories, scored.classes, size, options)
        else:
            read = labels.from_matrix(sheet, found.columns, scored.classes, size, options)
        targets, status, form = read
        refuse_missing(status == labels.MISSING, "no label", sheet, options)
    note = f"; labels from {sheet.listing(found.columns, 2)}, {form}{found.joined}"
    for owner in (of_scores, sheet):
        with naming(owner.path):
            if column := columns.find_weights(owner, options, is_last=owner is sheet):
                weights, status = _weights(owner, column, status, options)
                note += f"; rows weighted by {owner.listing(column)}"
                return Targets(targets, status, weights, note)
    if not options.no_weights and (unused := of_scores.matching("w|(.+_)?weights?(_.+)?")):
        note += f"; not weighted by {of_scores.listing(unused, 2)}"
    return Targets(targets, status, None, note)


def refuse_missing(missing: np.ndarray, what: str, sheet: Sheet, options: ReadOptions) -> None:
    if missing.any() and not options.drop_missing:
        raise ValueError(
            f"{sheet.place(missing.argmax())} has {what}; `drop_missing` leaves such rows out "
            f"({missing.sum():,} of {len(missing):,})"
        )


def _weights(
    sheet: Sheet, column: list[int], status: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    weights, name = values.numbers(sheet, column).astype(np.float64).ravel(), sheet.listing(column)
    remedy = "if these are not the rows' weights, give `no_weights`"
    if len(weights) != len(status):
        raise ValueError(f"{name} has {len(weights)} values for {len(status)} rows; {remedy}")
    missing = (np.isnan(weights) | np.isin(weights, options.missing_value)) & (status >= 0)
    if (bad := ((weights < 0) | (weights > 1e30)) & ~missing & (status >= 0)).any():
        raise ValueError(f"{sheet.place(bad.argmax())} has a negative or infinite {name}; {remedy}")
    refuse_missing(missing, f"no {name}; {remedy}", sheet, options)
    return weights, np.select([missing, weights == 0], [labels.MISSING, labels.IGNORED], status)

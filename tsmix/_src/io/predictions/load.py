"""From an open file to checked predictions and labels."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from tsmix._src.io.predictions import cells, columns, labels
from tsmix._src.io.predictions.columns import Selection
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.io.predictions.gather import Categories, Numbers, gather
from tsmix._src.io.predictions.options import ReadOptions
from tsmix._src.io.predictions.sheet import Sheet
from tsmix._src.io.predictions.source import naming, open_sheet
from tsmix._src.io.predictions.usable import refuse_missing, usable_rows

OnProgress = Callable[[float], None]


def hints(options: ReadOptions) -> frozenset[str]:
    chosen = *options.score_columns, *options.label_columns
    return frozenset(part for name in chosen for part in (name, *name.split(",")))


def load_predictions(
    path: str,
    sheet: Sheet,
    options: ReadOptions,
    on_progress: OnProgress,
    *,
    labelled: bool = True,
    known_classes: Sequence[str] = (),
    allow_impossible: bool = False,
) -> PredictionFile:
    """Without `labelled`, the labels are not read. `known_classes` help to find the columns."""
    with contextlib.ExitStack() as stack:
        label_path, label_sheet = path, sheet
        if labelled and options.labels is not None:
            label_path = options.labels
            label_sheet = stack.enter_context(open_sheet(label_path, hints(options)))
        with naming(label_path):
            of_labels = _label_columns(label_sheet, options, label_sheet is not sheet, labelled)
        with naming(path):
            own = of_labels if label_sheet is sheet else None
            of_scores = _score_columns(sheet, options, own, known_classes)
            values = Numbers(sheet, of_scores.columns)
            readers: list[Numbers | Categories] = [values]
            if of_scores.kind == "top_label":
                readers.append(Categories(sheet, columns.find_outcome(sheet) or 0))
        truth = _label_reader(label_sheet, of_labels) if labelled and of_labels else None
        with naming(path):
            gather(sheet, readers + ([truth] if truth and own else []), on_progress)
            matrix = values.array()
            classes = _class_names(sheet, of_scores, options, matrix.shape[1])
        found, source = None, ""
        if truth is not None and of_labels is not None:
            with naming(label_path):
                if own is None:
                    gather(label_sheet, [truth], lambda _: None)
                    if len(truth.array()) != len(matrix):
                        raise ValueError(
                            f"it has {len(truth.array())} labels for {len(matrix)} rows"
                        )
                found = _labels(
                    label_sheet, truth, of_labels, readers[1:], classes, matrix, options
                )
                refuse_missing(found.missing & ~found.ignored, "no label", label_sheet, options)
            source = (
                f"; labels from {columns.listing(label_sheet, of_labels.columns, 2)}, {found.form}"
            )
            classes = found.classes or classes
    with naming(path):
        return usable_rows(
            sheet, of_scores, matrix, found, classes, options, source, allow_impossible
        )


def _label_columns(
    sheet: Sheet, options: ReadOptions, alone: bool, needed: bool
) -> Selection | None:
    try:
        found = columns.find_labels(sheet, options.label_columns, alone=alone)
    except ValueError:
        if needed:
            raise
        return None
    if found is None and needed:
        raise ValueError(
            f"found no labels among {columns.listing(sheet)}; name their column with "
            "--label-column, or their file with --labels"
        )
    return found


def _score_columns(
    sheet: Sheet, options: ReadOptions, of_labels: Selection | None, known_classes: Sequence[str]
) -> Selection:
    taken, classes = of_labels.columns if of_labels else [], {*options.classes, *known_classes}
    if len(taken) == 1 and not classes and cells.list_length(sheet.preview(taken[0])) is None:
        classes = {cells.label_text(x) for x in sheet.preview(taken[0]) if not cells.is_missing(x)}
        classes -= set(options.ignore_label)
    if not any(len(sheet.preview(column)) for column in taken or range(len(sheet.columns))):
        raise ValueError("it has no rows")
    folded = set(map(cells.folded, classes))
    return columns.find_scores(sheet, options.score_columns, options.kind, taken, folded)


def _label_reader(sheet: Sheet, found: Selection) -> Numbers | Categories:
    if len(found.columns) > 1 or cells.list_length(sheet.preview(found.columns[0])):
        return Numbers(sheet, found.columns)
    return Categories(sheet, found.columns[0])


def _class_names(
    sheet: Sheet, found: Selection, options: ReadOptions, width: int
) -> list[str] | None:
    given = options.classes
    if len(given) == 1:
        given = given[0].split(",")
    if not given:
        fits = sheet.class_names and len(set(sheet.class_names)) == max(2, width)
        return found.classes or (sheet.class_names if fits else None)
    classes = [cells.label_text(name) for name in given]
    if not len(classes) == len(set(classes)) == max(2, width):
        raise ValueError(f"--classes must give {max(2, width)} different names, one per class")
    return classes


def _labels(
    sheet: Sheet,
    truth: Numbers | Categories,
    found: Selection,
    predicted: Sequence[Numbers | Categories],
    classes: list[str] | None,
    matrix: np.ndarray,
    options: ReadOptions,
) -> labels.Labels:
    num_classes = max(2, matrix.shape[1])
    if predicted:
        if not (isinstance(truth, Categories) and isinstance(predicted[0], Categories)):
            raise ValueError("top-label rows need one true label per row, not votes")
        return labels.from_top_label(truth, predicted[0], options)
    if isinstance(truth, Categories):
        return labels.from_categories(truth, classes, num_classes, options, sheet.place)
    votes = truth.array()
    if found.classes and classes and len(classes) == len(found.classes):
        order = labels.match(classes, found.classes)
        if min(order) >= 0 and len(set(order)) == len(order):
            votes = votes[:, order]
        elif not (found.classes[0].isdigit() or classes[0].isdigit()):
            raise ValueError(f"its labels are for {found.classes}, but its scores for {classes}")
    return labels.from_matrix(votes, num_classes, sheet.place)

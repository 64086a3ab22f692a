"""Reads the scores, and settles their classes and their kind."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import cells, columns, labels, names, ranks, scores, values
from .contents import ReadOptions
from .sheet import Sheet


class Scored(NamedTuple):
    """`matrix` has logits or probabilities, or if `is_top_label`, that of the `predicted` class."""

    matrix: np.ndarray
    columns: list[int]
    classes: list[str]
    order: np.ndarray | None
    written: str
    name: str
    predicted: values.Categories | None
    is_top_label: bool
    is_named: bool  # whether the header gives a class
    is_said: bool  # whether the header or the user gives the kind


def read_scores(
    sheet: Sheet, options: ReadOptions, ranked: ranks.Ranked | None, seen: Sequence[str]
) -> Scored:
    """`seen` are names that the classes are known to have."""
    given = labels.given_classes(options)
    words = dict.fromkeys(map(cells.folded, given or seen))
    of_predicted = columns.find_predicted(sheet, options, words)
    found = ranked.scores if ranked else columns.find_scores(sheet, options, words, of_predicted)
    said = names.kind(*(sheet.names[column] for column in sheet.claim(found)))
    kind = options.kind or {"unsaid": None, "top_label": "probs"}.get(said or "", said)
    named = {} if ranked else columns.classes_of(sheet, found, names.SCORES.get(said or ""), words)
    classes = given if set(given) == set(named) else list(named)
    if (
        seen
        and not given
        and [*map(cells.folded, classes[::-1])] in map(list, names.BINARY.items())
    ):
        classes.reverse()  # a label of 1 is a yes, wherever its column stands
    found = [named[name] for name in classes] or found
    matrix, name = values.numbers(sheet, found, ragged=bool(ranked)), sheet.listing(found, 2)
    with np.errstate(over="ignore"):
        for gap in np.array(options.missing_value, matrix.dtype):
            matrix[matrix == gap] = np.nan

    order, is_top = None, False
    predicted = values.categories(sheet, of_predicted) if {*of_predicted} - {*found} else None
    if ranked:
        listed = values.categories(sheet, ranked.classes)
        matrix, classes, order, top = ranks.unrank(matrix, listed, given, seen)
        predicted, is_top = top or predicted, top is not None
    if options.multilabel and matrix.shape[1] == 1:
        raise ValueError(f"`multilabel` needs every label's score, but {name} gives one a row")
    is_named = any(cells.folded(x) in words or x.isdigit() for x in classes)
    if matrix.shape[1] == 1 and not (ranked or is_named or kind == "logits"):
        likely = predicted or ranks.second_labels(sheet, options, words)
        if likely and (is_top := ranks.is_top_label(matrix, kind, said, likely, words)):
            predicted = likely
        elif not likely and said == "top_label" and not options.kind:
            raise ValueError(
                f"{name} may be the predicted class's; give `predicted_column`, or `kind=probs` if "
                "it is the second class's"
            )
    each = matrix.reshape(-1, 1) if options.multilabel else matrix
    written = scores.find_kind(each, kind, is_top or is_named or len(classes) > 1, name)
    if is_top and written == "logits":
        raise ValueError(f"{name}: a top class's logit alone gives no probability; save them all")

    size = max(2, matrix.shape[1])
    if given and not is_top and not len(given) == len(set(given)) == size:
        raise ValueError(f"`classes` must give {size} different names, one per class")
    stored = list(sheet.class_names) if len(set(sheet.class_names)) == size else []
    if is_top:
        classes = []
    elif matrix.shape[1] == 1:
        event = [] if options.first_label else _event(options)
        own, classes = classes, given or stored or labels.binary_classes(seen, classes or event)
        order = np.array([[1, 0]]) if own and labels.is_first(own[0], classes) else None
    else:
        classes = given or classes or stored
    matrix = scores.converted(each, written).reshape(matrix.shape)
    is_said = written == kind
    return Scored(
        matrix, found, classes, order, written, name, predicted, is_top, is_named, is_said
    )


def event_of(scored: Scored, options: ReadOptions) -> int:
    """Which class `positive_class` names; by default, the second."""
    if not (event := _event(options)):
        return 1
    if scored.is_top_label or options.multilabel:
        raise ValueError("`positive_class` is not for top-label rows, nor for `multilabel`")
    size = max(scored.matrix.shape[1], 2)
    (index,) = labels.match(event, labels.spelled(event, scored.classes, size, options))
    if index < 0:
        spelled = labels.spelled((), scored.classes, size, options)
        known = " or ".join(map(cells.shown, spelled[:2])) + " or the like" * (size > 2)
        raise ValueError(f"`positive_class` is {cells.shown(event[0])}, not {known}; see `classes`")
    return index


def _event(options: ReadOptions) -> list[str]:
    return [] if options.positive_class is None else [cells.label_text(options.positive_class)]

"""From a table to checked predictions and labels."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from . import guards, keys, labels, multilabel, ranks, scores, truth
from .contents import PredictionFile, ReadOptions
from .scored import Scored, event_of, read_scores
from .sheet import Sheet
from .source import display_name, naming, open_sheet

_WORDS = {
    "logits": "logits",
    "probs": "probabilities",
    "log_probs": "log-probabilities",
    "percent": "percentages",
}


def load(
    path: str, options: ReadOptions, progress: Callable = float, allow_impossible: bool = False
) -> PredictionFile:
    with open_sheet(path, options, progress) as sheet:
        sheet.is_disposable = True
        data = read(sheet, options, allow_impossible=allow_impossible)
    del sheet
    pa.default_memory_pool().release_unused()  # NumPy and XLA cannot reuse what Arrow keeps
    return data


def read(
    sheet: Sheet,
    options: ReadOptions,
    *,
    known: Sequence[str] = (),
    labelled: bool = True,
    allow_impossible: bool = True,
) -> PredictionFile:
    """`known` classes help to find the columns. Only if `labelled` are labels and weights read."""
    if options.multilabel and options.votes:
        raise ValueError("give `multilabel` or `votes`, not both")
    with contextlib.ExitStack() as stack, naming(sheet.path):
        sheet.free, source, found = list(range(len(sheet.names))), sheet, None
        ranked = ranks.find_ranks(sheet, options)
        if labelled and options.labels:
            source = stack.enter_context(open_sheet(options.labels, options))
        # Labels that are not wanted still tell which columns are not scores.
        with naming(source.path), contextlib.suppress(*[] if labelled else [ValueError]):
            found = truth.find(source, sheet, options)
        groups = None if options.by is None else keys.groups([sheet, source], options.by)
        scored = read_scores(sheet, options, ranked, known or (found.seen if found else ()))
        if groups is not None and len(groups) != len(scored.matrix):
            raise ValueError(f"`by` names {len(groups)} values for {len(scored.matrix)} rows")
        if found and not found.categories and all(map(str.isdigit, scored.classes)):
            scored = scored._replace(classes=found.seen or scored.classes)  # the labels' names
        targets = truth.Targets(None, np.zeros(len(scored.matrix), np.int32), None, "")
        if found and labelled:
            targets = truth.read(found, sheet, scored, options)
        data = _usable_rows(sheet, scored, targets, options)
        if data.kind != "top_label" and not allow_impossible:
            guards.require_support(data, sheet.among(data.kept))
        if data.kind != "top_label" and not data.multilabel:
            guards.require_agreement(data, scored, options)
            guards.doubt(data, scored, options, display_name(sheet.path))
        groups = None if groups is None else groups[data.kept]
        return dataclasses.replace(data, groups=groups, ids=keys.ids(sheet, data.kept))


def _usable_rows(
    sheet: Sheet, scored: Scored, targets: truth.Targets, options: ReadOptions
) -> PredictionFile:
    missing, ignored = np.isnan(scored.matrix).any(axis=1), targets.status == labels.IGNORED
    truth.refuse_missing(missing & ~ignored, "a missing or NaN prediction", sheet, options)
    if not (kept := (targets.status >= 0) & ~missing).any():
        raise ValueError("no row is left once missing and ignored ones are dropped")
    rows = slice(None) if kept.all() else kept

    binary, classes, order = scored.matrix.shape[1] == 1, scored.classes, scored.order
    is_alone = binary or options.multilabel
    is_logits = scored.written == "logits" or (scored.written == "log_probs" and not is_alone)
    check: Callable = scores.check_logits if is_logits else scores.check_probs
    if options.multilabel:
        check = functools.partial(multilabel.checked, is_logits)
    matrix, clipped = check(scored.matrix[rows], options.clip, sheet.among(kept))
    what = f"{matrix.shape[1]:,} {'yes-or-no labels' if options.multilabel else 'classes'}"
    why = "as asked" if options.kind else "by name"
    why = why if scored.is_said else "by their values"
    if scored.is_top_label:
        what = "the predicted class"
    elif binary:
        what = f"class {(classes or '01')[order is None]} of 2"
        matrix = matrix if order is None else matrix[:, ::-1]
    return PredictionFile(
        "top_label" if scored.is_top_label else "logits" if is_logits else "probs",
        matrix,
        None if targets.labels is None else targets.labels[rows],
        classes=None if classes == list(map(str, range(len(classes)))) else classes,
        binary=binary,
        columns=scored.columns,
        kept=kept,
        counts={
            "dropped_missing": int((~kept & ~ignored).sum()),
            "dropped_ignored": int(ignored.sum()),
            "clipped": clipped,
        },
        reading=f"{_WORDS[scored.written]} of {what} from {scored.name} ({why}){targets.note}",
        weights=None if targets.weights is None else targets.weights[rows],
        written=scored.written,
        order=order if order is None or binary else order[rows],
        multilabel=options.multilabel,
        event=event_of(scored, options),
    )

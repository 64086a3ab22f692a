"""Keeps the rows that can be used, checks their values, and says how they were read."""

import numpy as np

from tsmix._src.blocks import row_blocks
from tsmix._src.io.predictions import columns, labels, scores
from tsmix._src.io.predictions.columns import Selection
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.io.predictions.gather import keep_rows
from tsmix._src.io.predictions.options import ReadOptions
from tsmix._src.io.predictions.sheet import Sheet

_KINDS = {"logits": "logits", "probs": "probabilities", "top_label": "top-label confidences"}


def refuse_missing(missing: np.ndarray, what: str, sheet: Sheet, options: ReadOptions) -> None:
    if missing.any() and not options.drop_missing:
        raise ValueError(
            f"{sheet.place(int(missing.argmax()))} has {what}; --drop-missing leaves such rows "
            f"out ({missing.sum():,} of {len(missing):,})"
        )


def usable_rows(
    sheet: Sheet,
    found: Selection,
    matrix: np.ndarray,
    truth: labels.Labels | None,
    classes: list[str] | None,
    options: ReadOptions,
    label_source: str,
    allow_impossible: bool,
) -> PredictionFile:
    ignored = truth.ignored if truth else np.zeros(len(matrix), bool)
    missing = np.zeros(len(matrix), bool)
    with np.errstate(over="ignore"):
        gaps = np.array(options.missing_value, matrix.dtype)
    for rows in row_blocks(matrix):
        missing[rows] = (np.isnan(matrix[rows]) | np.isin(matrix[rows], gaps)).any(axis=1)
    refuse_missing(missing & ~ignored, "a missing or NaN prediction", sheet, options)
    kept = ~(ignored | missing | (truth.missing if truth else False))
    if not kept.any():
        raise ValueError("no row is left once missing and ignored ones are dropped")

    def place(row: int) -> str:
        return sheet.place(int(np.flatnonzero(kept)[row]))

    matrix, binary = keep_rows(matrix, kept), matrix.shape[1] == 1
    kind, why = _kind(found, options, matrix)
    clipped = 0
    if kind == "logits":
        matrix = scores.check_logits(matrix, place)
        if options.clip:
            matrix, clipped = scores.clip_logits(matrix, options.clip)
    else:
        matrix, clipped = scores.check_probs(matrix, options.clip, place)
    values = keep_rows(truth.values, kept) if truth else None
    if values is not None and kind != "top_label" and not allow_impossible:
        scores.require_support(matrix, kind, values, place)

    numbered = classes == [str(index) for index in range(matrix.shape[1])]
    classes = None if numbered or len(classes or ()) != matrix.shape[1] else classes
    of = f"class {(classes or '01')[1]} of 2" if binary else f"{matrix.shape[1]:,} classes"
    what = _KINDS[kind] + ("" if kind == "top_label" else f" of {of}")
    counts = {
        "dropped_missing": int((~kept & ~ignored).sum()),
        "dropped_ignored": int(ignored.sum()),
        "clipped": clipped,
    }
    reading = f"{what} from {columns.listing(sheet, found.columns, 2)} ({why}){label_source}"
    return PredictionFile(
        kind, matrix, values, classes, binary, found.columns, kept, counts, reading
    )


def _kind(found: Selection, options: ReadOptions, matrix: np.ndarray) -> tuple[str, str]:
    if found.kind == "top_label":
        if options.kind == "logits":
            raise ValueError("a top-label confidence is a probability; leave out --kind logits")
        return found.kind, "by name"
    if options.kind:
        return options.kind, "by --kind"
    if found.kind:
        return found.kind, "by name"
    return scores.infer_kind(matrix), "they cannot be probabilities"

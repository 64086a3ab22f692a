"""A calibrator's effect on the predictions of a file."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np

from tsmix._src.blocks import row_blocks
from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator
from tsmix._src.float64 import float64_on_cpu
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.io.predictions.labels import match
from tsmix._src.padding import map_blocks


def class_order(classes: list[str] | None, size: int | None, data: PredictionFile) -> np.ndarray:
    """Where the file has each of another file's classes. Unnamed classes go by position."""
    size = size or data.scores.shape[1]
    if data.scores.shape[1] != size:
        raise ValueError(f"it has {data.scores.shape[1]} classes, where {size} are expected")
    if classes is None or data.classes is None:
        return np.arange(size)
    order = np.array(match(classes, data.classes))
    if order.min() < 0 or len(set(order)) < size:
        raise ValueError(
            f"it lacks the class {classes[order.argmin()]!r}; if it has another name there, "
            "give the expected names in this file's order with --classes"
        )
    return order


def in_order_of(like: PredictionFile, data: PredictionFile) -> PredictionFile:
    """`data`, with its classes named and ordered as another file's are."""
    assert data.labels is not None
    order = class_order(like.classes, like.scores.shape[1], data)
    labels = np.argsort(order)[data.labels] if data.labels.ndim == 1 else data.labels[:, order]
    return dataclasses.replace(
        data, scores=data.scores[:, order], labels=labels, classes=like.classes, event=like.event
    )


def without_clip(calibrator: Calibrator, clip: float | None) -> tuple[Calibrator, float | None]:
    """Hands a stored clip to the reader, which clipped the rows that it was fitted to."""
    params = dict(calibrator.params)
    if "clip" in params:
        clip = max(clip or 0, float(str(params.pop("clip"))))
    return dataclasses.replace(calibrator, params=params), clip


def calibrated(calibrator: Calibrator, order: np.ndarray, data: PredictionFile) -> PredictionFile:
    """Takes over the memory of `data.scores`, and leaves logits there."""
    logits = data.scores.astype(np.promote_types(data.scores.dtype, np.float32), copy=False)
    # Arrays were fitted in float32, and a tie at a knot or an edge must stay one.
    wide = not any(value.ndim for value in calibrator.params.values())
    apply = functools.partial(apply_calibrator, jax.device_get(calibrator))
    with float64_on_cpu() if wide else contextlib.nullcontext():
        for rows in row_blocks(logits):
            block = data.logits(rows) if wide else data.float32_logits(rows)
            logits[rows, order] = map_blocks(apply, block[:, order])
    return dataclasses.replace(data, kind="logits", scores=logits)

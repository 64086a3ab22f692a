"""Valid labelled predictions on the host, from a file or from a caller's arrays."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tsmix._src.core.numpy_arrays import row_blocks
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import prepare
from tsmix._src.checks.multilabel import as_label_columns, two_class_labels, two_classes
from tsmix._src.metrics.binned import expected_calibration_error


@dataclasses.dataclass(frozen=True)
class Rows:
    """Top-label rows are `(1 - c, c)`, with label 1 where right. Probabilities stay as typed."""

    kind: str  # "logits", "probs" or "top_label"
    scores: np.ndarray
    labels: Any
    weights: np.ndarray | None = None
    multilabel: bool = False  # then each column is a yes-or-no forecast, with its own outcome

    def logits(self, rows: slice) -> np.ndarray:
        """Log-odds, for several labels."""
        values = self.scores[rows].astype(np.float64, order="C")
        if self.kind == "logits":
            return values
        with np.errstate(divide="ignore"):
            return np.log(values) - np.log1p(-values) if self.multilabel else np.log(values)

    def float32_logits(self, rows: slice) -> np.ndarray:
        """Classes' logits come less their largest, so that nothing that matters is rounded away."""
        logits = self.logits(rows)
        with np.errstate(over="ignore"):
            shifted = logits if self.multilabel else logits - logits.max(axis=1, keepdims=True)
        return np.where(np.isinf(logits), logits, shifted.clip(-1e30, 1e30)).astype(np.float32)

    def for_fitting(self) -> tuple[np.ndarray, np.ndarray]:
        logits = np.empty(self.scores.shape, np.float32)
        for rows in row_blocks(logits):
            logits[rows] = self.float32_logits(rows)
        return logits, self.labels

    def take(self, index: np.ndarray) -> "Rows":
        weights = None if self.weights is None else self.weights[index]
        return Rows(self.kind, self.scores[index], self.labels[index], weights, self.multilabel)

    def questions(self) -> Iterator["Rows"]:
        """These rows; or each label's, as two classes."""
        if not self.multilabel:
            yield self
            return
        for column, outcomes in zip(self.scores.T, self.labels.T, strict=True):
            pairs = two_classes(column) if self.kind == "logits" else np.c_[1 - column, column]
            yield Rows(self.kind, pairs, two_class_labels(outcomes), self.weights)


def host_rows(
    logits: Any, labels: Any, mask: Any, weights: Any, multilabel: bool = False
) -> tuple[Rows, np.ndarray]:
    """The rows that count, and which of the flattened ones they are."""
    if multilabel:
        log_odds, outcomes, shares, kept = as_label_columns(logits, labels, mask, weights)
        return Rows("logits", log_odds, outcomes, None if weights is None else shares, True), kept
    examples = prepare(logits, labels, mask, weights, logits_only=False)
    if not all(map(arguments.is_concrete, vars(examples).values())):
        raise TypeError("this gives Python numbers, so call it outside jit, vmap and grad")
    expected_calibration_error(logits, labels, mask=mask, weights=weights)  # checks the values
    rank = len(examples.batch_shape)

    def flat(array: Any) -> np.ndarray:
        dtype = arguments.wide_dtype(array) if arguments.is_floating(array) else np.int32
        return np.asarray(array, dtype).reshape(-1, *array.shape[rank:])

    kind, scores = str(examples.kind), flat(examples.scores)
    if kind == "confidences":
        kind, scores = "top_label", np.c_[1 - scores, scores]
    counts = np.ones(len(scores), bool)
    for factor in (examples.mask, examples.weights):
        counts &= True if factor is None else flat(factor) > 0
    rows = Rows(
        kind, scores, flat(examples.labels), None if weights is None else flat(examples.weights)
    )
    kept = np.flatnonzero(counts)
    return rows if counts.all() else rows.take(kept), kept


def class_names(classes: Sequence[object] | None, size: int) -> list[str]:
    names = list(map(str, range(size) if classes is None else classes))
    if len(names) != size or len(set(names)) < size:
        raise ValueError(f"classes must be {size} different names, one for each column")
    return names


def find_event(rows: Rows, mode: str, positive_class: int | None) -> int | None:
    """The class whose own forecasts are scored, if there is one."""
    arguments.require_choice("mode", mode, ("top_label", "positive_class"))
    size = rows.scores.shape[1]
    if rows.multilabel:
        if positive_class is not None:
            raise ValueError("`multilabel` makes each label an event; leave out `positive_class`")
        return 1
    if rows.kind == "top_label" and (mode == "positive_class" or positive_class is not None):
        raise ValueError("an event needs its class's probability, which top-label rows lack")
    if positive_class is not None:
        if arguments.require_int("positive_class", positive_class, 0) >= size:
            raise ValueError(f"`positive_class` must be below {size}, not {positive_class}")
        return positive_class
    if mode == "positive_class" and size != 2:
        raise ValueError(
            '`mode="positive_class"` needs the predictions for exactly two classes, '
            "or the event's class in `positive_class`"
        )
    return 1 if size == 2 and rows.kind != "top_label" else None

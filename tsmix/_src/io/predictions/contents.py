"""What a user may say about how to read a file, and what it holds once it is read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tsmix._src.blocks import row_blocks


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Each field is a flag of the commands."""

    kind: str | None = None
    score_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    predicted_column: str | None = None
    weight_column: str | None = None
    no_weights: bool = False
    votes: bool = False
    multilabel: bool = False
    positive_class: str | None = None
    by: str | None = None
    labels: str | None = None
    encoding: str | None = None
    classes: Sequence[str] = ()
    first_label: int = 0
    ignore_label: Sequence[str] = ()
    missing_value: Sequence[float] = ()
    drop_missing: bool = False
    clip: float | None = None


@dataclasses.dataclass(frozen=True)
class PredictionFile:
    """The rows that were kept. Top-label rows are `(1 - c, c)`, with label 1 where right."""

    kind: str  # "logits", "probs" or "top_label"
    scores: np.ndarray
    labels: np.ndarray | None
    classes: list[str] | None  # None where they are only numbered from 0
    binary: bool  # whether the file has one score per row
    columns: list[int]
    kept: np.ndarray
    counts: dict[str, int]
    reading: str
    weights: np.ndarray | None = None
    written: str = "logits"  # the file's own kind, which may be "log_probs" or "percent" too
    order: np.ndarray | None = None  # the class of each of the file's scores, if not in order
    multilabel: bool = False  # whether each column is its own forecast, with labels `[N, L]`
    event: int = 1  # of two classes, the one that `positive_class` names
    groups: np.ndarray | None = None  # each row's text in the column that `by` names
    ids: Any = None  # each row's id as Arrow text, which `np.asarray` converts

    def logits(self, rows: slice) -> np.ndarray:
        values = self.scores[rows].astype(np.float64, order="C")
        with np.errstate(divide="ignore"):
            if self.kind == "logits":
                return values
            return np.log(values) - np.log1p(-values) if self.multilabel else np.log(values)

    def float32_logits(self, rows: slice) -> np.ndarray:
        """Classes' logits come less their largest, so that nothing that matters is rounded away."""
        logits = self.logits(rows)
        with np.errstate(over="ignore"):
            shifted = logits if self.multilabel else logits - logits.max(axis=1, keepdims=True)
        return np.where(np.isinf(logits), logits, shifted.clip(-1e30, 1e30)).astype(np.float32)

    def for_fitting(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.labels is not None
        logits = np.empty(self.scores.shape, np.float32)
        for rows in row_blocks(logits):
            logits[rows] = self.float32_logits(rows)
        return logits, self.labels

"""What a user may say about how to read a file, and what it holds once it is read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tsmix._src.audit.rows import Rows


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionFile(Rows):
    """The rows that were kept. `labels` is None if they were not read."""

    classes: list[str] | None  # None where they are only numbered from 0
    binary: bool  # whether the file has one score per row
    columns: list[int]
    kept: np.ndarray
    counts: dict[str, int]
    reading: str
    written: str = "logits"  # the file's own kind, which may be "log_probs" or "percent" too
    order: np.ndarray | None = None  # the class of each of the file's scores, if not in order
    event: int = 1  # the class that `positive_class` names
    groups: np.ndarray | None = None  # each row's text in the column that `by` names
    ids: Any = None  # each row's id as Arrow text, which `np.asarray` converts

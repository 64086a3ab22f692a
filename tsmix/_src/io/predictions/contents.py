"""What a file of predictions holds, once it is read."""

import dataclasses

import numpy as np

from tsmix._src.blocks import row_blocks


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

    def logits(self, rows: slice) -> np.ndarray:
        values = self.scores[rows].astype(np.float64)
        with np.errstate(divide="ignore"):
            return values if self.kind == "logits" else np.log(values)

    def float32_logits(self, rows: slice) -> np.ndarray:
        """Each row less its largest, so that nothing that matters is rounded away."""
        logits = self.logits(rows)
        with np.errstate(over="ignore"):
            shifted = logits - logits.max(axis=1, keepdims=True)
        return np.where(np.isinf(logits), logits, np.maximum(shifted, -1e30)).astype(np.float32)

    def for_fitting(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.labels is not None
        logits = np.empty(self.scores.shape, np.float32)
        for rows in row_blocks(logits):
            logits[rows] = self.float32_logits(rows)
        return logits, self.labels

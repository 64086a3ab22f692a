"""The reader, for Python."""

import os
from typing import Any

import numpy as np

from .contents import ReadOptions


def load_predictions(path: str | os.PathLike[str], **options: Any) -> dict[str, np.ndarray]:
    """Reads a file of labelled predictions as the `tsmix` command does.

    Args:
        path: An .npz, .npy, CSV, TSV, JSON or Parquet file, gzipped or not.
        **options: The command's reading flags, as in `kind="probs"`.

    Returns:
        NumPy arrays: `logits` (float32 `[N, K]`, with `-inf` for probability 0), `labels` (`[N]`,
        or `[N, K]` if soft) and `weights` (`[N]`; ones if the file has none).

    Raises:
        ValueError: If the file is bad, ambiguous, or has only each row's top label.
    """
    from .load import load  # pyarrow is slow to import

    data = load(name := os.fspath(path), ReadOptions(**options), allow_impossible=True)
    if data.kind == "top_label":
        raise ValueError(f"{name}: it has top-label rows, not every class's logit or probability")
    logits, labels = data.for_fitting()
    weights = np.ones(len(labels)) if data.weights is None else data.weights
    return {"logits": logits, "labels": labels, "weights": weights}

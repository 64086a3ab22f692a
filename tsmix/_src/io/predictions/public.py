"""The reader, for Python."""

import os
from typing import Any

import numpy as np

from .contents import ReadOptions


def load_predictions(path: str | os.PathLike[str], **options: Any) -> dict[str, np.ndarray]:
    r"""Reads a file of labelled predictions as the `tsmix` command does.

    Args:
        path: An .npz, .npy, CSV, TSV, JSON or Parquet file, gzipped or not.
        **options: The command's reading flags, as in `kind="probs"`. With
            `multilabel=True`, each column is its own yes-or-no forecast. `by` names a column of
            groups. `positive_class` names the class of a lone score, where the file does not.

    Returns:
        NumPy arrays: `logits` (float32 `[N, K]`, with `-inf` for probability 0), `labels` (`[N]`,
        or `[N, K]` if soft) and `weights` (`[N]`; ones if the file has none). With `multilabel`,
        `logits` are log-odds `[N, L]`, `labels` are 0 or 1 `[N, L]`, and `label_names` is `[L]`.
        With `by` there are `groups`, and if the file has an id column, `ids`; both are text `[N]`.

    Raises:
        ValueError: If the file is bad, ambiguous, or has only each row's top label.

    Example:
        >>> import pathlib, tempfile, tsmix
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "predictions.csv")
        ...     _ = path.write_text("logit_cat,logit_dog,label,site\n2,0,cat,a\n0,1,dog,b\n")
        ...     rows = tsmix.load_predictions(path, by="site")
        >>> rows["logits"].shape, rows["labels"].tolist(), rows["groups"].tolist()
        ((2, 2), [0, 1], ['a', 'b'])
    """
    from .load import load  # pyarrow is slow to import

    data = load(name := os.fspath(path), ReadOptions(**options), allow_impossible=True)
    if data.kind == "top_label":
        raise ValueError(f"{name}: it has top-label rows, not every class's logit or probability")
    logits, labels = data.for_fitting()
    weights = np.ones(len(labels)) if data.weights is None else data.weights
    names = data.classes or range(logits.shape[1])
    texts = {
        "label_names": names if data.multilabel else None,
        "groups": data.groups,
        "ids": data.ids,
    }
    found = {key: np.asarray(x).astype(str) for key, x in texts.items() if x is not None}
    return {"logits": logits, "labels": labels, "weights": weights} | found

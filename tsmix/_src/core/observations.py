"""What counts as one observation, on the host.

A row does, whatever its weight. Rows that share a case, such as a patient, are one together. In a
table of counts, a row is as many observations as its weight says.
"""

from typing import Any

import numpy as np

from tsmix._src.checks import tensors
from tsmix._src.core.dispatch import is_concrete
from tsmix._src.core.numpy_arrays import row_blocks


def as_cases(values: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Each flattened row's case, numbered from 0; or None where no two rows share one.

    `values` are ids, as text or numbers. Their shape is the rows', or its first axes.
    """
    if values is None:
        return None
    if not is_concrete(values):
        raise TypeError("`cases` are read on the host; give them outside jit, vmap and grad")
    ids = np.asarray(tensors.to_numpy("cases", values))
    if not ids.ndim or ids.shape != shape[: ids.ndim]:
        raise ValueError(f"cases must have shape {shape}, an id a row, not {ids.shape}")
    flat = ids.ravel()
    if flat.dtype == object:
        places: dict[Any, int] = {}
        flat = np.array([places.setdefault(x, len(places)) for x in flat], np.intp)
        has_gap = any(x is None or (x == x) is False for x in places)
    else:
        has_gap = flat.dtype.kind == "f" and bool(np.isnan(flat).any())
    if has_gap:
        raise ValueError("cases has a missing id; give each such row an id of its own")
    distinct, codes = np.unique(flat, return_inverse=True)
    codes = codes.repeat(np.prod(shape[ids.ndim :], dtype=int))
    return codes if len(distinct) < len(codes) else None


def effective_rows(weights: Any) -> Any:
    """Kish's count: how many rows of equal weight would be as informative."""
    shares = weights / weights.sum()
    return 1 / (shares * shares).sum()


def require_counts(weights: np.ndarray | None) -> None:
    if weights is None:
        raise ValueError("`counts` says that the weights are counts, but there are no weights")
    if not _are_whole(weights):
        raise ValueError("`counts` needs weights that are whole numbers, with a sum under 2**53")


def is_table(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> bool:
    """Whether rows show that their weights are counts of merged rows.

    Their predictions then recur with other labels, but never with the same one.
    """
    if weights is None or not (weights.max() > 1 and _are_whole(weights)):
        return False
    kept = weights > 0
    predictions = fingerprints(scores)[kept]
    pairs = predictions + _of_labels(labels, scores.shape[1])[kept]
    num_predictions, num_pairs = len(np.unique(predictions)), len(np.unique(pairs))
    return bool(num_pairs == len(pairs) and num_predictions <= 0.75 * num_pairs)


def fingerprints(logits: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """A number for each row, which only rows of the same probabilities and label share."""
    of_gap = np.random.default_rng(0).random(logits.shape[1])
    keys = np.empty(len(logits))
    for rows in row_blocks(logits, 2**16):
        block = logits[rows].astype(np.promote_types(logits.dtype, np.float32), copy=False)
        with np.errstate(all="ignore"):
            gaps = np.minimum(block.max(1, keepdims=True) - block, 1e30)
        keys[rows] = (np.log1p(gaps) * of_gap).sum(1)
    return keys if labels is None else keys + _of_labels(labels, logits.shape[1])


def _of_labels(labels: np.ndarray, size: int) -> np.ndarray:
    of_label = np.random.default_rng(1).random(size)
    return of_label[labels.astype(np.intp)] if labels.ndim == 1 else (labels * of_label).sum(1)


def _are_whole(weights: np.ndarray) -> bool:
    return bool((weights == weights.round()).all() and weights.sum(dtype=np.float64) < 2**53)

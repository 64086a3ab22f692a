"""The refusal of probabilities that are given as logits. It reads only a few rows."""

from typing import Any

import numpy as np

from tsmix._src.core.dispatch import is_concrete, is_jax
from tsmix._src.core.validity import simplex_tolerance

_ROWS = 64
# By chance, real logits pass for a few rows of rounded probabilities, and for a few sigmoids.
_ENOUGH_ROWS, _ENOUGH_SCORES = 4, 10


def refuse_probabilities(logits: Any, mask: Any = None) -> None:
    """For `[..., K]` logits. It waits for arrays on a device, and passes those under a trace."""
    rows = _rows_from_0_to_1(logits, mask)
    if rows is not None and are_probabilities(rows, simplex_tolerance(logits.dtype)):
        raise ValueError(
            "logits holds probabilities: its rows are non-negative and sum to 1. Give their "
            "logarithms, as tsmix.logits_from_probs does; if they are logits, subtract 1 from all"
        )


def refuse_sigmoids(name: str, log_odds: Any, remedy: str, mask: Any = None) -> None:
    """For `[..., L]` log-odds, each of a yes-or-no forecast of its own."""
    rows = _rows_from_0_to_1(log_odds, mask)
    if rows is None or rows.size < _ENOUGH_SCORES:
        return
    values = np.asarray(log_odds)[... if mask is None else np.asarray(mask)]
    if 0 <= values.min() < values.max() <= 1:
        raise ValueError(
            f"{name} must be log-odds, but all lie from 0 to 1, as probabilities do; {remedy}"
        )


def are_probabilities(rows: np.ndarray, tolerance: float) -> bool:
    """For `[N, K]` values from 0 to 1. The fewer the rows, the more exactly they must sum to 1."""
    off = np.abs(rows.sum(-1) - 1).max()
    if len(np.unique(rows, axis=0)) >= _ENOUGH_ROWS:
        return bool(off <= tolerance)
    are_round = (rows * 2**12 % 1 == 0).all()  # as logits in 16 bits are, and [1, 0]
    are_typed = len(rows) < _ENOUGH_ROWS and np.allclose(rows, rows.round(1), 0, 1e-7)
    return bool(off <= 1e-6 and not (are_round or are_typed))


def _rows_from_0_to_1(scores: Any, mask: Any) -> np.ndarray | None:
    """The first rows, if all their values are so."""
    if not all(is_concrete(x) and getattr(x, "is_fully_addressable", True) for x in (scores, mask)):
        return None
    mask = None if mask is None else np.asarray(mask)
    if is_jax(scores):
        shard = scores.addressable_shards[0]
        mask = None if mask is None else mask[shard.index[:-1]]
        scores = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
    # One row clears nearly all real logits.
    for count in (1, _ROWS):
        rows = _first_rows(scores, mask, count)
        if not (rows.size and rows.min() >= 0 and rows.max() <= 1.001):
            return None
    return rows


def _first_rows(logits: Any, mask: np.ndarray | None, count: int) -> np.ndarray:
    if logits.ndim == 1:
        logits, mask = logits[None], None if mask is None else mask[None]
    if not logits.size:
        return np.empty(0)
    start = 0 if mask is None else int(mask.argmax())
    numbers = np.arange(start, min(start + count, logits.size // logits.shape[-1]))
    index = np.unravel_index(numbers, logits.shape[:-1])
    rows = np.asarray(logits[index], np.float64)
    return rows if mask is None else rows[mask[index]]

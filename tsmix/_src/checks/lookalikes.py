"""The warning for logits that are plainly probabilities. It reads only a few rows."""

import inspect
import warnings
from typing import Any

import jax
import numpy as np

from tsmix._src.checks.arguments import is_concrete
from tsmix._src.checks.validity import simplex_tolerance

_ROWS = 64


def on_host(*arrays: Any) -> bool:
    return not any(isinstance(array, jax.Array) for array in arrays)


def warn_if_probabilities(logits: Any, mask: Any) -> None:
    """Waits for arrays that are on a device."""
    if not all(on_host(x) or (is_concrete(x) and x.is_fully_addressable) for x in (logits, mask)):
        return
    mask = None if mask is None else np.asarray(mask)
    if not on_host(logits):
        shard = logits.addressable_shards[0]
        mask = None if mask is None else mask[shard.index[:-1]]
        logits = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
    # One row clears nearly all real logits.
    for count in (1, _ROWS):
        rows = _first_rows(logits, mask, count)
        if not (rows.size and rows.min() >= 0 and rows.max() <= 1):
            return
    off = np.abs(rows.sum(-1) - 1).max()
    one_made_up_row = (rows == rows[0]).all() and rows.max() == 1  # such as [1, 0]
    if off <= simplex_tolerance(logits.dtype) and not one_made_up_row:
        warn(
            "logits looks like probabilities: its rows are non-negative and sum to 1. They are "
            "read as logits all the same; convert probabilities with tsmix.logits_from_probs"
        )


def warn(message: str) -> None:
    """Points at the caller's line, however deep in tsmix this is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("tsmix."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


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

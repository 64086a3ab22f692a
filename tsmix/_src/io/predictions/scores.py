"""Decides what kind of value the scores are, and checks them as such."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.blocks import row_blocks

Place = Callable[[Any], str]
_SUM_TOLERANCE = 2.5e-3


def sample(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
    return rows[:: max(1, like.size // 2**20)]


def find_kind(scores: np.ndarray, kind: str | None, has_classes: bool, name: str) -> str:
    """`kind` is what the names or the user say. One stray value settles nothing."""
    rows = sample(scores, scores).astype(np.float64)
    if not len(rows := rows[~np.isnan(rows).any(axis=1)]):
        return kind or "probs"
    positive, is_lone = (rows >= 0).all(axis=1), rows.shape[1] == 1
    in_range = np.mean(positive & (rows <= 1 + _SUM_TOLERANCE).all(axis=1)) >= 0.75
    with np.errstate(invalid="ignore", over="ignore"):
        whole, in_percent = (
            np.mean(positive & (abs(rows.sum(1) / x - 1) < 0.03)) for x in (1, 100)
        )
    is_large = is_lone and positive.mean() > 0.98 and np.mean(rows > 1) > 0.25
    may_scale = kind == "probs" or (kind is None and has_classes and not is_lone)
    if may_scale and (is_large and 10 < rows.max() <= 100 if is_lone else in_percent >= 0.75):
        return "percent"
    if kind is not None:
        return kind
    if has_classes and in_range and (is_lone or whole >= 0.75):
        return "probs"
    if is_large or (in_percent >= 0.75 and not is_lone):
        doubt = "percentages; give `kind=percent`"
    elif is_lone and -0.1 < rows.max() <= 0:
        doubt = "logarithms; give `kind=log_probs`"
    elif in_range:
        doubt = "probabilities; give `kind=probs`"
    else:
        return "logits"
    raise ValueError(f"{name} could be either logits or {doubt} or `kind=logits`")


def converted(scores: np.ndarray, kind: str) -> np.ndarray:
    """To logits or probabilities. Logarithms of several probabilities are logits as they are."""
    if kind == "log_probs" and scores.shape[1] == 1:
        return np.exp(scores.clip(max=99), dtype=np.float64)
    return scores / 100 if kind == "percent" else scores


def check_logits(logits: np.ndarray, clip: float | None, place: Place) -> tuple[np.ndarray, int]:
    """`[N, K]`, and how many rows were clipped. One score z becomes (0, z)."""
    if logits.shape[1] == 1:
        certain = np.isposinf(logits)
        logits = np.hstack([np.where(certain, -logits, 0), np.where(certain, 0, logits)])
    if not np.isfinite(logits).all() and (bad := ~np.isfinite(logits.max(axis=1))).any():
        raise ValueError(f"{place(bad.argmax())} has a logit of +inf, or only -inf; use 0 and -inf")
    clipped = 0
    for rows in row_blocks(logits) if clip else ():
        floor = np.logaddexp.reduce(logits[rows], axis=1, keepdims=True) + np.log(clip or 1)
        clipped += int((logits[rows] < floor).any(axis=1).sum())
        np.maximum(logits[rows], floor, out=logits[rows])
    return logits, clipped


def check_probs(probs: np.ndarray, clip: float | None, place: Place) -> tuple[np.ndarray, int]:
    """`[N, K]` that sum to 1, and how many rows were clipped. One value p becomes (1 - p, p)."""
    require_range(probs, clip, place)
    floor = clip or 0
    if probs.shape[1] == 1:
        probs = np.hstack([1 - probs, probs])
        return probs.clip(floor, 1 - floor), int((probs < floor).any(axis=1).sum()) * bool(clip)
    clipped = 0
    for rows in row_blocks(probs):
        _require_unit_sums(block := probs[rows], rows.start, place)
        clipped += int((block < floor).any(axis=1).sum())
        sums = np.maximum(block, floor, out=block).sum(axis=1, keepdims=True, dtype=np.float64)
        # A row that sums to 1 stays as typed, so that 0.7 is binned as 0.7.
        off = np.abs(sums - 1) > 4 * np.finfo(block.dtype).eps
        np.minimum(block / np.where(off, sums, 1), 1, out=block)
    return probs, clipped


def require_range(probs: np.ndarray, clip: float | None, place: Place) -> None:
    low, high = (-0.05, 1.05) if clip else (0, 1 + _SUM_TOLERANCE)
    if probs.min() < low or probs.max() > high:
        row, column = divmod(int(((probs < low) | (probs > high)).argmax()), probs.shape[1])
        raise ValueError(
            f"{place(row)} has the probability {(value := f'{probs[row, column]:.6g}')}, outside "
            f"[0, 1]; if it marks a gap, give `missing_value={value}` `drop_missing`; if it is "
            "rounding, `clip`; if these are other values, `kind=logits`, `kind=log_probs` or "
            "`kind=percent`"
        )


def _require_unit_sums(block: np.ndarray, start: int, place: Place) -> None:
    """Rounded to two to four places, each of a row's values may be off by half a unit."""
    sums = block.sum(axis=1, dtype=np.float64)
    bad = np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)
    for scale in (100, 1000, 10_000):
        units = block[bad].astype(np.float64) * scale
        rounded = (np.abs(units - units.round()) < 2e-3).all(axis=1)
        bad = bad[~rounded | (np.abs(sums[bad] - 1) > min(0.1, 0.501 * block.shape[1] / scale))]
    if bad.size:
        raise ValueError(
            f"the probabilities in {place(start + bad[0])} sum to {sums[bad[0]]:.6g}, not 1; give "
            "one column per class with `score_columns`, or if they are logits, `kind=logits`"
        )

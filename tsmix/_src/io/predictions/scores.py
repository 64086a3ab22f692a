"""Decides whether scores are logits or probabilities, and checks them as such."""

from collections.abc import Callable

import numpy as np

from tsmix._src.blocks import row_blocks

Place = Callable[[int], str]

_SUM_TOLERANCE = 2.5e-3
_CLIPPABLE = 0.05  # further outside [0, 1] than this, a value is no probability gone astray


def infer_kind(scores: np.ndarray) -> str:
    """Logits, if the values cannot be probabilities. One stray value does not settle that."""
    sample = scores[:: max(1, scores.size // 2**20)].astype(np.float64)
    plausible = ((sample >= 0) & (sample <= 1 + _SUM_TOLERANCE)).all(axis=1)
    if scores.shape[1] > 1:
        with np.errstate(invalid="ignore"):
            plausible |= (sample >= 0).all(axis=1) & (np.abs(sample.sum(axis=1) - 100) < 1)
    if plausible.mean() >= 0.75:
        raise ValueError(
            "its names do not say whether the values are logits or probabilities, and they could "
            "be either; give --kind probs or --kind logits"
        )
    return "logits"


def check_logits(logits: np.ndarray, place: Place) -> np.ndarray:
    """`[N, K]`; one score z becomes (0, z)."""
    if logits.shape[1] == 1:
        certain = np.isposinf(logits)
        return np.hstack([np.where(certain, -logits, 0), np.where(certain, 0, logits)])
    bad = np.flatnonzero(~np.isfinite(logits.max(axis=1)))
    if bad.size:
        raise ValueError(
            f"{place(bad[0])} has a logit of +inf, or only -inf; for certainty, give the one class "
            "0 and the others -inf"
        )
    return logits


def check_probs(probs: np.ndarray, clip: float | None, place: Place) -> tuple[np.ndarray, int]:
    """`[N, K]` that sum to 1, and how many rows were clipped. One value p becomes (1 - p, p)."""
    if probs.dtype.itemsize < 4:
        probs = probs.astype(np.float32)
    changed, binary = 0, probs.shape[1] == 1
    for rows in row_blocks(probs):
        block = probs[rows]
        slack = _SUM_TOLERANCE if clip is None else _CLIPPABLE
        outside = (block < (0 if clip is None else -slack)) | (block > 1 + slack)
        if outside.any():
            row, column = np.argwhere(outside)[0]
            value = f"{block[row, column]:.6g}"
            raise ValueError(
                f"{place(rows.start + row)} has the probability {value}, outside [0, 1]; if it "
                f"marks a gap, give --missing-value={value} --drop-missing; if it is rounding, "
                "--clip; if the values are logits, --kind logits"
            )
        if not binary:
            _require_unit_sums(block, rows.start, place)
        low, high = clip or 0, 1 - (clip or 0) * binary
        changed += int(((block < low) | ((block > high) & binary)).any(axis=1).sum()) * bool(clip)
        np.clip(block, low, high if binary else np.inf, out=block)
        if not binary:
            # A row that sums to 1 stays as typed, so that 0.7 is binned as 0.7.
            sums = block.sum(axis=1, keepdims=True, dtype=np.float64)
            off = np.abs(sums - 1) > 4 * np.finfo(block.dtype).eps
            np.minimum(block / np.where(off, sums, 1), 1, out=block)
    if binary:  # in float32, 1 - clip may be 1
        probs = np.hstack([np.maximum(1 - probs, clip or 0), probs])
    return probs, changed


def require_support(scores: np.ndarray, kind: str, labels: np.ndarray, place: Place) -> None:
    zero = 0 if kind == "probs" else -np.inf
    for rows in row_blocks(scores):
        block, truth = scores[rows], labels[rows]
        if truth.ndim == 1:
            bad = block[np.arange(len(block)), truth] == zero
        else:
            bad = ((block == zero) & (truth > 0)).any(axis=1)
        if bad.any():
            raise ValueError(
                f"{place(rows.start + bad.argmax())} gives its true class probability 0, which "
                "makes the NLL infinite; --clip raises every probability to at least 1e-6"
            )


def clip_logits(logits: np.ndarray, clip: float) -> tuple[np.ndarray, int]:
    """Raises each logit to where its probability was `clip`."""
    logits, changed = logits.astype(np.promote_types(logits.dtype, np.float32), copy=False), 0
    for rows in row_blocks(logits):
        floor = np.logaddexp.reduce(logits[rows], axis=1, keepdims=True) + np.log(clip)
        changed += int((logits[rows] < floor).any(axis=1).sum())
        np.maximum(logits[rows], floor, out=logits[rows])
    return logits, changed


def _require_unit_sums(block: np.ndarray, start: int, place: Place) -> None:
    """Rounded to two to four places, each of a row's values may be off by half a unit."""
    sums = block.sum(axis=1, dtype=np.float64)
    suspects = np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)
    tolerance = np.zeros(len(suspects))
    for places in (4, 3, 2):
        units = block[suspects].astype(np.float64) * 10**places
        rounded = (np.abs(units - units.round()) < 2e-3).all(axis=1)
        tolerance[rounded] = min(0.1, 0.501 * block.shape[1] / 10**places)
    bad = suspects[np.abs(sums[suspects] - 1) > tolerance]
    if bad.size:
        raise ValueError(
            f"the probabilities in {place(start + bad[0])} sum to {sums[bad[0]]:.6g}, not 1; give "
            "one column per class with --score-columns, or if they are logits, --kind logits"
        )

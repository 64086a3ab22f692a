"""Checks the scores' values, and refuses a reading that the rest of the file speaks against."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.core.formulas import without_masks
from tsmix._src.core.numpy_arrays import NUMPY, row_blocks
from tsmix._src.core.predictions import Kind, Predictions
from tsmix._src.files import labels
from tsmix._src.files.scores import SUM_TOLERANCE, Scores, sample, whole_sample
from tsmix._src.files.table import ReadOptions

Place = Callable[[Any], str]
_ENOUGH_ROWS = 30


class WrongOrderError(ValueError):
    """Either the labels or the columns count the classes in another order."""


def checked(
    scores: Scores, rows: Any, offered: np.ndarray | None, options: ReadOptions, place: Place
) -> tuple[np.ndarray, Kind, int]:
    """Those `rows` with a column for each class, their kind, and how many were clipped."""
    matrix, clip = scores.matrix[rows], options.clip
    offered = np.broadcast_to(True, (len(matrix), 1)) if offered is None else offered
    is_yes_or_no = scores.is_lone or options.multilabel
    is_logits = scores.written == "logits" or (scores.written == "log_probs" and not is_yes_or_no)
    if not offered.all():
        matrix = np.where(offered, matrix, -np.inf if is_logits else 0)
    if not is_logits:
        _require_range(matrix, clip, place)
    elif options.kind != "logits":
        _refuse_probabilities(scores)
    if scores.is_lone:
        matrix = _as_two_classes(matrix, is_logits)
    if options.multilabel or (scores.is_lone and not is_logits):
        matrix, clipped = _clipped_each(matrix, clip, is_logits)
    elif is_logits:
        _require_finite_top(matrix, place)
        clipped = _clip_logits(matrix, offered, clip) if clip else 0
    else:
        clipped = _clip_and_normalize(matrix, offered, clip or 0, place)
    if scores.is_lone and scores.order is not None:
        matrix = matrix[:, ::-1]
    return matrix, "logits" if is_logits else "probs", clipped


def require_support(data: Predictions, place: Place) -> None:
    never, always = (0, 1) if data.kind == "probs" else (-np.inf, np.inf)

    def is_impossible(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
        if true.ndim == 1:
            return (NUMPY.pick(scores, true) == never) & (true >= 0)  # -1 is a missing label
        cells = (scores == never) & (true > 0)
        return (cells | (scores == always) & (true < 1) if data.multilabel else cells).any(axis=1)

    has_masks = data.kind == "logits" and not data.multilabel
    scores = without_masks(data.scores) if has_masks else data.scores
    bad = NUMPY.map_rows(is_impossible, scores, data.labels)
    if bad.any():
        raise ValueError(
            f"{place(bad.argmax())} gives its true class probability 0, which makes the NLL "
            "infinite; `clip` raises every probability to at least 1e-6"
        )


def require_likely(data: Predictions, scores: Scores, options: ReadOptions) -> None:
    """For the scores of every class."""
    rows = data.scores[sample(data.scores)]
    _require_agreement(data, scores, options)
    is_lone = scores.is_lone and len(rows) >= _ENOUGH_ROWS and not scores.is_named
    is_unsettled = data.kind == "probs" and not (scores.predicted or options.predicted_column)
    if is_lone and is_unsettled and 0.5 <= rows[:, 1].min() < rows[:, 1].max():
        raise ValueError(
            f"{scores.name} is never below a half, as if it were the predicted class's; name that "
            "class's column with `predicted_column`, and the true one's with `label_columns`, or "
            "if it is always the same class's, give `predicted_column=none`"
        )
    if options.trust_order:
        return
    if len(rows) >= _ENOUGH_ROWS and rows.shape[1] > 2 and (rows[:, 1:] <= rows[:, :-1]).all():
        raise ValueError(
            f"every row of {scores.name} falls, as if by rank; save each score's class too, or if "
            "they are in the classes' order, give `trust_order`"
        )
    if data.labels is not None:
        is_labelled = data.labels >= 0 if data.labels.ndim == 1 else data.labels.any(1)
        labelled = data if is_labelled.all() else data.take(is_labelled)
        if is_labelled.any():
            _require_best_order(labelled, is_lone=scores.is_lone)


def _require_agreement(data: Predictions, scores: Scores, options: ReadOptions) -> None:
    """A column of predicted classes has to follow from the scores."""
    predicted = scores.predicted
    if predicted is None:
        return
    some = sample(data.scores)
    rows, codes = data.scores[some], predicted.codes[data.source.kept, 0][some]
    classes = labels.spelled(predicted.texts, scores.classes, rows.shape[1], options)
    guess = labels.indices(predicted.texts, classes, options)[codes]
    rows, guess = rows[guess >= 0], guess[guess >= 0]
    wrong = np.sum(rows[np.arange(len(rows)), guess] < rows.max(axis=1))
    if rows.shape[1] == 2:  # at whatever threshold
        odds = rows[:, 1] - rows[:, 0]
        wrong = min(wrong, np.sum(np.sort(guess) != guess[np.lexsort((guess, odds))]))
    if wrong > max(1, len(codes) / 10):
        raise ValueError(
            f"{predicted.name} disagrees with the scores' top class in {wrong / len(codes):.0%} of "
            "the rows; check `score_columns` and `classes`, or if it does not come from these "
            "scores, give `predicted_column=none`"
        )


def _require_best_order(data: Predictions, *, is_lone: bool) -> None:
    """Refuses labels that fit other columns far better than their own, beyond any chance."""
    rows, size = data.take(sample(data.scores, 2**22)), data.num_classes
    true = rows.labels if rows.labels.ndim == 1 else rows.labels.argmax(axis=1)
    # Against each column's mean, so that a model's bias to one class hides nothing.
    probs = NUMPY.map_rows(NUMPY.softmax, rows.logits())
    means = probs.mean(axis=0) + 0.01 / size
    top = NUMPY.map_rows(lambda block: (block / means).argmax(axis=1), probs)

    # The commonest pairs of a label and a top column first, each class at most once on each side.
    pairs, counts = np.unique(true.astype(np.int64) * size + top, return_counts=True)
    best, taken = np.full(size, -1), np.zeros(size, bool)
    for pair in pairs[np.argsort(-counts, kind="stable")]:
        label, column = divmod(pair, size)
        if best[label] < 0 and not taken[column]:
            best[label], taken[column] = column, True
    moved = (best >= 0) & (best != np.arange(size))
    shares = np.bincount(top, minlength=size) / len(top)
    true, top = true[moved[true]], top[moved[true]]
    # Two classes that are truly alike are taken for each other about as often as not.
    gained, lost = np.sum(top == best[true]), np.sum(top == true)
    if gained <= 1.5 * lost or gained - lost < 3.3 * np.sqrt(gained + lost):
        return
    # Hoeffding's bound on so many hits by chance, against the number of such orders.
    hits, chance = gained / len(true), np.mean(shares[best[true]])
    surprise = hits * np.log(hits / chance)
    surprise += (1 - hits) * np.log((1 - hits) / (1 - chance)) if hits < 1 else 0
    if hits <= chance or len(true) * surprise < moved.sum() * np.log(size) + 5:
        return
    label = int(np.bincount(true[top == best[true]]).argmax())
    own, other = data.class_names[label], data.class_names[best[label]]
    remedy = "list the columns' classes in the labels' order with `classes`"
    if is_lone:
        remedy = "name the score's class in its header, as in prob_0, or with `positive_class`"
    elif not data.classes:
        remedy = "list the columns in the labels' order with `score_columns`"
    raise WrongOrderError(
        f"the labels fit another order of the classes far better: the rows read as {own!r} score "
        f"highest for {other!r}; {remedy}, or if the model is that wrong, give `trust_order`"
    )


def _refuse_probabilities(scores: Scores) -> None:
    """For scores that only their names call logits."""
    rows = whole_sample(scores.matrix)
    if not rows.size or rows.min() < 0 or np.isinf(rows.max()):
        return
    may_be_shares = not scores.is_lone and (rows % 1).any()
    if may_be_shares and np.allclose(rows.sum(axis=1), 1, rtol=0.02):
        sign, kind = "sum to 1 in every row", "probs"
    elif rows.size >= 10 and rows.min() < rows.max() <= 1 + SUM_TOLERANCE:
        sign, kind = "all lie from 0 to 1", "probs"
    elif may_be_shares and np.allclose(rows.sum(axis=1), 100, rtol=0.02):
        sign, kind = "sum to 100 in every row", "percent"
    else:
        return
    raise ValueError(
        f"the values of {scores.name} {sign}, as probabilities do; give `kind={kind}`, or if they "
        "are logits, `kind=logits`"
    )


def _as_two_classes(lone: np.ndarray, is_logits: bool) -> np.ndarray:
    """A log-odds z becomes (0, z), and a probability p becomes (1 - p, p)."""
    if not is_logits:
        return np.hstack([1 - lone, lone])
    certain = np.isposinf(lone)
    return np.hstack([np.where(certain, -lone, 0), np.where(certain, 0, lone)])


def _clipped_each(scores: np.ndarray, clip: float | None, is_logits: bool) -> tuple[Any, int]:
    """For log-odds or probabilities that are each a yes-or-no forecast."""
    if not clip:
        return scores if is_logits else scores.clip(0, 1), 0
    high = np.log1p(-clip) - np.log(clip) if is_logits else 1 - clip
    low = -high if is_logits else clip
    scores = scores.astype(np.float64)
    return scores.clip(low, high), int(((scores < low) | (scores > high)).any(axis=1).sum())


def _clip_logits(logits: np.ndarray, offered: np.ndarray, clip: float) -> int:
    """In place."""
    clipped = 0
    for rows in row_blocks(logits):
        floor = np.logaddexp.reduce(logits[rows], axis=1, keepdims=True) + np.log(clip)
        floor = np.where(offered[rows], floor, -np.inf)
        clipped += int((logits[rows] < floor).any(axis=1).sum())
        np.maximum(logits[rows], floor, out=logits[rows])
    return clipped


def _clip_and_normalize(probs: np.ndarray, offered: np.ndarray, clip: float, place: Place) -> int:
    """In place."""
    clipped = 0
    for rows in row_blocks(probs):
        block, floor = probs[rows], offered[rows] * probs.dtype.type(clip)
        _require_unit_sums(block, rows.start, place)
        clipped += int((block < floor).any(axis=1).sum())
        sums = np.maximum(block, floor, out=block).sum(axis=1, keepdims=True, dtype=np.float64)
        # A row that sums to 1 stays as typed, so that 0.7 is binned as 0.7.
        off = np.abs(sums - 1) > 4 * np.finfo(block.dtype).eps
        np.minimum(block / np.where(off, sums, 1), 1, out=block)
    return clipped


def _require_finite_top(logits: np.ndarray, place: Place) -> None:
    if np.isfinite([logits.min(), logits.max()]).all():
        return
    bad = ~np.isfinite(logits.max(axis=1))
    if bad.any():
        raise ValueError(f"{place(bad.argmax())} has a logit of +inf, or only -inf; use 0 and -inf")


def _require_range(probs: np.ndarray, clip: float | None, place: Place) -> None:
    low, high = (-0.05, 1.05) if clip else (0, 1 + SUM_TOLERANCE)
    if probs.min() < low or probs.max() > high:
        row, column = divmod(int(((probs < low) | (probs > high)).argmax()), probs.shape[1])
        value = f"{probs[row, column]:.6g}"
        raise ValueError(
            f"{place(row)} has the probability {value}, outside [0, 1]; if it marks a gap, give "
            f"`missing_value={value}` `drop_missing`; if it is rounding, `clip`; if these are "
            "other values, `kind=logits`, `kind=log_probs` or `kind=percent`"
        )


def _require_unit_sums(block: np.ndarray, start: int, place: Place) -> None:
    """Rounded to two to four places, each of a row's values may be off by half a unit."""
    sums = block.sum(axis=1, dtype=np.float64)
    bad = np.flatnonzero(np.abs(sums - 1) > SUM_TOLERANCE)
    for scale in (100, 1000, 10_000):
        units = block[bad].astype(np.float64) * scale
        rounded = (np.abs(units - units.round()) < 2e-3).all(axis=1)
        bad = bad[~rounded | (np.abs(sums[bad] - 1) > min(0.1, 0.501 * block.shape[1] / scale))]
    if bad.size:
        raise ValueError(
            f"the probabilities in {place(start + bad[0])} sum to {sums[bad[0]]:.6g}, not 1; give "
            "one column per class with `score_columns`, or if they are logits, `kind=logits`"
        )

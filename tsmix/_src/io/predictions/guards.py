"""Compares a reading with the rest of its file."""

import warnings

import numpy as np

from . import labels
from .contents import PredictionFile, ReadOptions
from .scored import Scored
from .scores import Place, sample


def require_support(data: PredictionFile, place: Place) -> None:
    zeros, true = data.scores == (0 if data.kind == "probs" else -np.inf), data.labels
    if data.multilabel and true is not None:
        ones = data.scores == (1 if data.kind == "probs" else np.inf)
        zeros, true = np.hstack([zeros, ones]), np.hstack([true, 1 - true])
    if true is None or not zeros.any():
        return
    bad = zeros[np.arange(len(true)), true] if true.ndim == 1 else (zeros & (true > 0)).any(axis=1)
    if bad.any():
        raise ValueError(
            f"{place(bad.argmax())} gives its true class probability 0, which makes the NLL "
            "infinite; `clip` raises every probability to at least 1e-6"
        )


def require_agreement(data: PredictionFile, scored: Scored, options: ReadOptions) -> None:
    """A column of predicted classes has to follow from the scores."""
    if (predicted := scored.predicted) is None:
        return
    rows, codes = (sample(x, data.scores) for x in (data.scores, predicted.codes[data.kept, 0]))
    classes = labels.spelled(predicted.texts, scored.classes, rows.shape[1], options)
    guess = labels.indices(predicted, classes, options)[codes]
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


def doubt(data: PredictionFile, scored: Scored, options: ReadOptions, path: str) -> None:
    """Warns of an unlikely reading, and refuses one that the labels speak against as well."""
    rows, doubts = sample(data.scores, data.scores), []
    is_lone = data.binary and len(rows) >= 30 and not scored.is_named
    low, high = rows[:, 1].min(), rows[:, 1].max()
    if is_lone and data.kind == "probs" and 0.5 <= low < high and not scored.predicted:
        text = (
            f"{scored.name} is never below a half, as if it were the predicted class's; name that "
            "class's column with `predicted_column`, and the true one's with `label_columns`, or "
            "if it is always the same class's, give `predicted_column=none`"
        )
        doubts += [] if options.predicted_column else [text]
        true = data.labels
        if doubts and true is not None and true.ndim == 1 and rows[:, 1].mean() > true.mean() + 0.1:
            raise ValueError(text)
    if is_lone and data.kind == "logits" and high <= 0 and not scored.is_said:
        doubts.append(f"{scored.name} is never above 0; give `kind=log_probs` or `kind=logits`")
    if data.kind == "logits" and rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=0.02):
        doubts.append("its logits sum to 1 in every row; for probabilities, give `kind=probs`")
    if data.labels is not None:
        true, chance = sample(data.labels, data.scores), 1 / rows.shape[1]
        right = np.mean(rows.argmax(axis=1) == (true if true.ndim == 1 else true.argmax(axis=1)))
        if right < min(0.8 * chance, chance - 2.5 * np.sqrt(chance * (1 - chance) / len(rows))):
            doubts.append(f"the accuracy, {right:.1%}, is far below chance; check `classes`")
    if len(rows) >= 30 and rows.shape[1] > 2 and (rows[:, 1:] <= rows[:, :-1]).all():
        doubts.append("every row's scores fall; if they go by rank, they need their classes too")
    for text in doubts:
        warnings.warn(f"{path}: {text}", stacklevel=2)

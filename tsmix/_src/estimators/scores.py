"""A scikit-learn classifier's predictions as logits, and those of its cross-validation."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

# Earlier ones keep margins apart that later ones round to a probability of 0 or 1.
_RESPONSES: tuple[str, ...] = ("decision_function", "predict_log_proba", "predict_proba")


def response_of(estimator: Any) -> str:
    """The name of the method that scores the classes."""
    pairwise = getattr(_innermost(estimator), "decision_function_shape", None) == "ovo"
    if pairwise and len(estimator.classes_) > 2:  # its columns are pairs of classes
        names, remedy = _RESPONSES[1:], "set decision_function_shape='ovr'"
    else:
        names, remedy = _RESPONSES, "a calibrator needs scores, not only predicted classes"
    for name in names:
        if hasattr(estimator, name):
            return name
    raise TypeError(f"estimator has no usable decision_function or predict_proba; {remedy}")


def logits_of(estimator: Any, inputs: Any, classes: np.ndarray) -> np.ndarray:
    """`[N, K]` in the order of `classes`. A class that the estimator never saw gets `-inf`."""
    response = response_of(estimator)
    own = np.asarray(estimator.classes_).tolist()
    with np.errstate(divide="ignore"):
        scores = np.asarray(getattr(estimator, response)(inputs), np.float64)
        scores = np.log(scores) if response == "predict_proba" else scores
    if response == "decision_function" and scores.shape[1:] in ((), (1,)):
        scores = np.column_stack([np.minimum(-scores, 0), np.minimum(scores, 0)])
    if scores.shape[1:] != (len(own),):
        raise ValueError(
            f"estimator.{response} gives the shape {scores.shape}, not a column for each of its "
            f"{len(own)} classes"
        )
    if (bad := ~(scores < np.inf).all(1) | np.isneginf(scores).all(1)).any():
        row = bad.argmax()
        raise ValueError(f"estimator.{response} gives row {row} the logits {scores[row]}")
    column = {name: index for index, name in enumerate(classes.tolist())}
    logits = np.full((len(scores), len(classes)), -np.inf)
    logits[:, [column[name] for name in own]] = scores
    return logits


def held_out_logits(
    estimator: Any,
    inputs: Any,
    targets: np.ndarray,
    classes: np.ndarray,
    splits: Iterable[tuple[Any, Any]],
    params: dict[str, Any],
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of each split's test rows, and their logits from a fit to its training rows."""

    def per_row(value: Any) -> bool:
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
        return shape[:1] == targets.shape

    rows, logits = [], []
    for split in splits:
        train, test = (np.arange(len(targets))[part] for part in split)
        seen, unseen = (_safe_indexing(inputs, part) for part in (train, test))
        if get_tags(estimator).input_tags.pairwise:  # a precomputed kernel
            seen, unseen = (_safe_indexing(part, train, axis=1) for part in (seen, unseen))
        own = {key: _safe_indexing(x, train) if per_row(x) else x for key, x in params.items()}
        fitted = clone(estimator).fit(seen, targets[train], **own)
        rows.append(test)
        logits.append(logits_of(fitted, unseen, classes))
    if not rows:
        raise ValueError("cv gave no split; a generator is used up by its first fit")
    return np.concatenate(rows), np.concatenate(logits)


def _innermost(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return _innermost(estimator[-1])
    for name in ("best_estimator_", "estimator_"):
        if hasattr(estimator, name):
            return _innermost(getattr(estimator, name))
    return _innermost(estimator.estimator) if is_frozen(estimator) else estimator


def is_frozen(estimator: Any) -> bool:
    return isinstance(estimator, FrozenEstimator)

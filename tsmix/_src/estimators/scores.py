"""A scikit-learn classifier's predictions as logits."""

from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

# Earlier ones keep margins apart that later ones round to a probability of 0 or 1.
_RESPONSES: tuple[str, ...] = ("decision_function", "predict_log_proba", "predict_proba")
_ROUNDED_ONE = 1.001
_ONE_VS_REST = "set decision_function_shape='ovr'"
_RAW_SCORES = "a calibrator needs scores, and tsmix.fit_calibrator takes a model's raw ones"


def classes_of(estimator: Any) -> np.ndarray:
    if not hasattr(estimator, "classes_"):
        raise TypeError(f"estimator has no classes_, as a fitted classifier has; {_RAW_SCORES}")
    return np.asarray(estimator.classes_)


def response_of(estimator: Any) -> str:
    """The name of the method that scores the classes."""
    pairwise = getattr(_innermost(estimator), "decision_function_shape", None) == "ovo"
    if pairwise and len(estimator.classes_) > 2:  # its columns are pairs of classes
        names, remedy = _RESPONSES[1:], _ONE_VS_REST
    else:
        names, remedy = _RESPONSES, _RAW_SCORES
    for name in names:
        if hasattr(estimator, name):
            return name
    raise TypeError(f"estimator has no usable decision_function or predict_proba; {remedy}")


def logits_of(estimator: Any, inputs: Any, classes: np.ndarray) -> np.ndarray:
    """`[N, K]` in the order of `classes`. A class that the estimator never saw gets `-inf`."""
    own, response = classes_of(estimator).tolist(), response_of(estimator)
    with np.errstate(divide="ignore"):
        scores = np.asarray(getattr(estimator, response)(inputs), np.float64)
        if response == "predict_proba":
            if (scores < 0).any() or (scores > _ROUNDED_ONE).any():
                raise ValueError(
                    "estimator.predict_proba gives values outside [0, 1]; train it with an "
                    "objective for probabilities, or give its margins to tsmix.fit_calibrator"
                )
            scores = np.log(scores)
    if response == "decision_function" and scores.shape[1:] in ((), (1,)):
        scores = np.column_stack([np.minimum(-scores, 0), np.minimum(scores, 0)])
    if scores.shape[1:] != (len(own),):
        raise ValueError(
            f"estimator.{response} gives the shape {scores.shape}, not a column for each of its "
            f"{len(own)} classes"
        )
    bad = ~(scores < np.inf).all(1) | np.isneginf(scores).all(1)
    if bad.any():
        row = bad.argmax()
        raise ValueError(f"estimator.{response} gives row {row} the logits {scores[row]}")
    column = {name: index for index, name in enumerate(classes.tolist())}
    logits = np.full((len(scores), len(classes)), -np.inf)
    logits[:, [column[name] for name in own]] = scores
    return logits


def refuse_pairwise_margins(estimator: Any, inputs: Any) -> None:
    """For wrappers that hide their source. Three classes have three pairs, so the shape fits."""
    if len(estimator.classes_) != 3 or response_of(estimator) != "decision_function":
        return
    classes = classes_of(estimator)
    margins, predicted = logits_of(estimator, inputs, classes), estimator.predict(inputs)
    votes = np.sign(margins) @ [[1, -1, 0], [1, 0, -1], [0, 1, -1]]
    by_pairs, by_classes = (classes[x.argmax(1)] == np.ravel(predicted) for x in (votes, margins))
    if by_pairs.mean() > max(by_classes.mean(), 0.9):
        raise TypeError(f"estimator.decision_function scores pairs of classes; {_ONE_VS_REST}")


def _innermost(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return _innermost(estimator[-1])
    for name in ("best_estimator_", "final_estimator_", "estimator_"):
        if hasattr(estimator, name):
            return _innermost(getattr(estimator, name))
    return _innermost(estimator.estimator) if is_frozen(estimator) else estimator


def is_frozen(estimator: Any) -> bool:
    return isinstance(estimator, FrozenEstimator)

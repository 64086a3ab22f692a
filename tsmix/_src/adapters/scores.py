"""A scikit-learn classifier's scores as logits, and those of its cross-validation."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import special
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

from tsmix._src.core.predictions import two_classes

Split: TypeAlias = tuple[np.ndarray, np.ndarray]  # the numbers of the training and the test rows

_MOST_LOST = 0.1  # of the test rows, to folds that lack their class
_MOST_PULL = 0.1  # of the held-out probabilities' spread; in simulations that cost 0.03 nats
_STRATIFY = (
    "use stratified folds, as a number such as cv=5 gives, or calibrate a FrozenEstimator on "
    "rows that it has not seen"
)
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
        scores = two_classes(scores.ravel())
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
    margins = logits_of(estimator, inputs, classes)
    predicted = np.ravel(estimator.predict(inputs))
    votes = np.sign(margins) @ [[1, -1, 0], [1, 0, -1], [0, 1, -1]]
    by_pairs, by_classes = (classes[x.argmax(1)] == predicted for x in (votes, margins))
    if by_pairs.mean() > max(by_classes.mean(), 0.9):
        raise TypeError(f"estimator.decision_function scores pairs of classes; {_ONE_VS_REST}")


def checked_splits(splits: Any, labels: np.ndarray, cases: np.ndarray | None) -> list[Split]:
    """Each trains on every class, and tests no class or group that it was lent for that."""
    rows, counts = np.arange(len(labels)), np.bincount(labels)
    owners = rows if cases is None else cases
    checked, tested, lost = [], 0, 0
    for split in splits:
        train, test = (rows[part] for part in split)
        if cases is not None and np.isin(cases[test], cases[train]).any():
            raise ValueError(
                "cv trains and tests on rows of one group, so its scores are too good; give it a "
                "number of folds or a splitter such as GroupKFold, or leave groups out"
            )
        tested += len(test)
        share = len(train) / len(rows)
        for label in np.flatnonzero(np.bincount(labels[train], minlength=len(counts)) == 0):
            lent = rows[labels == label][: math.ceil(share * counts[label])]
            if counts[label] > 1:  # no folds could test a lone row
                lost += int(np.sum(labels[test] == label))
            train = np.union1d(train, lent)
            test = test[(labels[test] != label) & ~np.isin(owners[test], owners[lent])]
        if len(test):
            checked.append((train, test))
    if not tested:
        raise ValueError("cv gave no split; a generator is used up by its first fit")
    if lost > _MOST_LOST * tested:
        raise ValueError(
            f"cv tests {lost} of its {tested} rows in a fold that does not train on their class; "
            f"{_STRATIFY}"
        )
    if len({label for _, test in checked for label in np.unique(labels[test])}) < 2:
        raise ValueError("cv must test two classes that it also trains on; they need more rows")
    return checked


def held_out_logits(
    estimator: Any, inputs: Any, y: np.ndarray, splits: list[Split], params: dict[str, Any]
) -> np.ndarray:
    """Those of each split's test rows in turn, from a fit to its training rows."""

    def per_row(value: Any) -> bool:
        if isinstance(value, Sequence) and not isinstance(value, str):
            return len(value) == len(y)
        return getattr(value, "shape", ())[:1] == y.shape

    classes, logits = np.unique(y), []
    for train, test in splits:
        seen, unseen = (_safe_indexing(inputs, part) for part in (train, test))
        if get_tags(estimator).input_tags.pairwise:  # a precomputed kernel
            seen, unseen = (_safe_indexing(part, train, axis=1) for part in (seen, unseen))
        own = {key: _safe_indexing(x, train) if per_row(x) else x for key, x in params.items()}
        logits.append(logits_of(clone(estimator).fit(seen, y[train], **own), unseen, classes))
    return np.concatenate(logits)


def require_even_rates(splits: list[Split], labels: np.ndarray, logits: np.ndarray) -> None:
    """Holding rows out makes their class rarer in training, which pulls its scores down.

    With leave-one-out, that can outweigh all that a weak estimator knows.
    """
    size = logits.shape[1]
    trained = np.array([np.bincount(labels[train], minlength=size) for train, _ in splits])
    tested = np.array([np.bincount(labels[test], minlength=size) for _, test in splits])
    rates = trained / trained.sum(1, keepdims=True)
    rates -= np.average(rates, axis=0, weights=tested.sum(1))
    pull = -np.sum(rates * tested) / tested.sum()
    spread = np.sqrt(special.softmax(logits, 1).var(0).sum())
    if pull > _MOST_PULL * spread:
        raise ValueError(
            "the classes that a fold of cv tests are rarer in its training rows, by enough to "
            f"flatten or reverse the ranking of the held-out scores; {_STRATIFY}"
        )


def _innermost(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return _innermost(estimator[-1])
    for name in ("best_estimator_", "final_estimator_", "estimator_"):
        if hasattr(estimator, name):
            return _innermost(getattr(estimator, name))
    return _innermost(estimator.estimator) if isinstance(estimator, FrozenEstimator) else estimator

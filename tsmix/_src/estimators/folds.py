"""Cross-validated scores that stand for those of a fit to all the rows, or a refusal."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import special
from sklearn.base import clone
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import _safe_indexing, get_tags

from tsmix._src.estimators.scores import logits_of

Split: TypeAlias = tuple[np.ndarray, np.ndarray]  # the numbers of the training and the test rows

_MOST_LOST = 0.1  # of the test rows, to folds that lack their class
_MOST_PULL = 0.1  # of the held-out probabilities' spread; in simulations that cost 0.03 nats
_STRATIFY = (
    "use stratified folds, as a number such as cv=5 gives, or calibrate a FrozenEstimator on "
    "rows that it has not seen"
)


def is_count(cv: Any) -> bool:
    return cv is None or isinstance(cv, int | np.integer)


def splitter_of(cv: Any, y: np.ndarray, grouped: bool) -> Any:
    if grouped and is_count(cv):
        return StratifiedGroupKFold(check_cv(cv).n_splits)
    return check_cv(cv, y, classifier=True)


def checked_splits(splits: Any, labels: np.ndarray, groups: Any) -> list[Split]:
    """Each trains on every class, and tests no class or group that it was lent for that."""
    rows, counts = np.arange(len(labels)), np.bincount(labels)
    cases = rows if groups is None else np.unique(groups, return_inverse=True)[1]
    checked, tested, lost = [], 0, 0
    for split in splits:
        train, test = (rows[part] for part in split)
        if groups is not None and np.isin(cases[test], cases[train]).any():
            raise ValueError(
                "cv trains and tests on rows of one group, so its scores are too good; give it a "
                "number of folds or a splitter such as GroupKFold, or leave groups out"
            )
        tested += len(test)
        share = len(train) / len(rows)
        for label in np.setdiff1d(labels, labels[train]):
            lent = rows[labels == label][: math.ceil(share * counts[label])]
            if counts[label] > 1:  # no folds could test a lone row
                lost += np.count_nonzero(labels[test] == label)
            train = np.union1d(train, lent)
            test = test[(labels[test] != label) & ~np.isin(cases[test], cases[lent])]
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

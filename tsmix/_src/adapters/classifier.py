"""The scikit-learn estimator."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array, column_or_1d, get_tags, indexable, metadata_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from tsmix._src.adapters import scores
from tsmix._src.calibrators import stored
from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator
from tsmix._src.calibrators.fitting import as_method, fit_calibrator
from tsmix._src.core import arguments, intake, observations
from tsmix._src.core.formulas import without_masks
from tsmix._src.core.numpy_arrays import NUMPY, laid_out
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.status import FitStatus

_TINY_PROBABILITY = 1e-12  # as in scikit-learn 1.9's temperature scaling


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier whose probabilities tsmix calibrates, in place of `CalibratedClassifierCV`.

    One calibrator is fitted to the estimator's cross-validated scores, and the estimator is then
    fitted to all the rows. A `FrozenEstimator` is left as it is, and all the rows calibrate it.

    Args:
      estimator: A classifier with `decision_function` or `predict_proba`.
      method: As for `tsmix.fit_calibrator`.
      cv: The number of stratified folds, a splitter, or a list of `(train, test)` rows.

    Attributes:
      classes_: The labels, in the order of the columns of `predict_proba`.
      estimator_: The fitted estimator.
      calibrator_: A `tsmix.Calibrator` that has `classes_` as text, for `tsmix.save_calibrator`.
      n_features_in_, feature_names_in_: The estimator's, if it has them.

    Example:
      >>> from sklearn.naive_bayes import GaussianNB
      >>> from tsmix.sklearn import CalibratedClassifier
      >>> X, y = [[0], [1], [2], [3]] * 20, ["cat", "dog", "cat", "dog"] * 20
      >>> model = CalibratedClassifier(GaussianNB(), method="temperature").fit(X, y)
      >>> model.predict([[0], [3]]).tolist()
      ['cat', 'dog']
    """

    def __init__(self, estimator: Any, *, method: str = "auto", cv: Any = 5) -> None:
        self.estimator = estimator
        self.method = method
        self.cv = cv

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fits the estimator and its calibrator.

        Args:
          X: Whatever the estimator takes.
          y: One label a row, of any type.
          sample_weight: For both fits. To the calibrator a row is one observation, whatever its
            weight.
          **params: `groups` has an id for each row, and rows with one id stay in one fold. The rest
            are for the estimator's `fit`. With metadata routing on, they go where they are
            requested.

        Returns:
          This classifier.

        Raises:
          ValueError: For a bad option, label or weight, a single class, or folds whose scores
            would mislead the calibrator.
          TypeError: If the estimator gives no score for each class.
        """
        as_method(self.method)
        if isinstance(self.cv, str):
            raise ValueError(f"cv cannot be {self.cv!r}; wrap a fitted one in FrozenEstimator")
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        X, y = indexable(X, y)
        weights = _checked_weights(sample_weight, len(y))
        groups = params.get("groups")
        if groups is not None:
            arguments.require_shape("groups", observations.as_ids("groups", groups), y.shape)
        cases = observations.as_cases(groups, y.shape)
        frozen = isinstance(self.estimator, FrozenEstimator)
        classes = scores.classes_of(self.estimator) if frozen else np.unique(y)
        labels = _encoded(y, classes)
        if frozen:
            fitted, rows = self.estimator, np.arange(len(y))
            logits = scores.logits_of(fitted, X, classes)
        else:
            for_fit, for_split = self._routed(None if sample_weight is None else weights, params)
            fitted = clone(self.estimator).fit(X, y, **for_fit)
            cv = self._group_splitter() if for_split.get("groups") is not None else self.cv
            splitter = check_cv(cv, y, classifier=True)
            splits = scores.checked_splits(splitter.split(X, y, **for_split), labels, cases)
            rows = np.concatenate([test for _, test in splits])
            logits = scores.held_out_logits(self.estimator, X, y, splits, for_fit)
            if not isinstance(splitter, StratifiedKFold):
                scores.require_even_rates(splits, labels, logits)
        scores.refuse_pairwise_margins(fitted, X)
        held_out = Predictions(
            logits,
            labels[rows],
            weights=weights[rows],
            cases=rows if cases is None else cases[rows],  # a splitter may test a row twice
            classes=intake.as_names(classes.tolist(), len(classes)),
        )
        margins = scores.response_of(fitted) == "decision_function"
        self.calibrator_ = _calibrator(held_out, self.method, margins)
        self.classes_, self.estimator_ = classes, fitted
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of `predict_proba`."""
        check_is_fitted(self)
        log_probs = _log_softmax(scores.logits_of(self.estimator_, X, self.classes_))
        return _log_softmax(apply_calibrator(self.calibrator_, log_probs))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The calibrated probabilities `[N, K]`, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class after calibration, which may not be the estimator's own."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    @property
    def n_features_in_(self) -> int:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimator_.feature_names_in_

    def get_metadata_routing(self) -> Any:
        """Where the arguments of `fit` go, if scikit-learn's metadata routing is on."""
        router = metadata_routing.MetadataRouter(owner=self).add_self_request(self)
        cv = self._group_splitter()
        for name, part, method in ("estimator", self.estimator, "fit"), ("cv", cv, "split"):
            mapping = metadata_routing.MethodMapping().add(caller="fit", callee=method)
            router.add(method_mapping=mapping, **{name: part})
        return router

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = dataclasses.replace(get_tags(self.estimator).input_tags)
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the calibrator as a file does, with its format's version."""
        state = dict(super().__getstate__())
        if "calibrator_" in state:
            state["calibrator_"] = stored.to_document(self.calibrator_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        kept = state.get("calibrator_")
        if isinstance(kept, Calibrator):  # from release 0.1.0
            names = intake.as_names(self.classes_.tolist(), len(self.classes_))
            self.calibrator_ = dataclasses.replace(kept, classes=names)
        elif kept is not None:
            self.calibrator_ = stored.from_document(kept, "the pickle")

    def _group_splitter(self) -> Any:
        if self.cv is None or isinstance(self.cv, int | np.integer):
            return StratifiedGroupKFold(check_cv(self.cv).n_splits)
        return self.cv

    def _routed(self, weights: np.ndarray | None, params: dict[str, Any]) -> tuple[dict, dict]:
        """The arguments of the estimator's `fit`, and of the splitter's `split`."""
        if get_config()["enable_metadata_routing"]:
            routed = metadata_routing.process_routing(self, "fit", sample_weight=weights, **params)
            return routed.estimator.fit, routed.cv.split
        for_fit = dict(params)
        groups = for_fit.pop("groups", None)
        if groups is not None:
            for_fit = dict.fromkeys(_names_for_groups(self.estimator), groups) | for_fit
        if weights is not None:
            for_fit = dict.fromkeys(_names_for_weights(self.estimator), weights) | for_fit
        return for_fit, {} if groups is None else {"groups": groups}


def _names_for_groups(estimator: Any) -> list[str]:
    """The keywords of `fit` by which they reach every search inside it."""
    if isinstance(estimator, Pipeline):
        return [f"{name}__{x}" for name, step in estimator.steps for x in _names_for_groups(step)]
    if isinstance(estimator, BaseSearchCV):  # which keeps `groups` for its own splitter
        return ["groups", *_names_for_groups(estimator.estimator)]
    splits = isinstance(estimator, RFECV | CalibratedClassifier)
    return ["groups"] if splits or has_fit_parameter(estimator, "groups") else []


def _names_for_weights(estimator: Any) -> list[str]:
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return [f"{name}__{x}" for x in _names_for_weights(last)]
    if isinstance(estimator, BaseSearchCV):
        return _names_for_weights(estimator.estimator)
    if has_fit_parameter(estimator, "sample_weight"):
        return ["sample_weight"]
    name = type(estimator).__name__
    warnings.warn(
        f"{name}.fit has no sample_weight, so only the calibrator is weighted", stacklevel=4
    )
    return []


def _checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    weights = np.asarray(arguments.as_array("sample_weight", sample_weight), np.float64)
    weights = weights if weights.ndim else np.full(count, weights)
    arguments.require_shape("sample_weight", weights, (count,))
    if not (((weights >= 0) & (weights < np.inf)).all() and weights.any()):
        raise ValueError("sample_weight must be finite and not negative, and not all zero")
    return weights


def _encoded(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes, but has one class: {classes}")
    numbers = {name: number for number, name in enumerate(classes.tolist())}
    names, rows = np.unique(y, return_inverse=True)
    unknown = [name for name in names.tolist() if name not in numbers]
    if unknown:
        raise ValueError(f"y has {unknown[0]!r}, but the estimator's classes are {classes}")
    return np.array([numbers[name] for name in names.tolist()])[rows]


def _calibrator(rows: Predictions, method: str, margins: bool) -> Calibrator:
    if not rows.weights.any():
        raise ValueError("cv holds out no row whose sample_weight is above zero")
    log_probs = _log_softmax(rows.scores)
    # A fit takes a stray margin, far beyond all others, for a probability of zero.
    masked = without_masks(log_probs)
    has_stray = margins and np.isneginf(NUMPY.pick(masked, rows.labels)).any()
    counted = (masked if has_stray else log_probs)[rows.weights > 0]
    floor = _least_probability(counted, method, margins)
    if floor:
        log_probs = np.maximum(log_probs, np.log(floor))
    fit = fit_calibrator(dataclasses.replace(rows, scores=log_probs), method=method)
    if fit.status == FitStatus.NOT_CONVERGED:
        warnings.warn(FitStatus.NOT_CONVERGED.message, ConvergenceWarning, stacklevel=3)
    clip = {"clip": np.asarray(floor, arguments.wide_dtype(*fit.params.values()))} if floor else {}
    return dataclasses.replace(fit, params=fit.params | clip)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return NUMPY.log_softmax(laid_out(logits.astype(np.float64)))


def _least_probability(log_probs: np.ndarray, method: str, margins: bool) -> float:
    """What smaller probabilities are raised to, or 0 to leave them."""
    zeros = np.isneginf(log_probs)
    least = np.exp(log_probs[~zeros].min())
    # Naive Bayes gives true classes e**-1e9. One such row would decide a temperature.
    if not margins and (least < _TINY_PROBABILITY or not zeros.any()):
        return _TINY_PROBABILITY
    # A forest's 0 means less than one vote. Its least probability stands for that vote.
    if zeros.any() and as_method(method).is_plain:
        return max(least / 2, float(np.finfo(np.float32).tiny))
    return 0

"""Our calibrators and the peers' behind one signature."""

import functools
import importlib.util
import warnings
from collections.abc import Callable

import jax
import numpy as np
from scipy import special

import tsmix

Apply = Callable[[np.ndarray], np.ndarray]  # from logits to logits
Fitter = Callable[[np.ndarray, np.ndarray, np.ndarray | None], Apply]  # logits, labels, weights


def contestants() -> dict[str, Fitter]:
    found: dict[str, Fitter] = {x: functools.partial(_ours, x) for x in tsmix.CALIBRATORS}
    if importlib.util.find_spec("probmetrics"):
        found |= {f"probmetrics-{x}": functools.partial(_probmetrics, x) for x in ("svs", "sms")}
    if importlib.util.find_spec("sklearn"):
        found |= {f"sklearn-{x}": functools.partial(_sklearn, x) for x in ("sigmoid", "isotonic")}
    return found


def _ours(method: str, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> Apply:
    calibrator = tsmix.fit_calibrator(logits, labels, method=method, weights=weights)
    return functools.partial(tsmix.apply_calibrator, jax.block_until_ready(calibrator))  # type: ignore[return-value]


def _probmetrics(
    method: str, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
) -> Apply:
    """Structured vector or matrix scaling (Berta, Holzmüller, Jordan and Bach)."""
    from probmetrics.calibrators import get_calibrator

    if labels.ndim > 1 or weights is not None:
        raise ValueError("it takes neither soft labels nor weights")
    peer = get_calibrator(method).fit(_probs(logits), labels)
    return lambda new: _logits(peer.predict_proba(_probs(new)))


def _sklearn(
    method: str, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
) -> Apply:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator

    class Saved(ClassifierMixin, BaseEstimator):
        """A model whose inputs are its own predictions."""

        def fit(self, logits: np.ndarray, *_: object) -> "Saved":
            self.classes_ = np.arange(logits.shape[1])
            return self

        def predict(self, logits: np.ndarray) -> np.ndarray:
            return logits.argmax(1)

        def decision_function(self, logits: np.ndarray) -> np.ndarray:
            scores = np.log(np.maximum(_probs(logits), 1e-30))
            return scores if scores.shape[1] > 2 else scores[:, 1] - scores[:, 0]

    if labels.ndim > 1 or len(np.unique(labels)) < logits.shape[1]:
        raise ValueError("it takes hard labels, with every class among them")
    every = np.arange(len(labels))
    peer = CalibratedClassifierCV(
        FrozenEstimator(Saved().fit(logits)), method=method, cv=[(every, every)], ensemble=True
    )
    with warnings.catch_warnings(action="ignore"):  # that the frozen model takes no weights
        peer.fit(logits, labels, sample_weight=weights)
    return lambda new: _logits(peer.predict_proba(new))


def _probs(logits: np.ndarray) -> np.ndarray:
    return special.softmax(logits.astype(np.float64), axis=1)


def _logits(probs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probs).astype(np.float32)

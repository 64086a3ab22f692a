"""Each candidate's predictions for rows that it was not fitted to."""

from collections.abc import Callable

import jax
import numpy as np

from tsmix._src.calibrators.calibrator import METHODS, apply_calibrator, fit_calibrator

Labelled = tuple[np.ndarray, np.ndarray]

RICHER = METHODS[1:]  # simplest first
_MAX_MATRIX_CLASSES = 200
_FOLDS = 5


def candidates(num_classes: int) -> list[str]:
    richer = (name for name in RICHER if name != "matrix" or num_classes <= _MAX_MATRIX_CLASSES)
    return ["raw", "temperature", *richer, "class_frequencies"]


def predict_held_out(
    method: str, data: Labelled, test: Labelled | None, on_progress: Callable[[float], None]
) -> tuple[np.ndarray, bool]:
    """Logits for `test`, or else cross-validated ones for `data`; and whether every fit converged.

    The rows must be in a random order.
    """
    logits, labels = data
    if method == "raw":
        return (test or data)[0], True
    if test is not None:
        return _fit_and_apply(method, data, np.ones(len(logits), bool), test[0])
    # Dealt out class by class, every fold gets its share of a rare class.
    folds = np.empty(len(logits), int)
    order = np.argsort(labels if labels.ndim == 1 else labels.argmax(axis=1), kind="stable")
    folds[order] = np.arange(len(logits)) % _FOLDS
    predictions, converged = np.empty_like(logits), True
    for fold in range(_FOLDS):
        # A mask keeps the shapes, so that the folds share one compiled fit.
        calibrated, ok = _fit_and_apply(method, data, folds != fold, logits)
        predictions[folds == fold] = calibrated[folds == fold]
        converged &= ok
        on_progress((fold + 1) / _FOLDS)
    return predictions, converged


def class_totals(labels: np.ndarray, num_classes: int) -> np.ndarray:
    return np.bincount(labels, minlength=num_classes) if labels.ndim == 1 else labels.sum(axis=0)


def _fit_and_apply(
    method: str, data: Labelled, mask: np.ndarray, logits: np.ndarray
) -> tuple[np.ndarray, bool]:
    if method == "class_frequencies":
        totals = class_totals(data[1][mask], logits.shape[1]) + 0.5  # no class is impossible
        return np.broadcast_to(np.log(totals).astype(logits.dtype), logits.shape), True
    calibrated, converged = _calibrate(method, *data, mask, logits)
    return np.asarray(calibrated), bool(converged)


@jax.jit(static_argnums=0)
def _calibrate(
    method: str, logits: jax.Array, labels: jax.Array, mask: jax.Array, others: jax.Array
) -> tuple[jax.Array, jax.Array]:
    calibrator = fit_calibrator(logits, labels, method=method, mask=mask)  # type: ignore[arg-type]
    return apply_calibrator(calibrator, others), calibrator.converged

"""Each candidate's predictions for rows that it was not fitted to."""

from collections.abc import Callable

import numpy as np

from tsmix._src.calibrators.folds import FOLDS, CrossValidation
from tsmix._src.calibrators.methods import METHODS, find_method
from tsmix._src.status import FitStatus

RAW, FREQUENCIES = "raw", "class_frequencies"
BASELINE, *RICHER = METHODS
_LABELS = {RAW: "the raw model", FREQUENCIES: "class frequencies"}


def label(name: str) -> str:
    return _LABELS.get(name) or find_method(name).label


def candidates(rows: float, num_classes: int) -> list[str]:
    return [RAW, *(x for x in METHODS if find_method(x).serves(rows, num_classes)), FREQUENCIES]


def predict_held_out(
    name: str, folds: CrossValidation, test: np.ndarray | None, on_progress: Callable[[float], None]
) -> tuple[np.ndarray, bool]:
    """Logits for `test`, or else cross-validated ones; and whether every fit converged."""
    logits = np.asarray(folds.rows.scores)
    if name == RAW:
        return logits if test is None else test, True
    if test is not None:
        return _predict(name, folds, None, test)
    predictions, converged = np.empty_like(logits), True
    for fold in range(FOLDS):
        rows = folds.held_rows(fold)
        calibrated, ok = _predict(name, folds, fold, logits[rows])
        own = folds.held[fold, rows] > 0
        predictions[rows[own]] = calibrated[own]
        converged &= ok
        on_progress((fold + 1) / FOLDS)
    return predictions, converged


def _predict(
    name: str, folds: CrossValidation, without: int | None, logits: np.ndarray
) -> tuple[np.ndarray, bool]:
    if name == FREQUENCIES:
        labels, weights = np.asarray(folds.rows.labels), folds.weights(without)
        size = logits.shape[1]
        totals = np.bincount(labels, weights, size) if labels.ndim == 1 else weights @ labels
        frequencies = np.log(totals + 0.5).astype(logits.dtype)  # no class is impossible
        return np.broadcast_to(frequencies, logits.shape), True
    ((_, status),) = folds.fits((name,), without)
    return np.asarray(folds.predict((name,), without, logits)), int(status) == FitStatus.CONVERGED

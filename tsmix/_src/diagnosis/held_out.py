"""Each candidate's predictions for rows that it was not fitted to."""

from collections.abc import Callable

import numpy as np

from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator, fit_calibrator
from tsmix._src.calibrators.folds import FOLDS, CrossValidation
from tsmix._src.calibrators.methods import METHODS, find_method
from tsmix._src.calibrators.record import Settings
from tsmix._src.checks.examples import Examples
from tsmix._src.padding import COSTLY, filled_up, padded, padded_length
from tsmix._src.status import FitStatus

RAW, FREQUENCIES = "raw", "class_frequencies"
BASELINE, *RICHER = METHODS
_LABELS = {RAW: "the raw model", FREQUENCIES: "class frequencies"}
_FOR_LABELS = BASELINE, "vector", "auto"  # one number; two a label; and a shared shape too


def label(name: str) -> str:
    return _LABELS.get(name) or find_method(name).label


class Trial:
    """Fits to the folds' rows and predicts `test`; or without a test, cross-validates."""

    def __init__(self, rows: Examples, held: np.ndarray, test: np.ndarray | None) -> None:
        """`held` is as for `CrossValidation`."""
        self.shape, self._test = rows.scores.shape, test
        rows = self._filled(rows)
        held = np.pad(held, ((0, 0), (0, len(rows.scores) - held.shape[1])))
        self._folds, self._logits = CrossValidation(rows, Settings(), held), np.asarray(rows.scores)

    @staticmethod
    def _filled(rows: Examples) -> Examples:
        return padded(rows, COSTLY)

    @property
    def methods(self) -> list[str]:
        return [x for x in METHODS if find_method(x).serves(*self.shape)]

    def predict(
        self, name: str, on_progress: Callable[[float], None] = lambda _: None
    ) -> tuple[np.ndarray, bool]:
        """The held-out logits, and whether every fit converged."""
        if name == RAW:
            return self._logits[: self.shape[0]] if self._test is None else self._test, True
        if (test := self._test) is not None:
            longer = filled_up(test, padded_length(len(test), test.shape[1], COSTLY))
            predictions, converged = self._predict(name, None, longer)
            return predictions[: len(test)], converged
        predictions, converged = np.empty_like(self._logits), True
        for fold in range(FOLDS):
            rows = self._folds.held_rows(fold)
            calibrated, ok = self._predict(name, fold, self._logits[rows])
            own = self._folds.held[fold, rows] > 0
            predictions[rows[own]] = calibrated[own]
            converged &= ok
            on_progress((fold + 1) / FOLDS)
        return predictions[: self.shape[0]], converged

    def _predict(
        self, name: str, without: int | None, logits: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        folds = self._folds
        if name == FREQUENCIES:
            labels, weights = np.asarray(folds.rows.labels), folds.weights(without)
            size = logits.shape[1]
            totals = np.bincount(labels, weights, size) if labels.ndim == 1 else weights @ labels
            frequencies = np.log(totals + 0.5).astype(logits.dtype)  # no class is impossible
            return np.broadcast_to(frequencies, logits.shape), True
        ((_, status),) = folds.fits((name,), without)
        calibrated = np.asarray(folds.predict((name,), without, logits))
        return calibrated, int(status) == FitStatus.CONVERGED


class LabelTrial(Trial):
    """For several labels, whose logits are log-odds."""

    @staticmethod
    def _filled(rows: Examples) -> Examples:
        return rows  # their fits pad the pooled cells

    @property
    def methods(self) -> list[str]:
        return list(_FOR_LABELS)

    def _predict(
        self, name: str, without: int | None, logits: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        labels, weights = self._folds.rows.labels, self._folds.weights(without)
        if name == FREQUENCIES:
            hits = weights @ labels
            odds = ((hits + 0.5) / (weights.sum() - hits + 0.5)).astype(logits.dtype)
            return np.broadcast_to(np.log(odds), logits.shape), True

        def fit() -> Calibrator:
            scores = self._logits
            if find_method(name).needs_support:  # even odds, like certainty, bear on no temperature
                scores = np.where(np.isinf(scores), 0, scores)
            return fit_calibrator(scores, labels, method=name, weights=weights, multilabel=True)

        calibrator = self._folds.once(("of labels", name, without), fit)
        return np.asarray(apply_calibrator(calibrator, logits)), bool(calibrator.converged)

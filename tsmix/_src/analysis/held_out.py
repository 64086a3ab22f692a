"""Each candidate's predictions for rows that it was not fitted to."""

import dataclasses

import numpy as np

from tsmix._src.calibrators import fitting
from tsmix._src.calibrators.calibrator import Calibrator, calibrate
from tsmix._src.calibrators.folds import CrossValidation, deal, first_folds
from tsmix._src.calibrators.method import among_offered
from tsmix._src.calibrators.methods import CALIBRATORS, find_method
from tsmix._src.calibrators.methods.auto import ENOUGH_HELD
from tsmix._src.calibrators.sample import Settings
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.status import FitStatus
from tsmix._src.temperature.fit import TemperatureFit

RAW, FREQUENCIES = "raw", "class_frequencies"
BASELINE, *RICHER = CALIBRATORS
_FOR_LABELS = BASELINE, "vector", "auto"  # one number; two a label; and a shared shape too

# More rows than this would sharpen no verdict, and only take longer.
_USUAL_ROWS, _USUAL_VALUES, _MAX_VALUES, _MIN_ROWS = 50_000, 2_000_000, 50_000_000, 1000
# Past so many logits, in so many rows, two folds are enough to score.
_COSTLY, _AMPLE_ROWS = 10**7, 25_000


def thinned(rows: Predictions, random: np.random.Generator) -> Predictions:
    """All the rows, or a random sample that is ample for comparing calibrators."""
    count, size = rows.scores.shape
    most = min(max(_USUAL_ROWS, _USUAL_VALUES // size), _MAX_VALUES // size)
    most = max(min(_USUAL_VALUES // size, _USUAL_ROWS) if rows.multilabel else most, _MIN_ROWS)
    return rows if count <= most else rows.take(np.sort(random.choice(count, most, replace=False)))


class Trial:
    """Fits to `rows` and predicts `test`; or without a test, cross-validates.

    `scored` are the rows that are predicted, with their raw logits, and `worth` is how many
    observations the fitted rows amount to.
    """

    def __init__(
        self,
        rows: Predictions,
        test: Predictions | None = None,
        *,
        settings: Settings | None = None,
        shares: list[np.ndarray] | None = None,
        enough: float = np.inf,
    ) -> None:
        """`shares` are as `deal` gives them. Folds that make up `enough` rows are scored."""
        settings = settings or Settings()
        self._rows, self._settings, self._is_tested = rows, settings, test is not None
        self._by_fold: dict[tuple[str, int | None], Calibrator] = {}
        with np.errstate(all="ignore"):
            self.sample, self._gap = fitting.sample_of(rows, settings)
        self.worth = float(self.sample.total)
        if test is not None:
            enough = ENOUGH_HELD
        shares = deal(rows) if shares is None else shares
        shares = first_folds(shares, self.sample.rows.weights, enough, 1 if self._is_tested else 2)
        self._shares = (
            shares[:2] if rows.scores.size > _COSTLY and len(rows.scores) >= _AMPLE_ROWS else shares
        )
        self._folds = CrossValidation(self.sample, self._shares)
        plain = dataclasses.replace(rows, scores=self.sample.rows.scores, kind="logits")
        plain = dataclasses.replace(plain, members=None, features=None)
        self.scored = self.held(plain) if test is None else self._with_logits(test)

    @property
    def methods(self) -> list[str]:
        if self._rows.multilabel:
            return list(_FOR_LABELS)
        return [x for x in CALIBRATORS if find_method(x).serves(self.worth, self._rows.num_classes)]

    @property
    def temperature(self) -> TemperatureFit:
        with np.errstate(all="ignore"):
            return self.sample.temperature

    def calibrator(self, name: str) -> Calibrator:
        """Fitted to all the rows."""
        with np.errstate(all="ignore"):
            found = self._folds.fit((name,), None)
        return fitting.calibrator_of(found, find_method(name), self._rows, self.sample, self._gap)

    def predict(self, name: str) -> tuple[Predictions, bool]:
        """`scored` with that candidate's logits, and whether every fit converged."""
        if name == RAW:
            return self.scored, True
        parts = [(None, self.scored.scores)]
        if not self._is_tested:
            parts = [(x, self._folds.held[x].rows.scores) for x in self._folds.numbers]  # type: ignore[misc]
        with np.errstate(all="ignore"):
            logits, statuses = zip(*(self._predict(name, *part) for part in parts), strict=True)
        scores = among_offered(NUMPY, np.concatenate(logits), self.scored.offered)
        calibrated = dataclasses.replace(self.scored, scores=scores)
        return calibrated, all(status == FitStatus.CONVERGED for status in statuses)

    def held(self, rows: Predictions) -> Predictions:
        """Of the same rows under any scores, those that are predicted."""
        chosen = [np.flatnonzero(share) for share in self._shares]
        held = rows.take(np.concatenate([np.zeros(0, int), *chosen]))
        if not rows.counts or not chosen:
            return held
        kept = np.concatenate([share[x] for share, x in zip(self._shares, chosen, strict=True)])
        return dataclasses.replace(held, weights=np.round(held.weights * kept))

    def _with_logits(self, rows: Predictions) -> Predictions:
        with np.errstate(all="ignore"):
            sample, _ = fitting.sample_of(rows, self._settings, self.sample.dtype)
        return dataclasses.replace(rows, scores=sample.rows.scores, kind="logits")

    def _predict(
        self, name: str, without: int | None, logits: np.ndarray
    ) -> tuple[np.ndarray, int]:
        kept = np.ones(len(self._rows.scores)) if without is None else 1.0 - self._shares[without]
        if name == FREQUENCIES:
            frequencies = self._log_frequencies(self.sample.rows.weights * kept)
            return np.broadcast_to(
                frequencies.astype(logits.dtype), logits.shape
            ), FitStatus.CONVERGED
        if not self._rows.multilabel:
            found = self._folds.fit((name,), without)
            return self._folds.predict((name,), without, logits), found.status
        if (name, without) not in self._by_fold:
            self._by_fold[name, without] = self._fit_labels(name, kept)
        method, calibrator = find_method(name), self._by_fold[name, without]
        calibrated = NUMPY.map_rows(
            lambda x: calibrate(NUMPY, method, calibrator.params, x), logits
        )
        return calibrated, calibrator.status

    def _log_frequencies(self, weights: np.ndarray) -> np.ndarray:
        """With half a row more of each outcome, so that none is impossible."""
        labels, size = self._rows.labels, self._rows.num_classes
        hits = np.bincount(labels, weights, size) if labels.ndim == 1 else weights @ labels
        misses = weights.sum() - hits if self._rows.multilabel else 0.5
        return np.log(hits + 0.5) - np.log(misses + 0.5)

    def _fit_labels(self, name: str, kept: np.ndarray) -> Calibrator:
        rows = self._rows
        if rows.counts:
            rows = dataclasses.replace(rows, weights=np.round(rows.weights * kept))
        return fitting.fit_on_host(
            rows.take(np.flatnonzero(kept)), find_method(name), self._settings
        )

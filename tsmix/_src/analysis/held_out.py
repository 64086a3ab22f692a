"""Each candidate's predictions for rows that it was not fitted to."""

import dataclasses
import functools

import numpy as np

from tsmix._src.calibrators import fitting
from tsmix._src.calibrators.calibrator import Calibrator, calibrate
from tsmix._src.calibrators.folds import CrossValidation, first_folds
from tsmix._src.calibrators.method import among_offered
from tsmix._src.calibrators.methods import CALIBRATORS, find_method
from tsmix._src.calibrators.methods.auto import ENOUGH_HELD
from tsmix._src.calibrators.sample import Settings
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.status import FitStatus

RAW, FREQUENCIES = "raw", "class_frequencies"
BASELINE, *RICHER = CALIBRATORS
_FOR_LABELS = BASELINE, "vector", "auto"  # one number; two a label; and a shared shape too

# More rows than this would sharpen no verdict, and only take longer.
_USUAL_ROWS, _USUAL_VALUES, _MAX_VALUES, _MIN_ROWS = 50_000, 2_000_000, 50_000_000, 1000
# Past so many logits, in so many rows, two folds are enough to score.
_COSTLY, _AMPLE_ROWS = 10**7, 25_000


def thinned(rows: Predictions, random: np.random.Generator) -> Predictions:
    """All the rows, or a random sample that is ample for comparing calibrators."""
    size = rows.num_classes
    most = min(max(_USUAL_ROWS, _USUAL_VALUES // size), _MAX_VALUES // size)
    most = max(min(_USUAL_VALUES // size, _USUAL_ROWS) if rows.multilabel else most, _MIN_ROWS)
    return at_most(rows, most, random)


def at_most(rows: Predictions, most: int, random: np.random.Generator) -> Predictions:
    count = len(rows.scores)
    return rows if count <= most else rows.take(np.sort(random.choice(count, most, replace=False)))


class Trial:
    """Fits to `rows` and predicts `test`; or without a test, cross-validates.

    `scored` are the rows that are predicted, with their raw logits.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        rows: Predictions,
        shares: list[np.ndarray],
        test: Predictions | None = None,
        *,
        settings: Settings | None = None,
        enough: float = np.inf,
    ) -> None:
        """`shares` are as `deal` gives them. Folds that make up `enough` rows are scored."""
        self._rows, self._is_tested = rows, test is not None
        self._by_fold: dict[tuple[str, int | None], Calibrator] = {}
        self.sample, self._gap = fitting.sample_of(rows, settings or Settings())
        enough, fewest = (enough, 2) if test is None else (ENOUGH_HELD, 1)
        self._shares = first_folds(shares, self.sample.rows.weights, enough, fewest)
        if rows.scores.size > _COSTLY and len(rows.scores) >= _AMPLE_ROWS:
            self._shares = self._shares[:2]
        self._folds = CrossValidation(self.sample, self._shares)
        if test is None:
            plain = dataclasses.replace(rows, kind="logits", members=None, features=None)
            self.scored = self.held(dataclasses.replace(plain, scores=self.sample.rows.scores))
        else:
            sample, _ = fitting.sample_of(test, self.sample.settings, self.sample.dtype)
            self.scored = dataclasses.replace(test, scores=sample.rows.scores, kind="logits")

    @property
    def methods(self) -> list[str]:
        if self._rows.multilabel:
            return list(_FOR_LABELS)
        worth, size = float(self.sample.total), self._rows.num_classes
        return [name for name in CALIBRATORS if find_method(name).serves(worth, size)]

    @np.errstate(all="ignore")
    def calibrator(self, name: str) -> Calibrator:
        """Fitted to all the rows."""
        found = self._folds.fit((name,), None)
        return fitting.calibrator_of(found, find_method(name), self._rows, self.sample, self._gap)

    @np.errstate(all="ignore")
    def predict(self, name: str) -> tuple[Predictions, bool]:
        """`scored` with that candidate's logits, and whether every fit converged."""
        if name == RAW:
            return self.scored, True
        if self._is_tested:
            parts = [self._predict(name, None, self.scored.scores)]
        else:
            parts = [self._predict(name, n, x.rows.scores) for n, x in enumerate(self._folds.held)]
        logits, statuses = zip(*parts, strict=True)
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

    def _predict(
        self, name: str, without: int | None, logits: np.ndarray
    ) -> tuple[np.ndarray, int]:
        kept = np.ones(len(self._rows.scores)) if without is None else 1.0 - self._shares[without]
        if name == FREQUENCIES:
            row = self._log_frequencies(self.sample.rows.weights * kept).astype(logits.dtype)
            return np.broadcast_to(row, logits.shape), FitStatus.CONVERGED
        if not self._rows.multilabel:
            found = self._folds.fit((name,), without)
            return self._folds.predict((name,), without, logits), found.status
        if (name, without) not in self._by_fold:
            self._by_fold[name, without] = self._fit_labels(name, kept)
        calibrator = self._by_fold[name, without]
        of_block = functools.partial(calibrate, NUMPY, find_method(name), calibrator.params)
        return NUMPY.map_rows(of_block, logits), calibrator.status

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
            rows.take(np.flatnonzero(kept)), find_method(name), self.sample.settings
        )

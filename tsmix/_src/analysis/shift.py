"""Whether unlabelled rows look like a calibrator's fitting rows, and at which class rates.

Two things are held against the summary: each class's mean probability, and the share of the rows in
each cell of predicted class and confidence. Every test allows for the noise of both samples.
"""

import math
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tsmix._src.calibrators.summary import BANDS, LEAST_RATE, Summary, cells_of, doubts_of, moments
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.metrics.intervals import LEVEL, normal_quantile

Verdict: TypeAlias = Literal["unchanged", "rates_moved", "scores_moved"]

FALSE_ALARM = 0.04  # of the 5% that is promised, since the tests' tails are approximate
# It is safer to ask for labels in vain than to adapt to rates that did not move.
_UNEXPLAINED = 0.15
# What matters: a rate that changes by this factor, and this share of the rows in other cells.
_RATE_FACTOR, _SOME_ROWS, _MANY_ROWS = 1.1, 0.04, 0.12
_LEFT_OVER = 0.2  # a part of the whole difference that an explanation may leave
_ROWS_A_CELL = 5
_EM_ROUNDS, _SETTLED, _MAX_WORK, _DENSE_CLASSES = 200, 2e-5, 10**10, 2000
_FLATTERY = 0.2  # a fit shifts its own rows' confidence, by about this over the rows a class
_MISCALIBRATION = 1.5  # widens the fitting rows' part of a variance


class Misfit(NamedTuple):
    """Of the rows' cells, from what some rates predict."""

    chance: float
    excess: float  # the χ² beyond its mean
    distance: float  # the share of the rows that would have to move


class Shift:
    """New rows' reference probabilities. Their `weights` sum to the observations that they are."""

    def __init__(self, summary: Summary, probs: np.ndarray, weights: np.ndarray) -> None:
        self._summary, self._probs, self._size = summary, probs, probs.shape[1]
        self.count = float(weights.sum())
        self._shares = (weights / self.count).astype(probs.dtype)
        top, doubts = NUMPY.map_rows(doubts_of, probs)
        cells = cells_of(top, doubts, summary.edges, self._size)
        self._cells = np.bincount(cells, weights / self.count, summary.counts.shape[1])
        self._noise = summary.noise(summary.current) + float(summary.current_noise)

    def verdict(self, looks: int = 1) -> Verdict:
        """`looks` is the number of verdicts that share the false alarms."""
        if not self.have_rates_moved(looks):
            cells = self._misfit_before
            if cells.chance >= FALSE_ALARM / 2 / looks or cells.distance <= _SOME_ROWS:
                return "unchanged"
            if self._rate_test[0] > FALSE_ALARM:
                return "scores_moved"
        return "scores_moved" if self.is_beyond_rates(_UNEXPLAINED) else "rates_moved"

    def have_rates_moved(self, looks: int = 1) -> bool:
        """Beyond chance, and by enough to matter."""
        if self._rate_test[0] >= FALSE_ALARM / 2 / looks:
            return False
        ratios = self.rates / self._summary.current.clip(LEAST_RATE)
        return bool(np.abs(np.log(ratios)).max() > math.log(_RATE_FACTOR))

    def is_beyond_rates(self, level: float) -> bool:
        """Whether the best rates leave a difference that is beyond chance, and matters."""
        after = self._misfit(self.rates, self._covariance)
        is_left = after.excess > _LEFT_OVER * max(self._misfit_before.excess, self._rate_test[1])
        return after.chance < level and after.distance > (_SOME_ROWS if is_left else _MANY_ROWS)

    def probs_at(self, rates: np.ndarray) -> np.ndarray:
        factors = (rates.clip(LEAST_RATE) / self._summary.rates).astype(self._probs.dtype)
        return self._probs * factors / (self._probs @ factors)[:, None]

    @cached_property
    def rates(self) -> np.ndarray:
        """The likeliest ones, drawn towards the expected as far as the difference may be noise."""
        _, excess, degrees = self._rate_test
        information = self._summary.sharpness @ self._summary.rates / (1 + self.count * self._noise)
        return self._maximise(information * degrees / max(excess, 0.25 * degrees))

    @cached_property
    def intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """Around the likeliest rates, so that they do not depend on what was expected."""
        z, centre = normal_quantile(LEVEL), self._maximise(1 / self.count)
        variances = self._covariance if self._covariance.ndim == 1 else self._covariance.diagonal()
        reach = z * np.sqrt(variances.clip(0) + (z / self.count) ** 2 / 2)
        low, high = np.minimum(centre - reach, self.rates), np.maximum(centre + reach, self.rates)
        return low.clip(0), high.clip(max=1)

    @cached_property
    def _rate_test(self) -> tuple[float, float, float]:
        """A G-test of each class's mean probability, of the sum of them all and of the largest.

        It gives the chance of such a difference, the χ² beyond its mean, and that mean.
        """
        summary, size, old, new = self._summary, self._size, 1 / self._noise, self.count
        expected = summary.current.clip(LEAST_RATE, 1 - LEAST_RATE)
        seen, sharpness = moments(self.probs_at(expected), self._shares)
        pooled = (old * expected + new * seen) / (old + new)
        deviance = 2 * (old * _divergence(expected, pooled) + new * _divergence(seen, pooled))
        sharpness = np.maximum(sharpness, summary.sharpness * (summary.current_noise == 0))
        # Williams' correction, for classes that have a row or two.
        few = 1 + np.minimum(sharpness / (6 * min(old, new) * pooled * (1 - pooled)), 0.2)
        statistics = deviance / sharpness / few
        degrees = size**2 / float(summary.dependence)  # Satterthwaite's
        total = statistics.sum() * degrees / size
        chance = _chi_squared_tail(total, degrees)
        if size > 2:
            chance = 2 * min(chance, size * _chi_squared_tail(statistics.max(), 1))
        return chance, total - degrees, degrees

    def _maximise(self, prior: float) -> np.ndarray:
        """EM, with a `prior` share of rows at the expected rates, sped up by SQUAREM."""
        summary, dtype = self._summary, self._probs.dtype

        def step(rates: np.ndarray) -> np.ndarray:
            factors = rates / summary.rates
            norms = self._probs @ factors.astype(dtype) + 1e-30
            found = factors * ((self._shares / norms) @ self._probs) + prior * summary.current
            return (found / found.sum()).clip(LEAST_RATE)

        rates = (summary.current + summary.rates) / 2
        for _ in range(_EM_ROUNDS):
            once = step(rates)
            twice = step(once)
            first, second = once - rates, twice - 2 * once + rates
            length = max(np.linalg.norm(first) / (np.linalg.norm(second) + 1e-12), 1)
            leap = rates + 2 * length * first + length**2 * second
            last, rates = rates, step(np.maximum(leap, twice / 2))
            if np.abs(np.sqrt(rates) - np.sqrt(last)).max() < _SETTLED:
                break
        return rates

    @cached_property
    def _covariance(self) -> np.ndarray:
        """Of the rates; or for very many classes, only its diagonal."""
        summary, size, rates = self._summary, self._size, self.rates
        stride = 1 + len(self._probs) * size * min(size, _DENSE_CLASSES) // _MAX_WORK
        shares = self._shares[::stride] / self._shares[::stride].sum()
        scores = self.probs_at(rates)[::stride] / rates.astype(self._probs.dtype)
        # One more row of each class, at the usual sharpness, keeps the inverse finite.
        floor = summary.sharpness / np.maximum(rates, summary.rates) / max(self.count, 1)
        noise = _MISCALIBRATION * summary.noise(rates)
        if size > _DENSE_CLASSES:
            inverse = 1 / (shares @ scores**2 + floor)
            return inverse / self.count + (inverse - rates).clip(0) * noise
        inverse = np.linalg.inv(((scores.T * shares) @ scores).astype(float) + np.diag(floor))
        of_labels = np.diag(np.minimum(rates, inverse.diagonal()))
        return (inverse - np.outer(rates, rates)) / self.count + (inverse - of_labels) * noise

    @cached_property
    def _misfit_before(self) -> Misfit:
        current = self._summary.current
        return self._misfit(current, current * self._summary.current_noise)

    def _misfit(self, rates: np.ndarray, covariance: np.ndarray) -> Misfit:
        """By Pearson's χ², and by the trend in confidence, which shows a rescaling sooner."""
        counts, seen = self._summary.counts, self._cells
        if min(self.count, counts.sum()) < _ROWS_A_CELL * len(seen):
            counts = counts.reshape(self._size, -1, BANDS).sum(1)
            seen = seen.reshape(-1, BANDS).sum(0)
        rows = counts.sum(1, keepdims=True)
        of_class = (counts + 0.1 * counts.sum(0) / rows.sum()) / (rows + 0.1)
        expected = rates @ of_class
        noise = (rates**2 / (rows[:, 0] + 0.5)) @ (of_class + 1e-9) / (expected + 1e-9)
        noise += (_FLATTERY * self._size / rows.sum()) ** 2
        pooled = (seen * self.count + expected / noise) / (self.count + 1 / noise)
        used, gaps = pooled > 0, seen - expected
        # A stray row in a cell that is nearly empty would look far too sure by the pooled share.
        halfway = (np.sqrt(seen) + np.sqrt(expected)) ** 2 / 4
        sampling = np.maximum(pooled, halfway) * (1 / self.count + noise)
        centred = of_class - expected
        weighted = covariance[:, None] * centred if covariance.ndim == 1 else covariance @ centred
        of_rates = centred.T @ weighted
        variance = (np.diag(sampling) + of_rates)[used][:, used]
        statistic = float(gaps[used] @ np.linalg.solve(variance, gaps[used]))
        degrees = max(int(used.sum()) - 1, 1)
        ranks = np.arange(len(seen)) % BANDS
        trend = (ranks - ranks @ pooled / pooled.sum())[used]
        drift = (trend @ gaps[used]) ** 2 / (trend @ variance @ trend + 1e-300)
        chance = 2 * min(_chi_squared_tail(statistic, degrees), _chi_squared_tail(drift, 1))
        beyond_noise = np.sqrt(max(1 - degrees / max(statistic, drift * degrees, 1e-9), 0))
        excess = max(statistic - degrees, drift - 1)
        return Misfit(chance, excess, float(np.abs(gaps).sum() / 2 * beyond_noise))


def _divergence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two coins."""
    first, second = (x.clip(LEAST_RATE, 1 - LEAST_RATE) for x in (first, second))
    return first * np.log(first / second) + (1 - first) * np.log((1 - first) / (1 - second))


def _chi_squared_tail(statistic: float, degrees: float) -> float:
    """Exact for one degree, and otherwise by Wilson and Hilferty. SciPy's is slow to import."""
    statistic = max(statistic, 0)
    if degrees < 1.05:
        return math.erfc(math.sqrt(statistic / 2))
    variance = 2 / (9 * degrees)
    centred = (statistic / degrees) ** (1 / 3) - 1 + variance
    return math.erfc(centred / math.sqrt(2 * variance)) / 2

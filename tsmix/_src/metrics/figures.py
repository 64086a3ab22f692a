"""The metrics of rows on the host, with their intervals, as the JSON shows them.

The differences between two models' figures on the same rows have paired intervals.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import Observations, for_few, split
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import tree_map
from tsmix._src.metrics import intervals, table
from tsmix._src.metrics.bins import PARTITIONS, Partition, quantile_levels, tally
from tsmix._src.metrics.forecasts import Forecasts, Softmax, by_class
from tsmix._src.metrics.intervals import LEVEL, GapMoments, normal_quantile, wilson

Figures = dict[str, Any]  # by metric key
Forecast = tuple[np.ndarray, np.ndarray]  # each row's probability of something, and if it happened
TOLERANCE = 0.02  # the ECE that a group may have

_BUNDLES, _RESAMPLES = 128, 200
_EVENT_KEYS = "ece", "adaptive_ce"


@dataclasses.dataclass(frozen=True)
class ScoredRows:
    """What one pass over the predictions leaves. Every figure follows from it."""

    scores: dict[str, np.ndarray]
    top: Forecast
    event: Forecast | None
    of_classes: list[Forecast]  # only if classwise errors were asked for
    observations: Observations
    soft: bool

    def take(self, rows: np.ndarray) -> "ScoredRows":
        def part(forecast: Forecast) -> Forecast:
            return forecast[0][rows], forecast[1][rows]

        return ScoredRows(
            {key: values[rows] for key, values in self.scores.items()},
            part(self.top),
            self.event and part(self.event),
            list(map(part, self.of_classes)),
            self.observations.take(rows),
            self.soft,
        )

    def forecasts(self, mode: str) -> list[Forecast]:
        if mode == "classwise":
            return self.of_classes
        return [self.top if mode == "top_label" or self.event is None else self.event]


def score_rows(
    rows: Predictions, event: int | None, classwise: bool = False, dtype: Any = np.float64
) -> ScoredRows:
    """For admitted rows of one question."""
    observations, soft = Observations.of(rows), rows.labels.ndim > 1
    if rows.kind == "confidences":
        top = np.minimum(rows.scores, 1), rows.labels
        is_soft = not np.isin(rows.labels, (0, 1)).all()
        return ScoredRows({"accuracy": rows.labels}, top, None, [], observations, is_soft)
    # Of hard labels, these two are the outcome and the NLL, and need no memory of their own.
    keys = [key for key in table.SCORES if soft or key not in ("accuracy", "kl")]

    def compact(forecast: Forecast) -> Forecast:
        return forecast if soft else (forecast[0], forecast[1].astype(bool))

    def of_block(scores: np.ndarray, labels: np.ndarray) -> tuple:
        block = Softmax(rows.kind, scores, labels, dtype)
        top, of_event = block.top_label, None if event is None else compact(block.of_class(event))
        return table.row_scores(block, keys), compact(top), of_event

    with np.errstate(all="ignore"):
        scores, top, of_event = NUMPY.map_rows(of_block, rows.scores, rows.labels)
        columns = range(rows.num_classes if classwise else 0)
        whole = by_class(rows, dtype) if classwise else None
        of_classes = [compact(whole.of_class(column)) for column in columns if whole]
    scores = {"accuracy": top[1], "kl": scores["nll"]} | scores
    return ScoredRows(scores, top, of_event, of_classes, observations, soft)


class Binned:
    """One forecast's sums in the bins, and its calibration errors."""

    def __init__(self, forecast: Forecast, observations: Observations, num_bins: int) -> None:
        self.gaps = intervals.gap_moments(*forecast, observations, num_bins)
        self.whole = GapMoments(*(sums.sum() for sums in vars(self.gaps["equal_width"]).values()))

    @cached_property
    def errors(self) -> Figures:
        tallies = {name: [gaps.weight, gaps.total] for name, gaps in self.gaps.items()}
        with np.errstate(all="ignore"):
            errors = table.calibration_errors(tallies)
        return {key: float(error) for key, error in errors.items()}

    def ends(self, key: str, level: float = LEVEL) -> list[float]:
        error = table.ERRORS[key]
        assert error.interval is not None
        low, high = error.interval(self.errors[key], self.gaps[error.partition], level)
        return _around(self.errors[key], low, min(high, 1))

    def figures(self, with_intervals: bool) -> Figures:
        keys = [key for key, error in table.ERRORS.items() if error.interval]
        return self.errors | (
            {"intervals": {x: self.ends(x) for x in keys}} if with_intervals else {}
        )

    def event_figures(self, with_intervals: bool) -> Figures:
        whole, found = _bin(self.whole), self.figures(with_intervals)
        if with_intervals:
            found["intervals"]["rate"] = _around(whole["rate"], whole["low"], whole["high"])
        return {"rate": whole["rate"], "mean_forecast": whole["mean_forecast"]} | found

    def ece_by_chance(self, seed: int | None) -> float:
        return intervals.ece_by_chance(self.gaps["equal_width"], LEVEL, np.random.default_rng(seed))

    def diagram(self) -> list[Figures]:
        """On equal-mass bins."""
        fields = vars(self.gaps["equal_mass"].filled()).values()
        return [_bin(GapMoments(*sums)) for sums in zip(*fields, strict=True)]

    def excess_error(self, level: float) -> float:
        """A lower bound on the ECE, less what is tolerable: less for an outcome that is rare."""
        level = (1 + level) / 2  # of two bounds, either may err
        whole, z = self.whole, normal_quantile(level)
        # The mean gap bounds the ECE too, and more sharply on few rows.
        variance = max(whole.variance, whole.by_chance / whole.weight**2)
        by_mean = abs(whole.mean) - z * np.sqrt(variance + (z / whole.rows) ** 2)
        forecast = whole.confidence / whole.weight
        rarer = max(min(x, 1 - x) for x in (forecast, forecast - whole.mean))
        return max(self.ends("ece", level)[0], by_mean) - min(TOLERANCE, rarer / 4)


class Measured:
    """One question's rows, binned once."""

    def __init__(self, scored: ScoredRows, mode: str, num_bins: int) -> None:
        self._scored, forecasts = scored, scored.forecasts(mode)
        self._shown = [Binned(x, scored.observations, num_bins) for x in forecasts]
        self.event = None
        if scored.event is forecasts[0]:
            self.event = self._shown[0]
        elif scored.event is not None:
            self.event = Binned(scored.event, scored.observations, num_bins)
        # Where there is an event, it is what the model is judged by.
        self._judged = [self.event] if self.event else self._shown
        self.rows = float(self._judged[0].whole.rows)  # how many independent ones they are worth

    def figures(self, seed: int | None = None) -> Figures:
        """Without a seed there are no intervals."""
        scored, with_intervals = self._scored, seed is not None and self.rows > 1
        means = {x: intervals.moments_of(y, scored.observations) for x, y in scored.scores.items()}
        errors = combined([x.figures(with_intervals) for x in self._shown])
        found: Figures = dict.fromkeys(table.KEYS) | {"n": len(scored.top[1])}
        found |= {key: max(float(x.mean), 0.0) for key, x in means.items()} | errors
        if seed is not None:
            found |= {"intervals": {}, "ece_if_calibrated": None}
        if with_intervals:
            with np.errstate(over="ignore", invalid="ignore"):
                ends = {
                    x: _around(found[x], *table.SCORES[x].interval(means[x], LEVEL)) for x in means
                }
            ends |= errors["intervals"]
            found["intervals"] = {key: ends[key] for key in table.KEYS if key in ends}
        if with_intervals and not scored.soft and len(self._shown) == 1:
            found["ece_if_calibrated"] = self._shown[0].ece_by_chance(seed)
        if self.event is not None:
            found["event"] = self.event.event_figures(with_intervals)
        if self.event is not None and with_intervals and not scored.soft:
            found["event"]["ece_if_calibrated"] = self.event.ece_by_chance(seed)
        return found

    def excess_error(self, level: float) -> float:
        return float(np.mean([binned.excess_error(level) for binned in self._judged]))


def combined(parts: Sequence[Figures]) -> Figures:
    """Each figure's mean over labels or classes, so that their errors cannot cancel; or the worst.

    The mean of their intervals is wide enough however they depend on each other.
    """
    if len(parts) == 1:
        return parts[0]
    first, worst = parts[0], {key for key, error in table.ERRORS.items() if error.takes_worst}
    found = {key: first[key] for key in ("n",) if key in first}
    for key in filter(first.__contains__, table.METRICS):
        values = np.array([part[key] for part in parts])
        found[key] = float(values.max() if key in worst else values.mean())
    if "intervals" in first:
        keys = [x for x in first["intervals"] if x not in worst]
        keys = [x for x in keys if all(x in part["intervals"] for part in parts)]
        found["intervals"] = {
            x: np.mean([part["intervals"][x] for part in parts], 0).tolist() for x in keys
        }
        found["ece_if_calibrated"] = None
    return found


def _around(estimate: float, low: float, high: float) -> list[float]:
    """Each interval holds its estimate already, but for rounding."""
    return [max(min(float(low), estimate), 0.0), max(float(high), estimate)]


def _bin(sums: GapMoments) -> Figures:
    forecast = float(sums.confidence / sums.weight)
    rate = float(np.clip(round(forecast - sums.mean, 14), 0, 1))
    low, high = map(float, np.clip(wilson(rate, sums.rows, normal_quantile(LEVEL)), 0, 1))
    return {
        "rows": float(sums.rows),
        "mean_forecast": forecast,
        "rate": rate,
        "low": low,
        "high": high,
    }


def differences(
    models: Sequence[ScoredRows], figures: Sequence[Figures], mode: str, num_bins: int, seed: int
) -> dict[str, Figures | None]:
    """By metric key: the second model's figure less the first's; None where one lacks it.

    `figures` are the models' own, with their intervals.
    """
    (first, second), observations = models, models[0].observations
    found: dict[str, Figures | None] = dict.fromkeys(table.METRICS)
    for key in first.scores.keys() & second.scores.keys():
        gap = intervals.mean_difference(second.scores[key], first.scores[key], observations)
        found[key] = _entry(figures[0][key], figures[1][key], gap.low, gap.high)

    @cache
    def shifts(mode: str) -> list[dict[str, np.ndarray]]:
        return [_shifts(x.forecasts(mode)[0], observations, num_bins, seed) for x in models]

    for key, error in table.ERRORS.items():
        a, b = (x[key] for x in figures)
        of_a, of_b = (x[key] for x in shifts(mode))
        if error.bins_count_alike and not np.array_equal(of_a, of_b):
            # Resampling cannot tell what a nearly empty bin hides, so these are not paired.
            (a_low, a_high), (b_low, b_high) = (x["intervals"].get(key, (0, 1)) for x in figures)
            found[key] = _entry(a, b, b_low - a_high, b_high - a_low)
        else:
            found[key] = _error_entry(a, b, of_a, of_b)
    for key in _EVENT_KEYS if first.event and second.event else ():
        a, b = (x["event"][key] for x in figures)
        found[f"event.{key}"] = _error_entry(a, b, *(x[key] for x in shifts("positive_class")))
    return found


def _entry(a: float, b: float, low: float, high: float) -> Figures:
    estimate = b - a
    return {
        "estimate": estimate,
        "low": min(low, estimate),
        "high": max(high, estimate),
        "a": a,
        "b": b,
    }


def _error_entry(a: float, b: float, of_a: np.ndarray, of_b: np.ndarray) -> Figures:
    """Noise lifts each error by an unknown part of its `_shifts`, so each end allows for one."""
    spread = float(np.std(of_b - of_a, ddof=1))
    reach = normal_quantile(LEVEL) * spread
    # The more alike the two models move, the more alike are their lifts.
    apart = min(spread / max(of_a.std(), of_b.std(), 1e-300), 1)
    lift_a, lift_b = (
        apart * intervals.LIFT_PER_SHIFT * max(float(x.mean()), 0) for x in (of_a, of_b)
    )
    return _entry(a, b, float(b - a - reach - lift_b), float(b - a + reach + lift_a))


def _shifts(
    forecast: Forecast, observations: Observations, num_bins: int, seed: int
) -> dict[str, np.ndarray]:
    """How resampling moves each error. Observations are dealt into bundles, each binned once."""
    random, (confidence, outcome) = np.random.default_rng(seed), forecast
    levels = quantile_levels(num_bins, 1e-12)
    quantiles = intervals.weighted_quantiles(confidence, levels, observations.weights)

    def tallied(rows: np.ndarray, weights: np.ndarray) -> dict[Partition, list[np.ndarray]]:
        part = Forecasts(confidence[rows], outcome[rows].astype(float), weights)
        return {x: tally(part, x, num_bins, part.residual, quantiles=quantiles) for x in PARTITIONS}

    tallies = [tallied(*bundle) for bundle in _bundles(observations, random)]
    count, sums = len(tallies), tree_map(lambda *parts: np.array(parts, float), *tallies)
    repeats = random.multinomial(count, [1 / count] * count, _RESAMPLES).astype(float)
    with np.errstate(all="ignore"):
        own = table.calibration_errors(tree_map(lambda x: x.sum(0), sums))
        shifts = {}
        for key, error in table.ERRORS.items():
            resampled = [repeats @ x for x in sums[error.partition]]
            if error.near is None:
                moved = error.summary(*resampled)
            else:
                moved = np.array(
                    [error.near(x, y, own[key]) for x, y in zip(*resampled, strict=True)]
                )
            shifts[key] = (moved - own[key]) * np.sqrt(for_few(count))
    return {key: np.where(np.isnan(x), np.nanmean(x), x) for key, x in shifts.items()}


def _bundles(
    observations: Observations, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each one's rows, and their weights."""
    weights, cases, count_weight = observations
    if count_weight is not None:
        left = np.round(weights / count_weight).astype(np.int64)
        for remaining in range(_BUNDLES, 0, -1):
            taken = random.binomial(left, 1 / remaining)
            left -= taken
            if taken.any():
                yield np.flatnonzero(taken), taken[taken > 0] * count_weight
        return
    cases = np.arange(len(weights)) if cases is None else np.unique(cases, return_inverse=True)[1]
    bundles = (random.permutation(cases.max() + 1) % _BUNDLES).astype(np.int16)[cases]
    for rows in split(bundles, bundles.max() + 1):
        yield rows, weights[rows]

"""The metrics of scored rows, with their intervals, as the dictionaries that the JSON shows."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tsmix._src.audit.scoring import Forecast, Scored
from tsmix._src.float64 import float64_on_cpu
from tsmix._src.metrics import table
from tsmix._src.metrics.bins import Partition
from tsmix._src.metrics.error_bars import normal_quantile, wilson
from tsmix._src.metrics.gap_intervals import ece_by_chance
from tsmix._src.metrics.moments import GapMoments, Moments, gap_moments

LEVEL, TOLERANCE = 0.95, 0.02
Figures = dict[str, Any]


class Measured:
    """One question's rows, binned once."""

    def __init__(self, scored: Scored, mode: str, num_bins: int) -> None:
        self._scored = scored
        shown = scored.forecast(mode)
        self._gaps, self._errors = _binned(shown, num_bins)
        # Where there is an event, it is what the model is judged by.
        self._event_gaps, self._event_errors = self._gaps, self._errors
        if scored.event is not None and scored.event is not shown:
            self._event_gaps, self._event_errors = _binned(scored.event, num_bins)
        bins = self._gaps["equal_width"]
        self.rows = float(bins.weight.sum() ** 2 / bins.weight_squares.sum())  # Kish's count

    def figures(self, seed: int | None = None) -> Figures:
        """Without a seed there are no intervals."""
        scores = {key: Moments(*sums.sum(0)) for key, sums in self._scored.sums.items()}
        found: Figures = dict.fromkeys(table.KEYS) | {"n": len(self._scored.top.outcome)}
        found |= {key: max(float(x.mean), 0.0) for key, x in scores.items()} | self._errors
        if seed is not None:
            found |= {"intervals": {}, "ece_if_calibrated": None}
        if seed is not None and self.rows > 1:
            with np.errstate(over="ignore", invalid="ignore"):
                ends = {key: table.SCORES[key].interval(x, LEVEL) for key, x in scores.items()}
            ends |= _error_ends(self._errors, self._gaps, table.ERRORS)
            found["intervals"] = {x: _around(found[x], *ends[x]) for x in table.KEYS if x in ends}
            if not self._scored.soft:
                random = np.random.default_rng(seed)
                found["ece_if_calibrated"] = ece_by_chance(self._gaps["equal_width"], LEVEL, random)
        if self._scored.event is not None:
            found["event"] = self._event(with_intervals=bool(found.get("intervals")))
        return found

    def event_bins(self) -> list[Figures]:
        """The event's reliability diagram, on equal-mass bins."""
        return list(map(_bin, *vars(self._event_gaps["equal_mass"].filled()).values()))

    def excess_error(self, level: float) -> float:
        """A lower bound on the ECE, less what is tolerable: less for an outcome that is rare."""
        bins = self._event_gaps["equal_width"]
        level = (1 + level) / 2  # of two bounds, either may err
        low, _ = _error_ends(self._event_errors, self._event_gaps, ["ece"], level)["ece"]
        # The mean gap bounds the ECE too, and more sharply on few rows.
        whole, z = GapMoments(*(sums.sum() for sums in vars(bins).values())), normal_quantile(level)
        variance = max(whole.variance, whole.by_chance / whole.weight**2)
        low = max(low, abs(whole.mean) - z * np.sqrt(variance + (z / self.rows) ** 2))
        forecast = whole.confidence / whole.weight
        rarer = max(min(x, 1 - x) for x in (forecast, forecast - whole.mean))
        return low - min(TOLERANCE, rarer / 4)

    def _event(self, with_intervals: bool) -> Figures:
        whole = _bin(*(sums.sum() for sums in vars(self._event_gaps["equal_width"]).values()))
        errors = {key: self._event_errors[key] for key in ("ece", "adaptive_ce")}
        found = {"rate": whole["rate"], "mean_forecast": whole["mean_forecast"]} | errors
        if with_intervals:
            ends = _error_ends(errors, self._event_gaps, errors)
            ends["rate"] = whole["low"], whole["high"]
            found["intervals"] = {key: _around(found[key], *x) for key, x in ends.items()}
        return found


def over_labels(labels: Sequence[Figures]) -> Figures:
    """Each figure's mean over the labels, so that their errors cannot cancel; or their worst.

    The mean of the labels' intervals is wide enough however the labels depend on each other.
    """
    worst = {key for key, error in table.ERRORS.items() if error.over_classes is jnp.max}
    found: Figures = {"n": labels[0]["n"]}
    for key in table.METRICS:
        values = np.array([x[key] for x in labels])
        found[key] = float(values.max() if key in worst else values.mean())
    if "intervals" in labels[0]:
        found["ece_if_calibrated"] = None
        found["intervals"] = {
            key: np.mean([x["intervals"][key] for x in labels], axis=0).tolist()
            for key in labels[0]["intervals"]
            if key not in worst
        }
    return found


def _binned(forecast: Forecast, num_bins: int) -> tuple[dict[Partition, GapMoments], Figures]:
    with float64_on_cpu():
        gaps = gap_moments(*forecast, num_bins)
        errors = table.calibration_errors({x: [m.weight, m.total] for x, m in gaps.items()})
    return gaps, {key: float(errors[key]) for key in table.ERRORS}


def _error_ends(errors: Figures, gaps: dict, keys: Any, level: float = LEVEL) -> dict[str, Any]:
    ends = {}
    for key in keys:
        if (error := table.ERRORS[key]).interval:
            with float64_on_cpu():
                low, high = error.interval(errors[key], gaps[error.partition], level)
            ends[key] = low, min(high, 1)
    return ends


def _around(estimate: float, low: float, high: float) -> list[float]:
    """Each interval holds its estimate already, but for rounding."""
    return [max(min(float(low), estimate), 0.0), max(float(high), estimate)]


def _bin(*sums: Any) -> Figures:
    one = GapMoments(*sums)
    forecast = float(one.confidence / one.weight)
    rate = float(np.clip(round(forecast - one.mean, 14), 0, 1))
    low, high = map(float, np.clip(wilson(rate, one.rows, normal_quantile(LEVEL)), 0, 1))
    return {
        "rows": float(one.rows),
        "mean_forecast": forecast,
        "rate": rate,
        "low": low,
        "high": high,
    }

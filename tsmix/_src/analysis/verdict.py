"""The rule that turns held-out losses into a verdict. docs/command-line.md states it in words."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tsmix._src.analysis.held_out import BASELINE, FREQUENCIES, RAW, RICHER
from tsmix._src.calibrators.fitting import worth_of
from tsmix._src.core.observations import Observations
from tsmix._src.core.predictions import Predictions
from tsmix._src.decisions import abstention
from tsmix._src.metrics.intervals import mean_difference

Verdict: TypeAlias = Literal[
    "calibrated", "temperature_suffices", "needs_richer_calibrator", "uninformative", "too_few_rows"
]

MIN_ROWS, MIN_MISTAKES = 100, 10
_RELATIVE_GAIN = 0.05  # a nearly perfect model has less than min_gain to lose
_FALSE_ALARM = 0.025


class Gain(NamedTuple):
    """How much lower one candidate's held-out NLL is than another's."""

    rival: str
    baseline: str
    estimate: float
    low: float
    threshold: float  # the gain that matters

    @property
    def matters(self) -> bool:
        return self.estimate >= self.threshold

    @property
    def shown(self) -> bool:
        return self.matters and self.low > 0


class Grounds(NamedTuple):
    """A verdict, the calibrator that it calls for, and the numbers that decided it."""

    verdict: Verdict
    method: str | None = None
    gain: Gain | None = None
    richer_threshold: float = 0  # the gain that a richer calibrator fell short of
    observations: float = 0  # where they are too few, these and the mistakes among them
    mistakes: float = 0


def too_few(rows: Predictions) -> Grounds | None:
    logits = rows.logits()
    weights, _ = worth_of(rows, logits)
    if rows.multilabel:
        wrong = np.abs((logits > 0) - rows.labels).sum(1)
    else:
        wrong = abstention.mistakes(rows, logits)
    observations, mistakes = float(weights.sum()), float(weights @ wrong)
    if round(observations) >= MIN_ROWS and round(mistakes, 2) >= MIN_MISTAKES:
        return None
    return Grounds("too_few_rows", observations=observations, mistakes=mistakes)


def gain_that_matters(nll: float, min_gain: float) -> float:
    return min(min_gain, _RELATIVE_GAIN * nll)


def decide(
    losses: Mapping[str, np.ndarray], observations: Observations, min_gain: float
) -> Grounds:
    """`losses` holds each candidate's held-out NLL, row by row."""
    means = {name: float(np.average(x, weights=observations.weights)) for name, x in losses.items()}

    def compare(rivals: Sequence[str], baseline: str) -> list[Gain]:
        level = 1 - 2 * _FALSE_ALARM / len(rivals)  # the best of several is luckier
        threshold = gain_that_matters(means[baseline], min_gain)
        gaps = {
            x: mean_difference(losses[baseline], losses[x], observations, level) for x in rivals
        }
        return [Gain(x, baseline, gap.estimate, gap.low, threshold) for x, gap in gaps.items()]

    signal = compare([name for name in losses if name != FREQUENCIES], FREQUENCIES)
    if not any(gain.shown for gain in signal):
        best = max(signal, key=lambda gain: gain.estimate)
        return _undecided(best) or Grounds("uninformative", gain=best)

    richer = compare(
        [x for x in RICHER if x in losses], min((BASELINE, RAW), key=means.__getitem__)
    )
    shown = [gain for gain in richer if gain.shown]
    if shown:
        leader = min((gain.rival for gain in shown), key=means.__getitem__)
        chosen = next(gain for gain in shown if not compare([leader], gain.rival)[0].shown)
        return Grounds("needs_richer_calibrator", chosen.rival, chosen)

    best, (tempered,) = max(richer, key=lambda gain: gain.estimate), compare([BASELINE], RAW)
    settled = Grounds("calibrated", None, tempered, best.threshold)
    if tempered.shown:
        settled = Grounds("temperature_suffices", BASELINE, tempered, best.threshold)
    return _undecided(best) or _undecided(tempered) or settled


def _undecided(gain: Gain) -> Grounds | None:
    return Grounds("too_few_rows", gain=gain) if gain.matters and not gain.shown else None

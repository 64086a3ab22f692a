"""The rule that turns held-out losses into a verdict. docs/command-line.md states it in words."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from tsmix._src.audit.paired import mean_difference
from tsmix._src.diagnosis.held_out import BASELINE, FREQUENCIES, RAW, RICHER, label

Verdict: TypeAlias = Literal[
    "calibrated", "temperature_suffices", "needs_richer_calibrator", "uninformative", "too_few_rows"
]
Decision = tuple[Verdict, str | None, str]  # with the calibrator to use, and the reason

MIN_ROWS, MIN_MISTAKES = 100, 10
_RELATIVE_GAIN = 0.05  # a nearly perfect model has less than min_gain to lose
_FALSE_ALARM = 0.025


def too_few(rows: int, mistakes: float) -> Decision | None:
    if rows < MIN_ROWS:
        cause = f"{rows:,} rows cannot tell calibrators apart; it takes {MIN_ROWS}"
    elif mistakes < MIN_MISTAKES:
        cause = (
            f"A calibrator learns from mistakes, and {rows:,} rows hold {mistakes:.0f}; it takes "
            f"{MIN_MISTAKES}. If the model was trained on these rows, use held-out ones"
        )
    else:
        return None
    return "too_few_rows", None, f"{cause}."


def gain_that_matters(nll: float, min_gain: float) -> float:
    return min(min_gain, _RELATIVE_GAIN * nll)


def decide(losses: Mapping[str, np.ndarray], weights: np.ndarray, min_gain: float) -> Decision:
    """`losses` holds each candidate's held-out NLL, row by row."""

    def compare(rivals: Sequence[str], baseline: str) -> list[_Gain]:
        level = 1 - 2 * _FALSE_ALARM / len(rivals)  # the best of several is luckier
        threshold = gain_that_matters(mean(baseline), min_gain)
        found = (mean_difference(losses[baseline], losses[x], weights, level) for x in rivals)
        return [
            _Gain(rival, baseline, estimate, low, threshold)
            for rival, (estimate, low, _) in zip(rivals, found, strict=True)
        ]

    def mean(name: str) -> float:
        return float(np.average(losses[name], weights=weights))

    signal = compare([name for name in losses if name != FREQUENCIES], FREQUENCIES)
    if not any(gain.shown for gain in signal):
        best = max(signal, key=lambda gain: gain.estimate)
        return _undecided(best) or (
            "uninformative",
            None,
            f"No calibrator beats class frequencies by the {best.threshold:.3f} nats that would "
            "matter, so calibration can only erase these predictions. Retrain the model, for "
            "instance with Mixup.",
        )

    simple = min((BASELINE, RAW), key=mean)
    richer = compare([name for name in RICHER if name in losses], simple)
    best = max(richer, key=lambda gain: gain.estimate)
    if shown := [gain for gain in richer if gain.shown]:
        leader = min((gain.rival for gain in shown), key=mean)
        chosen = next(gain for gain in shown if not compare([leader], gain.rival)[0].shown)
        reason = f"One temperature is not enough: {chosen}."
        return "needs_richer_calibrator", chosen.rival, reason

    (tempered,) = compare([BASELINE], RAW)
    rest = f"No richer calibrator adds the {best.threshold:.3f} nats that would matter."
    if undecided := _undecided(best) or _undecided(tempered):
        return undecided
    if tempered.shown:
        return "temperature_suffices", BASELINE, f"{tempered.sentence}. {rest}"
    reason = f"A temperature changes the held-out NLL by only {-tempered.estimate:+.3f}. {rest}"
    return "calibrated", None, reason


@dataclasses.dataclass(frozen=True)
class _Gain:
    rival: str
    baseline: str
    estimate: float
    low: float
    threshold: float

    @property
    def matters(self) -> bool:
        return self.estimate >= self.threshold

    @property
    def shown(self) -> bool:
        return self.matters and self.low > 0

    @property
    def sentence(self) -> str:
        return str(self)[0].upper() + str(self)[1:]

    def __str__(self) -> str:
        rival, baseline = label(self.rival), label(self.baseline)
        if np.isinf(self.estimate):
            return f"{baseline} gives some true classes probability 0, and {rival} does not"
        return f"{rival} beats {baseline} by {self.estimate:.3f} nats of held-out NLL"


def _undecided(gain: _Gain) -> Decision | None:
    if gain.shown or not gain.matters:
        return None
    return "too_few_rows", None, f"{gain.sentence}, but on so few rows that may be chance."

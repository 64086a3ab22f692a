"""What a model's forecasts mean to someone who acts on them."""

from collections.abc import Sequence

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.metrics.figures import Figures, ScoredRows
from tsmix._src.metrics.forecasts import Forecasts
from tsmix._src.metrics.intervals import weighted_quantiles

_EVENT_THRESHOLD, _SURE_THRESHOLD = 0.5, 0.9
_RANGES = 10


def pooled(questions: Sequence[ScoredRows], mode: str = "positive_class") -> Forecasts:
    """The event's forecasts, or else the top label's; those of several labels, in one line."""
    parts = [Forecasts(*x.forecasts(mode)[0], x.observations.weights) for x in questions]
    if len(parts) == 1:
        return parts[0]
    return Forecasts._make(map(np.concatenate, zip(*parts, strict=True)))


def require_threshold(threshold: float | None) -> None:
    if threshold is not None:
        arguments.bounded_scalar("threshold", threshold, 0, 1)


def typical_claim(questions: Sequence[ScoredRows]) -> Figures:
    """What the model says and how often that is so, in the tenth of its range that matters most.

    That is the tenth with the most error beyond chance; or, if there is none, the commonest.
    """
    confidence, outcome, weights = pooled(questions)
    shared = np.concatenate([x.observations.shared_weights() for x in questions])
    tenth = np.minimum(confidence * _RANGES, _RANGES - 1).astype(np.int8)
    mass, said, seen, variance = (
        np.bincount(tenth, weights * x, _RANGES)
        for x in (1, confidence, outcome, shared * (confidence - outcome) ** 2)
    )
    beyond_chance = np.abs(said - seen) - 3 * np.sqrt(variance)
    chosen = (beyond_chance if beyond_chance.max() > 0 else mass).argmax()
    return {
        "says": float(said[chosen] / mass[chosen]),
        "observed": float(seen[chosen] / mass[chosen]),
    }


def changes(
    raw: Sequence[ScoredRows], calibrated: Sequence[ScoredRows], threshold: float | None
) -> Figures:
    """The rows at or above a threshold, and the calibrated threshold that takes as many."""
    before, after = pooled(raw), pooled(calibrated)
    if threshold is None:
        threshold = _SURE_THRESHOLD if raw[0].event is None else _EVENT_THRESHOLD
    found: Figures = {"threshold": threshold, "before": _at(before, threshold)}
    found |= {"after": _at(after, threshold), "same_share": None}
    share = found["before"]["share"]
    if 0 < share < 1:
        matching = -float(weighted_quantiles(-after.confidence, share * (1 - 1e-12), after.weights))
        found["same_share"] = {"threshold": matching} | _at(after, matching)
    return found


def _at(forecast: Forecasts, threshold: float) -> Figures:
    confidence, outcome, weights = forecast
    taken = weights * (confidence >= threshold)
    hits, flagged, events = (float(x.sum()) for x in (taken * outcome, taken, weights * outcome))
    return {
        "share": flagged / float(weights.sum()),
        "precision": hits / flagged if flagged else None,
        "recall": hits / events if events else None,
    }

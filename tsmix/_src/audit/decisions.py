"""What a model's forecasts mean to someone who acts on them."""

from collections.abc import Sequence

import numpy as np

from tsmix._src.audit.figures import Figures
from tsmix._src.audit.scoring import Forecast, Scored

_EVENT_THRESHOLD, _SURE_THRESHOLD = 0.5, 0.9
_RANGES = 10


def acted_on(questions: Sequence[Scored]) -> Forecast:
    """The event's forecasts, or else the top label's; those of several labels, in one line."""
    parts = [x.forecast("positive_class") for x in questions]
    if len(parts) == 1:
        return parts[0]
    columns = zip(*parts, strict=True)
    return Forecast._make(None if x[0] is None else np.concatenate(x) for x in columns)


def typical_claim(forecast: Forecast) -> Figures:
    """What the model says and how often that is so, in the tenth of its range that matters most.

    That is the tenth with the most error beyond chance; or, if there is none, the commonest.
    """
    confidence, outcome, weights = _with_weights(forecast)
    tenth = np.minimum(confidence * _RANGES, _RANGES - 1).astype(np.int8)
    mass, said, seen, variance = (
        np.bincount(tenth, weights * x, _RANGES)
        for x in (1, confidence, outcome, weights * (confidence - outcome) ** 2)
    )
    beyond_chance = np.abs(said - seen) - 3 * np.sqrt(variance)
    chosen = (beyond_chance if beyond_chance.max() > 0 else mass).argmax()
    return {
        "says": float(said[chosen] / mass[chosen]),
        "observed": float(seen[chosen] / mass[chosen]),
    }


def decisions(
    before: Forecast, after: Forecast, is_event: bool, threshold: float | None = None
) -> Figures:
    """The rows at or above a threshold, and the calibrated threshold that takes as many."""
    if threshold is None:
        threshold = _EVENT_THRESHOLD if is_event else _SURE_THRESHOLD
    found: Figures = {"threshold": threshold, "before": _at(before, threshold)}
    found |= {"after": _at(after, threshold), "same_share": None}
    if 0 < (share := found["before"]["share"]) < 1:
        confidence, _, weights = _with_weights(after)
        matching = -float(np.quantile(-confidence, share, method="inverted_cdf", weights=weights))
        found["same_share"] = {"threshold": matching} | _at(after, matching)
    return found


def _at(forecast: Forecast, threshold: float) -> Figures:
    confidence, outcome, weights = _with_weights(forecast)
    taken = weights * (confidence >= threshold)
    hits, flagged, events = float(taken @ outcome), float(taken.sum()), float(weights @ outcome)
    return {
        "share": flagged / float(weights.sum()),
        "precision": hits / flagged if flagged else None,
        "recall": hits / events if events else None,
    }


def _with_weights(forecast: Forecast) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    confidence, outcome, weights = forecast
    return confidence, outcome, np.ones(len(outcome)) if weights is None else weights

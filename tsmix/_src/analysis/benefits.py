"""What forecasts give someone who acts on them: at a threshold, and in sets, answers and costs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tsmix._src.calibrators.calibrator import Calibrator
from tsmix._src.calibrators.deciding import decide_calibrated
from tsmix._src.core import arguments
from tsmix._src.core.formulas import soft_labels
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import Observations
from tsmix._src.core.predictions import Predictions
from tsmix._src.decisions import sets
from tsmix._src.decisions.abstention import mistakes
from tsmix._src.decisions.costs import cheapest_ranges
from tsmix._src.decisions.rules import COSTS, MIN_CONFIDENCE
from tsmix._src.metrics.figures import Figures, ScoredRows
from tsmix._src.metrics.forecasts import Forecasts
from tsmix._src.metrics.intervals import weighted_quantiles

_EVENT_THRESHOLD, _SURE_THRESHOLD = 0.5, 0.9
_RANGES = 10
_ROWS_TO_JUDGE = 10  # a class's coverage
_COVERAGES = 0.9, 0.95, 0.99
_SHARES = np.arange(1, 51) / 50
_AMPLE_VALUES, _AMPLE_ROWS = 2**21, 5000  # for the sizes of sets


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


def rule_benefits(
    calibrator: Calibrator, raw: Predictions, calibrated: Predictions, event: int | None
) -> Figures:
    """By rule, on held-out rows before and after the calibrator."""
    rules, weights = calibrator.rules, Observations.of(raw).weights
    assert rules is not None
    decided = decide_calibrated(calibrator, calibrated)
    found: Figures = {"held_out_rows": len(weights), "sets": None, "answers": None, "costs": None}
    if decided.sets is not None:
        sizes = decided.sets.sum(1)
        found["sets"] = _coverage(raw, decided.sets) | {
            "level": rules.coverage,
            "per_class": rules.per_class,
            "pooled": [raw.class_names[column] for column in rules.pooled],
            "mean_size": float(np.average(sizes, weights=weights)),
            "empty": float(np.average(sizes == 0, weights=weights)),
        }
    if decided.answered is not None:
        answered = weights * decided.answered
        found["answers"] = {
            "max_error": rules.max_error,
            "min_confidence": float(calibrator.params[MIN_CONFIDENCE]),
            "share": float(answered.sum() / weights.sum()),
            "error": float(np.average(mistakes(raw, calibrated.scores), weights=answered)),
        }
    if rules.actions is not None:
        costs = calibrator.params[COSTS].astype(float)
        naive = decide_calibrated(calibrator, _as_logits(raw)).action
        shares = np.bincount(decided.action, weights, len(rules.actions)) / weights.sum()
        found["costs"] = {
            "before": _mean_cost(raw, costs, naive),
            "after": _mean_cost(raw, costs, decided.action),
            "shares": dict(zip(rules.actions, shares.tolist(), strict=True)),
        }
        if raw.num_classes == 2 and event is not None:
            ranges = cheapest_ranges(costs, event)
            found["costs"]["thresholds"] = {rules.actions[x]: start for x, start in ranges}
    return found


def uses(rows: Predictions, scored: ScoredRows) -> Figures:
    """What one candidate's held-out predictions would give someone who acts on them."""
    weights, (confidence, correct) = scored.observations.weights, scored.top
    answered, wrong = _running_sums(confidence, weights, weights * (1 - correct))
    errors = np.interp(_SHARES * answered[-1], answered, wrong) / (_SHARES * answered[-1])
    found: Figures = {
        "risk_coverage": {"answered": _SHARES.tolist(), "error": errors.tolist()},
        "set_sizes": _set_sizes(_as_logits(rows)),
    }
    return found | ({} if scored.event is None else _ranking(*scored.event, weights))


def by_class(rows: Predictions) -> dict[str, Figures]:
    """Each class that has a row: its rate and mean forecast, its recall, and its precision."""
    rows, size = _as_logits(rows), rows.num_classes

    def sums(weights: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        truth = soft_labels(labels, size, logits.dtype)
        predicted = NUMPY.one_hot(logits.argmax(1), size, logits.dtype)
        return [weights @ x for x in (truth, NUMPY.softmax(logits), predicted, truth * predicted)]

    weights = Observations.of(rows).weights
    shares = (weights / weights.sum()).astype(rows.scores.dtype)
    totals = np.transpose(NUMPY.sum_rows(sums, shares, rows.scores, rows.labels)).tolist()
    return {
        name: {
            "rate": rate,
            "mean_forecast": forecast,
            "recall": hits / rate,
            "precision": hits / predicted if predicted else None,
        }
        for name, (rate, forecast, predicted, hits) in zip(rows.class_names, totals, strict=True)
        if rate
    }


def _as_logits(rows: Predictions) -> Predictions:
    return dataclasses.replace(rows, scores=rows.logits(), kind="logits", members=None)


def _coverage(rows: Predictions, is_in_set: np.ndarray) -> Figures:
    truths = sets.Truths.of(rows, is_in_set)
    covered, total, count = (
        np.bincount(truths.classes, x, rows.num_classes)
        for x in (truths.masses * truths.probs, truths.masses, truths.repeats)
    )
    judged = np.flatnonzero(count >= min(_ROWS_TO_JUDGE, count.max()))
    worst = judged[np.argmin(covered[judged] / total[judged])]
    return {
        "coverage": float(covered.sum() / total.sum()),
        "worst_class": rows.class_names[worst],
        "worst_coverage": float(covered[worst] / total[worst]),
        "worst_rows": int(count[worst]),
    }


def _mean_cost(rows: Predictions, costs: np.ndarray, actions: np.ndarray) -> float:
    if rows.labels.ndim == 1:
        paid = costs[rows.labels, actions]
    else:
        paid = NUMPY.pick(rows.labels @ costs, actions)
    return float(np.average(paid, weights=rows.weights))


def _set_sizes(rows: Predictions) -> dict[str, float | None]:
    """The mean size at each coverage; None where the rows are too few to promise it."""
    most = max(_AMPLE_VALUES // rows.num_classes, _AMPLE_ROWS)
    if len(rows.scores) > most:
        rows = rows.take(np.random.default_rng(0).choice(len(rows.scores), most, replace=False))
    probs = NUMPY.map_rows(NUMPY.softmax, rows.scores)
    truths = sets.Truths.of(rows, probs)
    sizes: dict[str, float | None] = {}
    for coverage in _COVERAGES:
        threshold = sets.set_threshold(truths, coverage)
        sizes[str(coverage)] = None
        if threshold is not None:
            counts = np.count_nonzero(probs >= threshold, axis=1)
            sizes[str(coverage)] = float(np.average(counts, weights=rows.weights))
    return sizes


def _running_sums(keys: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """From 0, and then down through the distinct keys, so that tied rows enter together."""
    _, places = np.unique(-keys, return_inverse=True)
    return [np.r_[0, np.bincount(places, column).cumsum()] for column in columns]


def _ranking(forecast: np.ndarray, outcome: np.ndarray, weights: np.ndarray) -> Figures:
    hits, alarms = _running_sums(forecast, weights * outcome, weights * (1 - outcome))
    if not (hits[-1] > 0 and alarms[-1] > 0):
        return {"auc": None, "average_precision": None}
    precision = hits[1:] / (hits + alarms)[1:]
    return {
        "auc": float(np.trapezoid(hits / hits[-1], alarms / alarms[-1])),
        "average_precision": float(np.diff(hits) @ precision / hits[-1]),
    }

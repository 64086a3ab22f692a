"""Calibration of several yes-or-no forecasts at once, whose rare labels borrow from the others.

Each label gets a slope and a bias on its log-odds (Platt, 1999). They are drawn from one normal
distribution, whose mean and covariance are learned from all the labels (empirical Bayes). Any
method is then fitted to the cells of all the labels together, as to two classes.
"""

import dataclasses

import numpy as np

from tsmix._src.calibrators.method import Method, sigmoid
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.numpy_arrays import row_blocks
from tsmix._src.core.predictions import Predictions, two_class_labels, two_classes

SLOPES, BIASES = "label_slopes", "label_biases"
_MAX_STEPS, _EM_STEPS, _SETTLED = 60, 20, 1e-4
_MAX_CELLS = 2**16  # a shared shape needs no more
_LIKELY_SPREAD, _VAGUE = 0.2, 10.0  # among the labels, and of their mean


def as_pairs(xp: Arrays, params: Params, log_odds: Array) -> tuple[Params, Array]:
    """The shared method's arrays, and the `[N * L, 2]` logits to which it is applied."""
    shared = {name: x for name, x in params.items() if name not in (SLOPES, BIASES, "clip")}
    if "clip" in params:
        limit = xp.log(1 / params["clip"] - 1)
        log_odds = xp.minimum(xp.maximum(log_odds, -limit), limit)
    finite = xp.isfinite(log_odds)
    moved = xp.where(finite, log_odds, 0.0) * params[SLOPES][None, :] + params[BIASES][None, :]
    cells = xp.reshape(xp.where(finite, moved, log_odds), (-1, 1))
    pairs = xp.concat([xp.where(cells > 0, -cells, 0.0), xp.where(cells > 0, 0.0, cells)], axis=1)
    return shared, pairs


def pool(
    rows: Predictions, method: Method, strength: float
) -> tuple[Params, Predictions, tuple[int, ...]]:
    """The labels' terms; the cells that `method` is then fitted to; and the unseen labels.

    A label that never applies, or always does, keeps a slope of 1 and no bias. It is left out of
    every fit, which would only drive it to certainty.
    """
    log_odds, outcomes, size = rows.scores, rows.labels, rows.num_classes
    slopes, biases = np.ones(size, log_odds.dtype), np.zeros(size, log_odds.dtype)
    if method.is_plain:
        return {SLOPES: slopes, BIASES: biases}, pooled_cells(rows, sampled=False), ()
    seen = (outcomes.max(0) > 0) & (outcomes.min(0) < 1)
    if seen.any():
        log_odds, outcomes = log_odds[:, seen], outcomes[:, seen]
        slopes[seen], biases[seen] = _label_terms(log_odds, outcomes, rows.weights, strength)
        log_odds = np.where(np.isinf(log_odds), log_odds, log_odds * slopes[seen] + biases[seen])
    cells = pooled_cells(dataclasses.replace(rows, scores=log_odds, labels=outcomes), sampled=True)
    return {SLOPES: slopes, BIASES: biases}, cells, tuple(np.flatnonzero(~seen).tolist())


def pooled_cells(rows: Predictions, sampled: bool) -> Predictions:
    """Of log-odds with weights: each row's forecast of each label, as a row of two classes."""
    log_odds, outcomes = rows.scores.ravel(), rows.labels.ravel()
    weights, kept = np.repeat(rows.weights, rows.num_classes), np.arange(len(log_odds))
    if sampled and len(weights) > _MAX_CELLS and not rows.counts:
        # Priority sampling (Duffield, Lund and Thorup, 2007), which favours the surprising cells.
        errors = np.abs(outcomes - sigmoid(log_odds))
        worth = weights * (errors + errors.mean() + 1e-12)
        priority = worth / (1 - np.random.default_rng(0).random(len(worth)))
        order = np.argpartition(priority, -_MAX_CELLS - 1)
        first_out, kept = order[-_MAX_CELLS - 1], order[-_MAX_CELLS:]
        weights = weights[kept] * np.maximum(priority[first_out] / worth[kept], 1)
    return Predictions(
        two_classes(log_odds[kept]),
        two_class_labels(outcomes[kept]),
        weights=weights.round() if rows.counts else weights,
        cases=None if rows.cases is None else rows.cases[kept // rows.num_classes],
        counts=rows.counts,
    )


def _label_terms(
    log_odds: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, strength: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's slope and bias. `strength` multiplies the pull towards their mean."""
    sizes = np.abs(log_odds[np.isfinite(log_odds) & (log_odds != 0)])
    unit, count = float(np.median(sizes)) if sizes.size else 1.0, log_odds.shape[1]
    spread = likely = _LIKELY_SPREAD**2 * np.eye(2)
    unchanged, terms = np.array([min(unit, _VAGUE), 0]), np.zeros((count, 2))
    for step in range(_MAX_STEPS):
        curvature, pull = _quadratic(terms, unit, log_odds, outcomes, weights)
        for _ in range(_EM_STEPS):
            _, offsets, doubts = _posterior(curvature, pull, spread, unchanged)
            spread = (offsets.T @ offsets + doubts.sum(0) + likely) / (count + 1)
        mean, offsets, _ = _posterior(curvature, pull, spread / max(strength, 1e-6), unchanged)
        change = mean + offsets - terms
        reach = np.abs(change).max(1, keepdims=True)
        # Far from the optimum a Newton step may overshoot, so long ones are cut, ever shorter.
        terms += change / np.maximum(reach * (1 + step / 5) / 4, 1)
        if reach.max() < _SETTLED:
            break
    return terms[:, 0] / unit, terms[:, 1]


def _quadratic(
    terms: np.ndarray, unit: float, log_odds: np.ndarray, outcomes: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's log-likelihood near `terms`, as `pull @ t - t @ curvature @ t / 2`."""
    sums = np.zeros((5, len(terms)))
    for rows in row_blocks(log_odds):
        finite = np.isfinite(log_odds[rows])  # no slope moves the others
        x = np.clip(np.where(finite, log_odds[rows] / np.float64(unit), 0), -100, 100)
        probs = sigmoid(x * terms[:, 0] + terms[:, 1])
        noise, errors = finite * probs * (1 - probs), finite * (outcomes[rows] - probs)
        sums += [weights[rows] @ y for y in (noise * x * x, noise * x, noise, errors * x, errors)]
    curvature = sums[[0, 1, 1, 2]].T.reshape(-1, 2, 2)
    return curvature, sums[3:].T + np.einsum("lij,lj->li", curvature, terms)


def _posterior(
    curvature: np.ndarray, pull: np.ndarray, spread: np.ndarray, unchanged: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The labels' mean; and each label's offset from it, with its covariance."""
    damping = np.linalg.inv(np.eye(2) + curvature @ spread)
    precisions, pulls = damping @ curvature, np.einsum("lij,lj->li", damping, pull)
    mean = np.linalg.solve(
        precisions.sum(0) + np.eye(2) / _VAGUE**2, pulls.sum(0) + unchanged / _VAGUE**2
    )
    return mean, (pulls - precisions @ mean) @ spread, spread - spread @ precisions @ spread

"""Calibration of several yes-or-no forecasts at once, whose rare labels borrow from the others.

Each label gets a slope and a bias on its log-odds (Platt, 1999). They are drawn from one normal
distribution, whose mean and covariance are learned from all the labels (empirical Bayes). Any
method is then fitted to the cells of all the labels together, as to two classes.
"""

from typing import Any

import numpy as np
import scipy

from tsmix._src.core.numpy_arrays import row_blocks
from tsmix._src.calibrators.multilabel import BIASES, SLOPES
from tsmix._src.calibrators.record import Method
from tsmix._src.checks.multilabel import as_label_columns, two_class_labels, two_classes

_MAX_STEPS, _EM_STEPS, _SETTLED = 60, 20, 1e-4
_MAX_CELLS = 2**16  # a shared shape needs no more
_LIKELY_SPREAD, _VAGUE = 0.2, 10.0  # among the labels, and of their mean


def pool(
    arrays: tuple[Any, Any, Any, Any], method: Method, strength: float
) -> tuple[dict[str, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The labels' terms, if `method` has a prior; and the cells that it is then fitted to."""
    log_odds, outcomes, weights, kept = as_label_columns(*arrays)
    impossible = np.isinf(log_odds) & (outcomes != (log_odds > 0))
    if method.needs_support and impossible.any():
        row, label = np.argwhere(impossible)[0]
        raise ValueError(
            f"row {kept[row]} gives label {label}'s outcome probability 0, which no temperature "
            'can mend; clip the probabilities, or use method="auto"'
        )
    terms = np.array([[1], [0]]).repeat(log_odds.shape[1], 1)
    if method.has_prior:
        terms = np.array(_label_terms(log_odds, outcomes, weights, strength))
    slopes, biases = terms.astype(log_odds.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        moved = np.where(np.isinf(log_odds), log_odds, log_odds * slopes + biases)
    return {SLOPES: slopes, BIASES: biases}, pooled_cells(
        moved, outcomes, weights, method.has_prior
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
        probs = scipy.special.expit(x * terms[:, 0] + terms[:, 1])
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


def pooled_cells(
    log_odds: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, sampled: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two-class logits, labels and weights, padded to a few lengths so as to compile less."""
    weights = np.repeat(weights, log_odds.shape[1])
    log_odds, outcomes = log_odds.ravel(), outcomes.ravel()
    if sampled and len(weights) > _MAX_CELLS:
        # Priority sampling (Duffield, Lund and Thorup, 2007), which favours the surprising cells.
        errors = np.abs(outcomes - scipy.special.expit(log_odds))
        worth = weights * (errors + errors.mean() + 1e-12)
        priority = worth / (1 - np.random.default_rng(0).random(len(worth)))
        first_out, *kept = np.argpartition(priority, -_MAX_CELLS - 1)[-_MAX_CELLS - 1 :]
        weights = weights[kept] * np.maximum(priority[first_out] / worth[kept], 1)
        log_odds, outcomes = log_odds[kept], outcomes[kept]
    padding = 0, -len(weights) % 2 ** max(len(weights).bit_length() - 2, 8)
    log_odds, outcomes, weights = (np.pad(x, padding) for x in (log_odds, outcomes, weights))
    return two_classes(log_odds), two_class_labels(outcomes), weights.astype(log_odds.dtype)

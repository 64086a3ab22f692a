"""The rows that a diagnosis works on."""

import dataclasses

import numpy as np

from tsmix._src.audit.rows import Rows
from tsmix._src.calibrators.folds import FOLDS, fingerprints
from tsmix._src.calibrators.labels import are_counts, effective_rows
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples

# More rows than this would sharpen no verdict, and only take longer.
_USUAL_ROWS, _USUAL_VALUES, _MAX_VALUES, _MIN_ROWS = 50_000, 2_000_000, 50_000_000, 1000
_MAX_CELLS = 2_000_000


def sample(rows: Examples, random: np.random.Generator) -> tuple[Examples, np.ndarray]:
    """Some of the valid rows, on the host, with weights that sum to their worth; and which.

    A row is one observation, whatever its weight: its repeats in two folds would reward memorising.
    The exception is a table of counts, which becomes the rows that it counts.
    """
    logits, labels, weights = map(np.asarray, (rows.scores, rows.labels, rows.weights))
    size, dtype = rows.num_classes, weights.dtype
    most = max(min(max(_USUAL_ROWS, _USUAL_VALUES // size), _MAX_VALUES // size), _MIN_ROWS)
    kept, weights = np.flatnonzero(weights), weights.astype(np.float64)
    if _is_table(logits, labels, weights):
        ends = weights.cumsum()
        drawn = random.choice(int(ends[-1]), min(most, int(ends[-1])), replace=False)
        kept, weights = np.searchsorted(ends, drawn, side="right"), np.ones_like(weights)
    elif len(kept) > most:
        kept = random.choice(kept, most, replace=False)
    weights = _worth(weights[kept])
    labels = labels[kept].astype(arguments.wide_dtype(labels) if labels.ndim > 1 else np.int32)
    scores = logits[kept].astype(dtype, copy=False)
    return Examples(scores, labels, None, weights.astype(dtype), "logits"), kept


def sample_labels(rows: Rows, random: np.random.Generator) -> tuple[Rows, np.ndarray]:
    """As `sample`, for several labels."""
    count, size = rows.scores.shape
    most = min(max(_MAX_CELLS // size, _MIN_ROWS), _USUAL_ROWS)
    kept = random.choice(count, most, replace=False) if count > most else np.arange(count)
    weights = np.ones(len(kept)) if rows.weights is None else _worth(rows.weights[kept])
    return dataclasses.replace(rows.take(kept), weights=weights), kept


def random_folds(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """`[folds, N]`: the weight that each fold takes of each row, by position alone."""
    return (random.permutation(len(weights)) % FOLDS == np.arange(FOLDS)[:, None]) * weights


def _worth(weights: np.ndarray) -> np.ndarray:
    return weights * (effective_rows(weights) / weights.sum())


def _is_table(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> bool:
    """Whether predictions recur with other labels, but never with the same one."""
    if not (are_counts(weights) and weights.max() > 1 and weights.sum() < 2**53):
        return False
    predictions, pairs = (
        len(np.unique(fingerprints(logits, x)[weights > 0])) for x in (None, labels)
    )
    return pairs == np.count_nonzero(weights) and predictions <= 0.75 * pairs

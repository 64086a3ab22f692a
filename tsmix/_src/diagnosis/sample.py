"""The rows that a diagnosis works on."""

import numpy as np

from tsmix._src.calibrators.folds import fingerprints
from tsmix._src.calibrators.labels import are_counts, effective_rows
from tsmix._src.checks import arguments
from tsmix._src.checks.examples import Examples

# More rows than this would sharpen no verdict, and only take longer.
_USUAL_ROWS, _USUAL_VALUES, _MAX_VALUES, _MIN_ROWS = 50_000, 2_000_000, 50_000_000, 1000


def sample(rows: Examples, random: np.random.Generator) -> Examples:
    """Some of the valid rows, on the host, with weights that sum to what they are worth.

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
    weights = weights[kept] * (effective_rows(weights[kept]) / weights[kept].sum())
    labels = labels[kept].astype(arguments.wide_dtype(labels) if labels.ndim > 1 else np.int32)
    scores = logits[kept].astype(dtype, copy=False)
    return Examples(scores, labels, None, weights.astype(dtype), "logits")


def _is_table(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> bool:
    """Whether predictions recur with other labels, but never with the same one."""
    if not (are_counts(weights) and weights.max() > 1 and weights.sum() < 2**53):
        return False
    predictions, pairs = (
        len(np.unique(fingerprints(logits, x)[weights > 0])) for x in (None, labels)
    )
    return pairs == np.count_nonzero(weights) and predictions <= 0.75 * pairs

"""Linear predictors of the classes from features, each fitted without one fold and with all.

One is a linear discriminant. The other is a ridge regression of what the model leaves unexplained.
Each comes at several shrinkages of the covariance. Held-out rows then weight them, and their
weighted sum is one matrix.
"""

import numpy as np

_SHRINKAGES, _OF_MANY = (0.03, 0.3, 3.0), (1.0,)  # as shares of the mean variance
_MANY = 768  # features, from which each solve costs as much as the rest of the fit
MAX_FEATURES = 8192


class Predictors:
    """`matrices[f][j]` is `[D, K]`, and `offsets[f][j]` is `[K]`. The last f leaves out no fold."""

    def __init__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        probs: np.ndarray,
        weights: np.ndarray,
        folds: list[np.ndarray],
    ) -> None:
        self.centre = (weights / weights.sum()) @ features
        self.centred = centred = np.subtract(features, self.centre, dtype=np.float32)
        spread = np.abs(centred[:: 1 + len(centred) // 2000]).mean(0, dtype=float)
        # A unit that hardly ever fires is not blown up.
        scales = spread + 0.3 * np.median(spread[spread > 0]) if spread.any() else spread + 1
        sums = []
        for rows in folds:
            roots = np.sqrt(weights[rows])[:, None]
            inputs = centred[rows] * (1 / scales).astype(np.float32) * roots
            targets = np.hstack([labels[rows], labels[rows] - probs[rows]]) * roots
            sums.append([inputs.T @ inputs, inputs.T @ targets, weights[rows] @ labels[rows]])
        whole = [sum(parts) for parts in zip(*sums, strict=True)]
        without = [[total - part for total, part in zip(whole, own, strict=True)] for own in sums]
        matrices, self.offsets = zip(*(_fit(*own) for own in (*without, whole)), strict=True)
        self.matrices = [own / scales[:, None].astype(np.float32) for own in matrices]


def _fit(gram: np.ndarray, products: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    from scipy import linalg  # which is slow to import

    counts, (sums, residuals) = counts.clip(0), np.hsplit(products, 2)
    means, total = sums / (counts + 1), counts.sum() + 1e-30
    within = (gram - (sums / np.maximum(counts, 1e-6)) @ sums.T) / total
    targets = np.hstack([means, residuals / (counts + 1)])
    variance = np.trace(gram) / total / len(gram) + 1e-12
    solutions = [targets / variance]  # the limit of a large shrinkage
    for shrinkage in _SHRINKAGES if len(gram) < _MANY else _OF_MANY:
        shrunk = within.copy()
        np.fill_diagonal(shrunk, within.diagonal() + shrinkage * variance)
        factor = linalg.cho_factor(shrunk.T, overwrite_a=True, check_finite=False)
        solutions.append(linalg.cho_solve(factor, targets, check_finite=False))
    matrices = np.stack([part for solution in solutions for part in np.hsplit(solution, 2)])
    offsets = np.zeros((len(matrices), len(counts)), np.float32)
    offsets[::2] = -np.sum(matrices[::2] * means, axis=1) / 2
    return matrices, offsets

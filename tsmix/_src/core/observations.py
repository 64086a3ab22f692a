"""What counts as one observation, on the host.

A row does, whatever its weight. Rows that share a case, such as a patient, are one together. In a
table of counts, a row is as many observations as its weight says.
"""

from typing import Any, NamedTuple

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.numpy_arrays import NUMPY

_FEWEST_CASES = 10  # from which it can be seen how alike a case's rows are


class Observations(NamedTuple):
    """Valid rows' weights, of which the largest is 1, and how the rows hang together."""

    weights: np.ndarray
    cases: np.ndarray | None = None
    count_weight: float | None = None  # in a table of counts, the weight of one observation

    @classmethod
    def of(cls, rows: Any) -> "Observations":
        """Of admitted `Predictions`."""
        if rows.weights is None:
            return cls(np.broadcast_to(1.0, len(rows.scores)), rows.cases)
        largest = rows.weights.max()
        return cls(rows.weights / largest, rows.cases, 1 / largest if rows.counts else None)

    def take(self, rows: Any) -> "Observations":
        cases = None if self.cases is None else np.unique(self.cases[rows], return_inverse=True)[1]
        return Observations(self.weights[rows], cases, self.count_weight)

    def shared_weights(self, *values: np.ndarray) -> np.ndarray:
        """For each row, the weight of the observation that it belongs to.

        With these as u, the variance of the weighted sum of any of `values` is at most
        `sum(w u (x - mean)²)`. A row is its case's as far as that case's values move together, so
        this is the cluster-robust variance (Liang and Zeger, 1986).
        """
        weights = self.weights
        if self.count_weight is not None:
            return np.broadcast_to(self.count_weight, weights.shape)
        if self.cases is None:
            return weights
        of_cases = np.bincount(self.cases, weights)
        others, num_cases = of_cases[self.cases] - weights, effective_rows(of_cases)
        if num_cases < _FEWEST_CASES:
            return (weights + others) * for_few(num_cases)
        alike = max((self._correlation(x, others) for x in values), default=1.0)
        return (weights + alike * others) * for_few(num_cases)

    def worth(self, *values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and `shared_weights`, in the unit in which an independent row weighs 1."""
        shared = self.shared_weights(*values)
        scale = self.weights.sum() / (self.weights * shared).sum()
        return self.weights * scale, shared * scale

    def _correlation(self, values: np.ndarray, others: np.ndarray) -> float:
        assert self.cases is not None
        with np.errstate(all="ignore"):
            terms = self.weights * (values - np.average(values, weights=self.weights))
            together = np.sum(np.bincount(self.cases, terms) ** 2) - np.sum(terms**2)
            correlation = together / np.sum(terms**2 * others / self.weights)
        return 1.0 if np.isnan(correlation) else float(np.clip(correlation, 0, 1))


def effective_rows(weights: Any, shared: Any = None) -> Any:
    """Kish's count: how many independent rows of equal weight would be as informative."""
    total = weights.sum()
    return 1 / (weights / total * ((weights if shared is None else shared) / total)).sum()


def for_few(num_cases: float) -> float:
    """How much a variance from so few cases must grow, for a normal interval to be Student's."""
    return (1 + 1.3 / max(num_cases - 2, 1)) ** 2


def split(numbers: np.ndarray, size: int) -> list[np.ndarray]:
    """For each number below `size`, the rows that have it."""
    ends = np.bincount(numbers, minlength=size).cumsum()
    return np.split(np.argsort(numbers, kind="stable"), ends[:-1])


def as_ids(name: str, values: Any) -> np.ndarray:
    """Text stays Python's: NumPy's would make every id as wide as the widest."""
    values = arguments.from_torch(name, values)
    is_text = isinstance(values, list | tuple) and bool(values) and isinstance(values[0], str)
    return np.asarray(values, object if is_text else None)


def numbered(ids: np.ndarray) -> tuple[Any, np.ndarray]:
    """The distinct ids in order, and each row's place among them."""
    if ids.dtype != object:
        return np.unique(ids, return_inverse=True)
    texts = list(map(str, ids))
    places = {text: place for place, text in enumerate(sorted(set(texts)))}
    return list(places), np.fromiter(map(places.__getitem__, texts), np.intp, len(texts))


def as_cases(values: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Each flattened row's case, numbered from 0; or None where no two rows share one.

    `values` are ids, as text or numbers. Their shape is the rows', or its first axes.
    """
    if values is None:
        return None
    ids = as_ids("cases", values)
    if not ids.ndim or ids.shape != shape[: ids.ndim]:
        raise ValueError(f"cases must have shape {shape}, an id a row, not {ids.shape}")
    distinct, codes = numbered(ids.ravel())
    if ids.dtype.kind in "fO" and {"nan", "None", "<NA>"} & set(map(str, distinct)):
        raise ValueError("cases has a missing id; give each such row an id of its own")
    codes = codes.repeat(np.prod(shape[ids.ndim :], dtype=int))
    return codes if len(distinct) < len(codes) else None


def require_counts(weights: np.ndarray | None) -> None:
    if weights is None:
        raise ValueError("`counts` says that the weights are counts, but there are no weights")
    if not are_whole(weights):
        raise ValueError("`counts` needs weights that are whole numbers, with a sum under 2**53")


def is_table(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> bool:
    """Whether rows show that their weights are counts of merged rows.

    Their predictions then recur with other labels, but never with the same one.
    """
    if weights is None or not (weights.max() > 1 and are_whole(weights)):
        return False
    num_predictions = len(np.unique(fingerprints(scores)))
    num_pairs = len(np.unique(fingerprints(scores, labels)))
    return bool(num_pairs == len(labels) and num_predictions <= 0.75 * num_pairs)


def fingerprints(scores: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """A number for each row, which only rows of the same probabilities and label share."""
    scores = scores.reshape(len(scores), -1)
    of_gap, of_label = np.random.default_rng(0).random((2, scores.shape[1]))

    def of_block(block: np.ndarray) -> np.ndarray:
        block = arguments.widen(block)
        gaps = block if block.shape[1] == 1 else -NUMPY.below_top(block)
        return (np.sqrt(np.minimum(gaps, 1e30)) * of_gap).sum(1)

    with np.errstate(all="ignore"):
        keys = NUMPY.map_rows(of_block, scores)
    if labels is None:
        return keys
    return keys + (labels * of_label[0] if labels.ndim == 1 else (labels * of_label).sum(1))


def are_whole(weights: np.ndarray) -> bool:
    return bool((weights == weights.round()).all() and weights.sum(dtype=np.float64) < 2**53)

"""Weights for some terms beside a model's logits, with priors that follow the evidence.

It is a multinomial logistic regression. The weights come in blocks, and those of a block share one
Gaussian prior, whose precision maximises the marginal likelihood (MacKay, 1992). So a block that is
of no use shrinks to nothing. Several groups' regressions may share their priors.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tsmix._src.core import newton
from tsmix._src.core.numpy_arrays import NUMPY

FREE = -1  # the block of weights that have no prior to speak of
_WEAK, _FIRST, _STRONG = 1e-2, 10.0, 1e7  # precisions
_DOUBT = 1.0  # weights that count as found to be zero, so that a block must beat chance clearly
_ROUNDS, _UPDATES, _TOLERANCE = 2, 12, 1e-4


class Regression(NamedTuple):
    """Its logits are `start + weights @ terms`, and perhaps `+ biases + scales * base`."""

    start: np.ndarray  # [N, K]
    base: np.ndarray  # [N, K]
    terms: np.ndarray  # [J, N, K]
    labels: np.ndarray  # [N, K]
    weights: np.ndarray  # [N], in observations
    allowed: np.ndarray  # [N, K], false for a class that is not in the running
    by_class: int  # 1 with biases, and 2 with scales too

    def take(self, rows: np.ndarray) -> "Regression":
        arrays = self.labels[rows], self.weights[rows], self.allowed[rows]
        return Regression(
            self.start[rows], self.base[rows], self.terms[:, rows], *arrays, self.by_class
        )

    def logits(self, point: np.ndarray) -> np.ndarray:
        count, point = len(self.terms), point.astype(self.base.dtype)
        logits = self.start + np.tensordot(point[:count], self.terms, 1)
        of_classes = point[count:].reshape(self.by_class, self.base.shape[1])
        for values, feature in zip(of_classes, (1, self.base), strict=False):
            logits += values * feature
        return logits

    def expand(
        self, point: np.ndarray
    ) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
        """The summed NLL, and a function that gives its gradient and its Hessian."""
        log_probs = NUMPY.log_softmax(np.where(self.allowed, self.logits(point), -np.inf))
        log_probs = np.maximum(log_probs, -60)
        loss = -float(self.weights @ NUMPY.row_dot(self.labels, log_probs))
        return loss, lambda: self._derivatives(np.exp(log_probs))

    def fit(
        self, start: np.ndarray, prior: np.ndarray, tolerance: float = _TOLERANCE
    ) -> np.ndarray:
        def expand(point: np.ndarray) -> tuple[float, Callable]:
            def propose() -> tuple[np.ndarray, np.ndarray]:
                gradient, hessian = derivatives()
                return newton.dense_step(gradient + prior * point, hessian + np.diag(prior))

            loss, derivatives = self.expand(point)
            return loss + prior @ point**2 / 2, propose

        return newton.minimise(expand, start, tolerance).point

    def _derivatives(self, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, weights = len(self.terms), self.weights[:, None]
        masses, residuals = weights * probs, weights * (probs - self.labels)
        centred = self.terms - np.einsum("jnk,nk->jn", self.terms, probs)[..., None]
        weighted, flat = centred * masses, centred.reshape(count, -1)
        features = [np.ones_like(probs), self.base][: self.by_class]
        gradient = [flat @ residuals.ravel(), *((residuals * x).sum(0) for x in features)]
        across = [np.einsum("jnk,nk->jk", weighted, x) for x in features]
        blocks = [[weighted.reshape(count, -1) @ flat.T, *across]]
        for first, row in zip(features, across, strict=True):
            own = masses * first
            pairs = [np.diag((own * x).sum(0)) - own.T @ (probs * x) for x in features]
            blocks.append([row.T, *pairs])
        return np.concatenate(gradient).astype(float), np.block(blocks).astype(float)


def fit_together(parts: Sequence[Regression], blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each part's weights, and the precision of each weight's prior."""
    prior = np.where(blocks == FREE, _WEAK, _FIRST)
    points = np.array([part.fit(np.zeros(len(blocks)), prior, newton.NEARBY) for part in parts])
    for _ in range(_ROUNDS):
        derivatives = [part.expand(point)[1]() for part, point in zip(parts, points, strict=True)]
        gradients, hessians = map(np.array, zip(*derivatives, strict=True))
        pulls = np.einsum("gij,gj->gi", hessians, points) - gradients
        for _ in range(_UPDATES):
            doubts = np.linalg.inv(hessians + np.diag(prior))
            points = np.einsum("gij,gj->gi", doubts, pulls)
            known = 1 - prior * np.diagonal(doubts, axis1=1, axis2=2)
            for block in set(blocks) - {FREE}:
                own = blocks == block
                found = (known[:, own].sum() + _DOUBT) / (np.sum(points[:, own] ** 2) + 1e-30)
                prior[own] = np.clip(found, _WEAK, _STRONG)
        points = np.array(
            [part.fit(point, prior) for part, point in zip(parts, points, strict=True)]
        )
    return points, prior

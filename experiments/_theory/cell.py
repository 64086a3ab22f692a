"""One point of the grid: its data, and the predictors that need no training."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from scipy import special

from experiments._study.problem import seed_key
from experiments._study.protocols import Row, expected_kl, score_oracle
from tsmix import apply_calibrator, fit_calibrator, theory

# The mixing set's C: about the size of a pair of classes, and less than the gap to the next.
MAX_DISTANCE = 2.0
SMOOTHING = 1e-4  # well within the 1/k that Definition 3.4 allows
TEST_POINTS = 8192
FITTED_PER_CLASS, MIN_FITTED = 20, 200
# The optimum's cost is per pair of classes, and all pairs are alike, so it is scored on a few.
OPTIMUM_PAIRS, OPTIMUM_POINTS = 4, 512
SIMPLICES = {1: 2_000, 2: 15_000, 3: 250_000}
_REGULARITY_POINTS = 32


@dataclasses.dataclass(frozen=True)
class Cell:
    per_class: int
    dim: int
    k: int
    alpha: float
    seed: int

    @property
    def keys(self) -> Row:
        return {"dim": self.dim, "k": self.k, "alpha": self.alpha, "seed": self.seed}

    def key(self, purpose: str) -> jax.Array:
        return seed_key(self.seed, f"{purpose} {self.dim} {self.k} {self.alpha}")

    def sample(self, purpose: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        return theory.sample_overlapping(
            self.key(purpose), count, num_classes=self.k, alpha=self.alpha, dim=self.dim
        )

    def posterior(self, points: np.ndarray) -> np.ndarray:
        return theory.overlapping_posterior(points, num_classes=self.k, alpha=self.alpha)

    @functools.cached_property
    def train(self) -> tuple[np.ndarray, np.ndarray]:
        return self.sample("train", self.k * self.per_class)

    @functools.cached_property
    def test(self) -> tuple[np.ndarray, np.ndarray]:
        """Points, and the posterior there."""
        points, _ = self.sample("test", TEST_POINTS)
        return points, self.posterior(points).astype(np.float32)

    @functools.cached_property
    def interpolator(self) -> Callable[[np.ndarray], np.ndarray]:
        return theory.nearest_neighbor_interpolator(*self.train, num_classes=self.k)

    @functools.cached_property
    def optimum(self) -> tuple[np.ndarray, theory.MixupOptimum]:
        """Points, and the Mixup optimum there."""
        count = OPTIMUM_POINTS * -(-self.k // (2 * OPTIMUM_PAIRS))
        points, labels = self.sample("optimum points", count)
        pairs = np.random.default_rng(self.seed).permutation(-(-self.k // 2))[:OPTIMUM_PAIRS]
        points = points[np.isin(labels // 2, pairs)]
        return points, theory.mixup_optimum(
            *self.train,
            points,
            num_classes=self.k,
            max_distance=MAX_DISTANCE,
            smoothing=SMOOTHING,
            key=self.key("simplices"),
            num_samples=SIMPLICES[self.dim],
        )


def untrained_rows(cell: Cell) -> list[Row]:
    points, posterior = cell.test
    erm = oracle_row(cell.interpolator(points), posterior) | {"regular": _regular(cell)}
    entropy = np.log(np.count_nonzero(posterior, axis=1)).mean()  # of a posterior that is even

    points, optimum = cell.optimum
    errors = optimum.error[optimum.reached]
    mixup = {
        "kl": float(special.rel_entr(cell.posterior(points), optimum.probs).sum(axis=1).mean()),
        "reached": float(optimum.reached.mean()),
        "sampling_error": float(np.median(errors)) if errors.size else None,
    }
    return [
        {"method": "erm_oracle"} | erm,
        {"method": "mixup_optimum"} | mixup,
        {"method": "uniform", "kl": math.log(cell.k) - float(entropy)},
    ]


def calibrated_rows(cell: Cell) -> list[Row]:
    """Unlike the oracle temperature, the map sees only labels, of points of its own."""
    points, labels = cell.sample("calibration", max(FITTED_PER_CLASS * cell.k, MIN_FITTED))
    calibrator = fit_calibrator(cell.interpolator(points), labels, method="overlap")
    points, posterior = cell.test
    logits = np.asarray(apply_calibrator(calibrator, cell.interpolator(points)))
    return [{"method": "erm_overlap", "kl": expected_kl(logits, posterior)}]


def oracle_row(logits: np.ndarray, posterior: np.ndarray) -> Row:
    return {key.removeprefix("oracle_"): v for key, v in score_oracle(logits, posterior).items()}


def _regular(cell: Cell) -> float:
    """Definition 3.2, with the radius of Theorem 4.5: a ball of volume k / 2N."""
    unit_ball = math.pi ** (cell.dim / 2) / math.gamma(cell.dim / 2 + 1)
    inputs, labels = (part[:_REGULARITY_POINTS] for part in cell.train)
    return theory.estimate_regularity(
        cell.key("regularity"),
        cell.interpolator,
        inputs,
        labels,
        radius=(2 * cell.per_class * unit_ball) ** (-1 / cell.dim),
        density=lambda x, y: cell.posterior(x)[np.arange(len(x)), y] > 0,
        num_samples=100,
    ).share

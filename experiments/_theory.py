"""Measures each point of the theory's grid: predictors that need no training, and trained MLPs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special

from experiments._study import folder
from experiments._study.problems import seed_key
from experiments._study.protocols import INTERPOLATES, Row, expected_kl, oracle_row
from experiments._study.recipes import adam
from experiments._theory_report import (
    FITTED_PER_CLASS,
    MIN_FITTED,
    MIN_FOR_SETS,
    SETS_LEVEL,
    SETS_PER_CLASS,
    theory_outputs,
)
from tsmix import apply_calibrator, decide, fit_calibrator, models, theory, training
from tsmix._src.console.command import note
from tsmix._src.console.progress import meter

# The mixing set's C: about the size of a pair of classes, and less than the gap to the next.
MAX_DISTANCE = 2.0
SMOOTHING = 1e-4  # well within the 1/k that Definition 3.4 allows
TEST_POINTS = 8192
# The optimum's cost is per pair of classes, and all pairs are alike, so it is scored on a few.
OPTIMUM_PAIRS, OPTIMUM_POINTS = 4, 512
SIMPLICES = {1: 2_000, 2: 15_000, 3: 250_000}
_REGULARITY_POINTS = 32
FREQUENCIES = 128
WIDTHS = (128, 128)
BATCH = 256
LEARNING_RATE = 3e-3
STEPS, ERM_MAX_STEPS = 1000, 5000
_TUPLES = 2**14
_WORKERS = 2  # a cell is mostly NumPy, which keeps one core busy
_TRAINED, _SETS = "erm_trained", "sets_auto"
_TRAINING_COST = 8  # for the time left, where the other parts of a cell cost 1


def run_theory_study(out: Path, grid: dict[str, Any]) -> None:
    config = {"experiment": "theory", **grid, "test_size": TEST_POINTS}
    with folder.opened(out, config, "seeds") as saved:
        config["seeds"] = max(grid["seeds"], saved["config"]["seeds"])
        rows = saved["rows"]
        lacking = _lacking(grid, rows)
        pending = {place: parts for place, parts in lacking.items() if parts}
        note(
            f"{len(pending)} data sets to go, {len(lacking) - len(pending)} finished; networks are "
            f"trained on {sum(_TRAINED in parts for parts in pending.values())}.\nOutput: {out}"
        )
        pool = ThreadPoolExecutor(_WORKERS)
        try:
            with meter(sum(map(_cost, pending.values()))) as progress:
                made = pool.map(lambda x: _rows(Cell(grid["per_class"], *x), pending[x]), pending)
                for new, parts in zip(made, pending.values(), strict=True):
                    rows += new
                    folder.write_results(out, folder.new_results(config, rows))
                    title = "{dim}-d, k = {k}, α = {alpha}, seed {seed}".format(**new[0])
                    progress.advance(title, _cost(parts))
        finally:
            pool.shutdown(cancel_futures=True)
        outputs = theory_outputs({"config": config, "rows": rows})
        outputs.write(out)
    outputs.show(out)


def _lacking(grid: dict[str, Any], rows: list[Row]) -> dict[tuple, list[str]]:
    """The parts that are still to do at each dimension, k, α and seed."""
    done = {(row["dim"], row["k"], row["alpha"], row["seed"], row["method"]) for row in rows}
    lacking = {}
    for place in itertools.product(grid["dims"], grid["k"], grid["alpha"], range(grid["seeds"])):
        dim, k, alpha, _ = place
        is_first = alpha == grid["alpha"][0]
        is_wanted = {_TRAINED: k in grid["trained_k"] and is_first}
        is_wanted[_SETS] = dim == grid["dims"][0] and is_first
        wanted = [part for part in _PARTS if is_wanted.get(part, True)]
        lacking[place] = [part for part in wanted if (*place, part) not in done]
    return lacking


def _cost(parts: list[str]) -> int:
    return sum(_TRAINING_COST if part == _TRAINED else 1 for part in parts)


@dataclasses.dataclass(frozen=True)
class Cell:
    """One point of the grid, and its data."""

    per_class: int
    dim: int
    k: int
    alpha: float
    seed: int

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


def _rows(cell: Cell, parts: list[str]) -> list[Row]:
    keys = {"dim": cell.dim, "k": cell.k, "alpha": cell.alpha, "seed": cell.seed}
    return [keys | row for part in parts for row in _PARTS[part](cell)]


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


def set_rows(cell: Cell) -> list[Row]:
    """The same theorem in classes: a temperature cannot tell the partner from the rest."""
    points, labels = cell.sample("sets", max(SETS_PER_CLASS * cell.k, MIN_FOR_SETS))
    logits, (points, posterior) = cell.interpolator(points), cell.test
    fresh, rows = cell.interpolator(points), []
    for method in ("temperature", "auto"):
        calibrator = fit_calibrator(logits, labels, method=method, coverage=SETS_LEVEL)
        sets = decide(calibrator, fresh).sets
        figures = {
            "kl": expected_kl(apply_calibrator(calibrator, fresh), posterior),
            "set_size": float(sets.sum(axis=1).mean()),
            "coverage": float((sets * posterior).sum(axis=1).mean()),
        }
        rows.append({"method": f"sets_{method}"} | figures)
    return rows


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


class FourierFeatures:
    """Sines and cosines of points, made as a batch is indexed.

    On raw coordinates an MLP cannot fit labels that alternate within a thousandth of a class's
    width, in classes that lie hundreds of widths apart.
    """

    def __init__(self, points: np.ndarray, frequencies: np.ndarray) -> None:
        self._points, self._frequencies = points, frequencies
        self.shape = len(points), 2 * frequencies.shape[1]

    def __getitem__(self, rows: Any) -> np.ndarray:
        turns = np.einsum("nd,df->nf", self._points[rows], self._frequencies)
        angles = (turns - np.rint(turns)).astype(np.float32) * np.float32(2 * np.pi)
        return np.hstack([np.sin(angles), np.cos(angles)])


class _Network:
    """An MLP on a cell's data, scored with the oracle temperature."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.steps = 0
        optimizer = adam(LEARNING_RATE)
        self._model = models.MLP(cell.k, WIDTHS)
        self._step = training.make_train_step(self._model, optimizer, num_classes=cell.k, d=0)
        # From one turn over all the data to one turn between neighbouring points, ten times over.
        lowest = 1 / np.ptp(cell.train[0])
        highest = 10 * cell.per_class ** (1 / cell.dim)
        directions = np.asarray(jax.random.normal(cell.key("features"), (cell.dim, FREQUENCIES)))
        self._frequencies = directions * np.geomspace(lowest / 2, highest, FREQUENCIES)
        features = FourierFeatures(cell.train[0], self._frequencies)
        self._state = training.init_state(cell.key("weights"), self._model, optimizer, features)

    def train(self, points: np.ndarray, targets: np.ndarray) -> None:
        """One more pass. With soft labels and full batches, both methods share one program."""
        features = FourierFeatures(points, self._frequencies)
        self.steps += len(points) // BATCH
        self._state = training.train(
            self.cell.key("order"),
            self._step,
            self._state,
            features,
            targets.astype(np.float32),
            epochs=self.steps * BATCH // len(points),
            batch_size=BATCH,
        )

    def logits(self, points: np.ndarray) -> np.ndarray:
        padded = np.resize(points, (max(len(points), BATCH), points.shape[1]))
        features = FourierFeatures(padded, self._frequencies)
        logits = training.predict(self._model, self._state.variables, features, batch_size=BATCH)
        return logits[: len(points)]

    def score(self) -> Row:
        points, posterior = self.cell.test
        logits = self.logits(points)
        unscaled = {"unscaled_kl": expected_kl(logits, posterior), "steps": self.steps}
        return oracle_row(logits, posterior) | unscaled


def trained_rows(cell: Cell) -> list[Row]:
    return [{"method": "erm_trained"} | _erm(cell), {"method": "mixup_trained"} | _mixup(cell)]


def _erm(cell: Cell) -> Row:
    inputs, labels = cell.train
    network = _Network(cell)
    rows = np.arange(STEPS * BATCH // 2) % len(labels)
    while True:
        network.train(inputs[rows], np.eye(cell.k)[labels[rows]])
        share = theory.check_erm_interpolator(network.logits(inputs), labels).share
        if network.steps >= STEPS and (share >= INTERPOLATES or network.steps >= ERM_MAX_STEPS):
            return network.score() | {"interpolated": share}


def _mixup(cell: Cell) -> Row:
    """Mixed on the host: float32 would blur the points."""
    inputs, labels = cell.train
    tuples = theory.sample_mixing_set(
        cell.key("tuples"), inputs, _TUPLES, d=cell.dim, max_distance=MAX_DISTANCE
    )
    tuples = np.resize(tuples, (STEPS * BATCH, cell.dim + 1))
    weights = np.random.default_rng(cell.seed).dirichlet(np.ones(cell.dim + 1), len(tuples))
    targets = np.zeros((len(tuples), cell.k), np.float32)
    np.add.at(targets, (np.arange(len(tuples))[:, None], labels[tuples]), weights)
    network = _Network(cell)
    network.train(np.einsum("mj,mjd->md", weights, inputs[tuples]), targets)

    points, optimum = cell.optimum
    deviations = np.abs(special.softmax(network.logits(points), axis=1) - optimum.probs).max(axis=1)
    close = (deviations <= 1 / cell.k)[optimum.reached]
    return network.score() | {"interpolated": float(close.mean()) if close.size else None}


# The parts of a cell, by a method that each gives a row for.
_PARTS = {
    "erm_oracle": untrained_rows,
    "erm_overlap": calibrated_rows,
    _SETS: set_rows,
    _TRAINED: trained_rows,
}

"""MLPs trained by ERM and by d-Mixup on a cell's data, each with the oracle temperature."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy import special

from experiments._study.protocols import INTERPOLATES, Row, expected_kl
from experiments._study.recipes import adam
from experiments._theory.cell import MAX_DISTANCE, Cell, oracle_row
from tsmix import models, theory, training

FREQUENCIES, WIDTHS, BATCH, LEARNING_RATE = 128, (128, 128), 256, 3e-3
STEPS, ERM_MAX_STEPS = 1000, 5000
_TUPLES = 2**14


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


@dataclasses.dataclass
class _Network:
    cell: Cell
    steps: int = 0

    def __post_init__(self) -> None:
        cell, optimizer = self.cell, adam(LEARNING_RATE)
        self._model = models.MLP(cell.k, WIDTHS)
        self._step = training.make_train_step(self._model, optimizer, num_classes=cell.k, d=0)
        # From one turn over all the data to one turn between neighbouring points, ten times over.
        lowest, highest = 1 / np.ptp(cell.train[0]), 10 * cell.per_class ** (1 / cell.dim)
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
    network, rows = _Network(cell), np.arange(STEPS * BATCH // 2) % len(labels)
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

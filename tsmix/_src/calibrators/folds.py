"""Cross-validation of methods, and of chains of them, on the host."""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from tsmix._src.core.numpy_arrays import row_blocks
from tsmix._src.calibrators import kernels, tempering
from tsmix._src.calibrators.labels import are_counts
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.record import Chain, Fit, Settings
from tsmix._src.checks.examples import Examples

FOLDS = 5
Made = TypeVar("Made")


class CrossValidation:
    """Valid rows, dealt into folds. Each fit is made once, whichever thread asks for it.

    A fold is left out by its weights, so that all fits of a method share one compiled program.
    """

    def __init__(self, rows: Examples, settings: Settings, held: np.ndarray) -> None:
        """`held` is `[folds, N]`: the weight that each fold takes of each row."""
        self.rows, self.settings, self.held = rows, settings, held
        self._made: dict[tuple, Any] = {}
        self._locks: dict[tuple, threading.Lock] = {}

    def weights(self, without: int | None) -> np.ndarray:
        weights = np.asarray(self.rows.weights)
        return weights if without is None else (weights - self.held[without]).astype(weights.dtype)

    def held_rows(self, fold: int) -> np.ndarray:
        """The fold's rows, then others up to one length for all folds, which saves compiling."""
        count = self.held.shape[1]
        usual = count // FOLDS + 2 * math.isqrt(count)  # so that other rows as many share it too
        length = max(np.count_nonzero(self.held, axis=1).max(), usual)
        return np.argsort(self.held[fold] == 0, kind="stable")[:length]

    def fits(self, chain: Chain, without: int | None) -> tuple[Fit, ...]:
        """Each method's fit, to all the rows or without one fold."""
        if not chain:
            return ()
        last = self.once(("fit", chain, without), lambda: self._fit_last(chain, without))
        return (*self.fits(chain[:-1], without), last)

    def predict(self, chain: Chain, without: int | None, logits: Any) -> jax.Array:
        for name, (params, _) in zip(chain, self.fits(chain, without), strict=True):
            method = find_method(name)
            # A blend's members are compiled already, and each fold may blend other ones.
            if method.blend:
                logits = method.apply(kernels.JAX, params, logits)
            else:
                logits = kernels.apply(method, params, logits)
        return logits

    def once(self, key: tuple, make: Callable[[], Made]) -> Made:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
        return self._made[key]

    def _fit_last(self, chain: Chain, without: int | None) -> Fit:
        method = find_method(chain[-1])
        if method.from_folds is not None:
            return method.from_folds(self, without)
        logits = self.predict(chain[:-1], without, self.rows.scores)
        rows = dataclasses.replace(self.rows, scores=logits, weights=self.weights(without))
        if method.needs_support:
            rows, _ = tempering.without_impossible(rows, self.settings)
        return jax.block_until_ready(kernels.fit(method, rows, self.settings))


def deal(rows: Examples, seed: int = 0) -> np.ndarray:
    """Random folds that depend neither on the rows' order nor on whether repeats are merged.

    They are not stratified: a class that is rarer in a fold would then be commoner in the rest.
    """
    weights = np.asarray(rows.weights, np.float64)
    counted = are_counts(weights) and weights.sum() < 2**53
    units = weights if counted else np.sign(weights)
    kept = np.flatnonzero(units)
    keys = fingerprints(rows.scores, rows.labels)[kept]
    kept, (_, kind) = kept[np.argsort(keys)], np.unique(np.sort(keys), return_inverse=True)
    # Lay the units out in a line, kind by kind, and cut each kind's stretch into the folds.
    totals = np.bincount(kind, units[kept]).astype(np.int64)
    cuts = np.random.default_rng(seed).multinomial(totals, [1 / FOLDS] * FOLDS).cumsum()
    starts = units[kept].cumsum() - units[kept]
    reached = np.clip(cuts.reshape(-1, FOLDS)[kind].T - starts, 0, units[kept])
    held = np.zeros((FOLDS, len(weights)))
    held[:, kept] = np.diff(reached, axis=0, prepend=0) * (weights[kept] / units[kept])
    return held


def fingerprints(logits: Any, labels: Any = None) -> np.ndarray:
    """A number for each row, which only rows of the same probabilities and label share."""
    logits, size = np.asarray(logits), logits.shape[1]
    of_gap, of_label = np.random.default_rng(0).random((2, size))
    keys = np.empty(len(logits))
    for rows in row_blocks(logits):
        block = logits[rows].astype(np.float64)
        gaps = np.minimum(block.max(1, keepdims=True) - block, 1e40)
        keys[rows] = np.sum(np.log1p(gaps) * of_gap, axis=1)
    if labels is None:
        return keys
    truth = np.asarray(labels)
    return keys + (of_label[truth] if truth.ndim == 1 else np.sum(truth * of_label, axis=1))

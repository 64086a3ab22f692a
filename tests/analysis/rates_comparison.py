"""Our estimates of the class rates beside QuaPy's EM, on real predictions.

`python -m tests.analysis.rates_comparison FILE...` prints the table in docs/monitoring.md.
It needs QuaPy.
"""

import collections
import contextlib
import io
import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

import tsmix
from tests.support import reference

SIZES, SPLITS, DRAWS, NEW_ROWS = (500, 2500), 3, 6, 1000
CALIBRATIONS = None, "ts", "bcts", "nbvs", "vs"


class Saved(ClassifierMixin, BaseEstimator):
    """A model whose inputs are its own logits. Exact zeros get tsmix's floor."""

    def fit(self, logits, labels):
        self.classes_ = np.arange(logits.shape[1])
        return self

    def predict_proba(self, logits):
        probs = reference.softmax(logits)
        probs = np.where((probs == 0).any(1, keepdims=True), probs.clip(1e-6), probs)
        return probs / probs.sum(1, keepdims=True)


def estimators(logits, labels):
    from quapy.method.aggregative import EMQ

    calibrator = tsmix.fit_calibrator(logits, labels)
    found = {"tsmix": lambda new: list(tsmix.monitor(calibrator, new)["rates"].values())}
    model = Saved().fit(logits, labels)
    for name in CALIBRATIONS:
        for exact in (True, False):
            peer = EMQ(model, False, (logits, labels), exact, name, on_calib_error="backup")
            with contextlib.suppress(ValueError, AssertionError):  # a class has no row
                found[f"{name}, {'labels' if exact else 'forecasts'}"] = peer.fit(
                    logits, labels
                ).predict
    return found


def errors(logits, labels, size):
    """By estimator, the mean share of the rows that its rates put in the wrong class."""
    found, classes = collections.defaultdict(list), logits.shape[1]
    for seed in range(SPLITS):
        random = np.random.default_rng(seed)
        known, pool = np.split(random.permutation(len(labels)), [size])
        fitted = estimators(logits[known], labels[known])
        for _ in range(DRAWS):
            rates, counts = (
                random.dirichlet([0.5] * classes),
                np.bincount(labels[pool], None, classes),
            )
            chances = (rates / counts.clip(1))[labels[pool]]
            new = random.choice(pool, NEW_ROWS, p=chances / chances.sum())
            truth = np.bincount(labels[new], None, classes) / NEW_ROWS
            for name, estimate in fitted.items():
                found[name].append(np.abs(estimate(logits[new]) - truth).sum() / 2)
    return {name: np.mean(x) for name, x in found.items() if len(x) == SPLITS * DRAWS}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cells = {}
    for path in map(Path, sys.argv[1:]):
        data = tsmix.load_predictions(path)
        for size in sorted({min(size, len(data["labels"]) // 2) for size in SIZES}):
            with contextlib.redirect_stdout(io.StringIO()):
                cells[path.stem, size] = errors(data["logits"], data["labels"], size)
            print(path.stem, size, cells[path.stem, size], file=sys.stderr, flush=True)
    ours = np.array([cell.pop("tsmix") for cell in cells.values()])
    peers = {
        name: np.array([cell.get(name, np.nan) for cell in cells.values()])
        for name in next(iter(cells.values()))
    }
    peers["the best of each cell"] = np.nanmin(list(peers.values()), axis=0)
    print(f"Ours has a mean error of {ours.mean():.2%}, over {len(ours)} cells.")
    for name, found in peers.items():
        print(
            f"| {name} | {np.nanmean(found):.2%} | {np.sum(ours < found)} of {np.sum(found >= 0)} |"
        )

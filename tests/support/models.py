"""Predictions whose right calibrator is known."""

from types import SimpleNamespace

import numpy as np
from scipy import special

import tsmix
from tests.support import reference
from tsmix._src.metrics.table import KEYS

ROWS, CLASSES = 1500, 4


def simulate(seed, *, temperature=1.0, bias=0.0, signal=2.0, rows=ROWS):
    """The labels follow the softmax of `logits / temperature + bias`."""
    random = np.random.default_rng(seed)
    truth = random.normal(size=(rows, CLASSES))
    labels = np.argmax(signal * truth + random.gumbel(size=truth.shape), axis=1)
    return np.float32(temperature * (2 * truth - np.multiply(bias, [1, 0, 0, -1]))), labels


def measure(rows, num_bins, *, mode="top_label", seed=0):
    """What `tsmix evaluate` finds in a file of these `Predictions`."""
    found = tsmix.audit(rows, num_bins=num_bins, mode=mode, seed=seed)
    return SimpleNamespace(metrics={x: found[x] for x in KEYS}, intervals=found["intervals"])


def rare_event(seed, *, shift=2.5, rows=ROWS):
    """An event with a rate of about 3%, whose log-odds are too high by `shift`."""
    random = np.random.default_rng(seed)
    truth = random.normal(-4.5, 1.5, rows)
    labels = np.int32(random.random(rows) < special.expit(truth))
    return np.float32(np.c_[np.zeros(rows), truth + shift]), labels


def tags(seed, *, slopes=1.0, biases=0.0, rows=ROWS, labels=6):
    """Log-odds of labels from very rare to common; outcomes; and their true probabilities."""
    random = np.random.default_rng(seed)
    truth = np.linspace(-8, 0, labels) + 1.5 * random.normal(size=(rows, labels))
    outcomes = np.int32(random.random(truth.shape) < special.expit(truth))
    return np.float32((truth - biases) / slopes), outcomes, special.expit(truth)


def near_copies(seed, cases=200, copies=5, classes=10):
    """Rows that a temperature of 2 calibrates, each case's with one label and nearly one logit."""
    logits, labels = reference.predictions(seed, rows=cases, classes=classes)
    ids = np.repeat(np.arange(cases), copies)
    noise = 0.05 * np.random.default_rng(seed).normal(size=(len(ids), classes))
    return np.float32(logits[ids] + noise), labels[ids], ids


def tree_table(rows=20_000):
    """Each of a tree's eight scores with each label, how often it had it, and the true rates."""
    random, said = np.random.default_rng(0), np.linspace(0.05, 0.9, 8)
    truth = np.array([0.02, 0.1, 0.1, 0.3, 0.6, 0.6, 0.7, 0.98])
    leaves = random.integers(0, 8, rows)
    counts = np.bincount(2 * leaves + (random.random(rows) < truth[leaves]))
    return np.log(np.c_[1 - said, said]).repeat(2, axis=0), np.tile([0, 1], 8), counts, truth

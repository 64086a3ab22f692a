"""Predictions whose right calibrator is known."""

from types import SimpleNamespace

import numpy as np
from scipy import special

import tsmix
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

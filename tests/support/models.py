"""Predictions whose right calibrator is known."""

import numpy as np

from tsmix._src.io.predictions.contents import PredictionFile

ROWS, CLASSES = 1500, 4


def simulate(seed, *, temperature=1.0, bias=0.0, signal=2.0, rows=ROWS):
    """The labels follow the softmax of `logits / temperature + bias`."""
    random = np.random.default_rng(seed)
    truth = random.normal(size=(rows, CLASSES))
    labels = np.argmax(signal * truth + random.gumbel(size=truth.shape), axis=1)
    return np.float32(temperature * (2 * truth - np.multiply(bias, [1, 0, 0, -1]))), labels


def as_file(kind, scores, labels, weights=None):
    """What the reader would make of these arrays."""
    kept = np.ones(len(scores), bool)
    return PredictionFile(kind, scores, labels, None, False, [], kept, {}, "", weights)

"""Predictions whose right calibrator is known."""

import numpy as np

ROWS, CLASSES = 1500, 4


def simulate(seed, *, temperature=1.0, bias=0.0, signal=2.0, rows=ROWS):
    """The labels follow the softmax of `logits / temperature + bias`."""
    random = np.random.default_rng(seed)
    truth = random.normal(size=(rows, CLASSES))
    labels = np.argmax(signal * truth + random.gumbel(size=truth.shape), axis=1)
    return np.float32(temperature * (2 * truth - np.multiply(bias, [1, 0, 0, -1]))), labels

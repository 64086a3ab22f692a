"""Rows whose truth is known, and which one model's logits tell only in part."""

import numpy as np
from scipy import special

SITES = np.array(["north", "south", "=west"])
NAMES = ["cat", "dog", "eel"]
_DIRECTIONS = np.random.default_rng(0).normal(size=(6, 3)) * 0.6
_BIASES = np.array([[1.0, 0, -1], [-1, 1, 0], [0, 0, 0]])


def draw(seed, count):
    """The truth sums two members, a line of the features and a bias for each site."""
    random = np.random.default_rng(seed)
    members, features = random.normal(size=(2, count, 3)), random.normal(size=(count, 6))
    site = random.integers(3, size=count)
    truth = 1.5 * members[0] + 0.5 * members[1] + features @ _DIRECTIONS + _BIASES[site]
    return {
        "members": np.float32(3 * members),
        "features": np.float32(features),
        "groups": SITES[site],
        "site": site,
        "labels": np.argmax(truth + random.gumbel(size=truth.shape), axis=1),
        "truth": truth,
    }


def nll(logits, labels):
    log_probs = special.log_softmax(np.asarray(logits, float), axis=1)
    return -log_probs[np.arange(len(labels)), labels].mean()

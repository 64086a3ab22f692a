"""What the calibrators' tests share."""

import functools

import jax
import numpy as np
import pytest

import tsmix
from tests.support import reference

every_method = pytest.mark.parametrize("method", tsmix.CALIBRATORS)


def biased(seed):
    logits, labels = reference.predictions(seed, temperature=1.3)
    return logits + np.float32([1.5, 0, -1, 0]), labels


@functools.cache
def fitted(method):
    return tsmix.fit_calibrator(*biased(0), method=method)


def calibrated(calibrator, logits):
    return reference.softmax(tsmix.apply_calibrator(calibrator, logits))


def fresh_nll(method, logits, labels, rows):
    calibrator = tsmix.fit_calibrator(logits[:rows], labels[:rows], method=method)
    assert calibrator.converged
    return reference.nll(tsmix.apply_calibrator(calibrator, logits[rows:]), labels[rows:])


@functools.cache
def intervals(classes, rows, seed=0):
    """An interpolator's logits on the paper's intervals at α = 0.25, labels, and the posterior."""
    options = {"num_classes": classes, "alpha": 0.25}
    keys = jax.random.split(jax.random.key(seed))
    train = tsmix.theory.sample_overlapping(keys[0], 100 * classes, **options)
    points, labels = tsmix.theory.sample_overlapping(keys[1], rows, **options)
    logits = tsmix.theory.nearest_neighbor_interpolator(*train, num_classes=classes)(points)
    return (
        np.float32(logits),
        np.int32(labels),
        tsmix.theory.overlapping_posterior(points, **options),
    )

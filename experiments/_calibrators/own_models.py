"""Labelled logits for a comparison that is given no files."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from experiments._study.recipes import adam
from tsmix import models, theory, training

Labelled = dict[str, Any]  # logits, labels and perhaps weights
_ROWS, _TRAINING_ROWS = 10_000, 7_500


def intervals(classes: int, seed: int) -> Labelled:
    """The paper's intervals at α = 0.25, under an interpolator of 100 points a class."""
    train, (points, labels) = (
        theory.sample_overlapping(key, count, num_classes=classes, alpha=0.25)
        for key, count in zip(
            jax.random.split(jax.random.key(seed)), (100 * classes, _ROWS), strict=True
        )
    )
    logits = theory.nearest_neighbor_interpolator(*train, num_classes=classes)(points)
    return {"logits": np.asarray(logits, np.float32), "labels": labels}


def blobs(classes: int, swapped: float, d: int, seed: int) -> Labelled:
    """An MLP on unit Gaussians in 128 dimensions, where a share of labels goes to a partner."""
    random, count = np.random.default_rng(seed), _TRAINING_ROWS + _ROWS
    centres, blob = 0.6 * random.normal(size=(classes, 128)), random.integers(classes, size=count)
    inputs = (centres[blob] + random.normal(size=(count, 128))).astype(np.float32)
    labels = np.where(random.random(count) < swapped, blob ^ 1, blob)

    model, optimizer, key = models.MLP(classes, (512,)), adam(1e-3), jax.random.key(seed)
    state = training.train(
        key,
        training.make_train_step(model, optimizer, num_classes=classes, d=d),
        training.init_state(key, model, optimizer, inputs),
        inputs[:_TRAINING_ROWS],
        labels[:_TRAINING_ROWS],
        epochs=40,
        batch_size=125,
    )
    logits = training.predict(model, state.variables, inputs[_TRAINING_ROWS:])
    return {"logits": logits, "labels": labels[_TRAINING_ROWS:]}


def exact(classes: int, seed: int) -> Labelled:
    """A model that a temperature of 2 calibrates exactly, so that nothing can beat one."""
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(_ROWS, classes)).astype(np.float32)
    labels = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    return {"logits": 2 * logits, "labels": labels}


OWN_MODELS: dict[str, Callable[[int], Labelled]] = {
    "intervals, 100 classes": functools.partial(intervals, 100),
    "ERM MLP, 100 paired classes": functools.partial(blobs, 100, 0.25, 0),
    "Mixup MLP, 100 paired classes": functools.partial(blobs, 100, 0.25, 1),
    "exact temperature, 100 classes": functools.partial(exact, 100),
}

"""Trains and scores one model."""

import dataclasses
import functools
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from experiments._study import folder, protocols
from experiments._study.methods import Method
from experiments._study.options import MODELS, Training
from tsmix import models, training

# The published code scores in batches of 500, and its batch norm makes that size matter.
_SCORING_BATCH = 500


@dataclasses.dataclass(frozen=True)
class Problem:
    """The data of one seed. Each split is `(inputs, labels)`."""

    train: tuple[Any, np.ndarray]
    calibration: tuple[Any, np.ndarray]
    test: tuple[Any, np.ndarray]
    num_classes: int
    posterior_logits: np.ndarray | None = None  # of the test inputs, where known


def seed_key(seed: int, purpose: str) -> jax.Array:
    """A key of its own for each use of a seed, whatever else runs beside it."""
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(purpose.encode()))


def build_model(name: str, num_classes: int) -> nn.Module:
    kind, attributes = MODELS[name]
    return getattr(models, kind)(num_classes, **attributes)


@functools.cache  # one object, so that runs share their compiled step
def adam(learning_rate: float) -> optax.GradientTransformation:
    return optax.adam(learning_rate)


def start_training(
    settings: Training, method: Method, problem: Problem, key: jax.Array
) -> tuple[nn.Module, Any, training.TrainState]:
    """The model, its step and its first state."""
    model = build_model(settings.model, problem.num_classes)
    optimizer = adam(settings.learning_rate)
    step = training.make_train_step(
        model,
        optimizer,
        num_classes=problem.num_classes,
        d=method.d,
        alpha=settings.alpha,
        regmixup=method.regmixup,
    )
    return model, step, training.init_state(key, model, optimizer, problem.train[0])


def run(
    path: Path,
    settings: Training,
    method: Method,
    seed: int,
    problem: Problem,
    on_progress: Callable[[training.Progress], None],
) -> dict[str, Any]:
    """Goes on from the checkpoint in `path`, if any. Saves weights and predictions there."""
    started = time.monotonic()
    init_key, train_key = jax.random.split(seed_key(seed, method.name))
    model, step, state = start_training(settings, method, problem, init_key)
    variables = training.train(
        train_key,
        step,
        state,
        *problem.train,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        checkpoint_dir=path / "checkpoints",
        on_progress=on_progress,
    ).variables
    del state
    variables = training.reestimate_batch_stats(
        model, variables, problem.train[0], batch_size=_SCORING_BATCH
    )
    shutil.rmtree(path / "weights", ignore_errors=True)  # of a run that stopped while scoring
    training.save_variables(path / "weights", variables)

    def predict(inputs: Any, protocol: str) -> np.ndarray:
        logits = training.predict(
            model, variables, inputs, batch_size=_SCORING_BATCH, use_batch_stats=protocol == "paper"
        )
        if not np.isfinite(logits).all():
            raise training.DivergenceError("the logits are not finite; lower the learning rate")
        return logits

    rows = []
    fit = _training_fit(predict(problem.train[0], "standard"), problem.train[1])
    for protocol in protocols.PROTOCOLS:
        splits = {"calibration": problem.calibration, "test": problem.test}
        scored = {name: (predict(x, protocol), labels) for name, (x, labels) in splits.items()}
        for name, predictions in scored.items():
            folder.save_predictions(path, name, protocol, *predictions)
        scores = protocols.score_model(
            protocol, **scored, posterior_logits=problem.posterior_logits
        )
        rows += [row | fit for row in scores]
    return {"seconds": round(time.monotonic() - started, 1), "rows": rows}


def _training_fit(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Whether the model interpolates, and the figures of the paper's Table 1."""
    second, first = np.sort(logits, axis=1)[:, -2:].mean(axis=0, dtype=np.float64)
    return {
        "train_accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "train_max_logit": float(first),
        "train_second_logit": float(second),
    }

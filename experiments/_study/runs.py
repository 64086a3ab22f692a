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
from tsmix.storage import read_json, write_json

# The published code scores in batches of 500, and its batch norm makes that size matter.
_SCORING_BATCH = 500

# A model, its variables with fresh batch statistics, and how it fits its training data.
Trained = tuple[nn.Module, dict[str, Any], dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The data of one seed. Each split is `(inputs, labels)`."""

    train: tuple[Any, np.ndarray]
    calibration: tuple[Any, np.ndarray]
    test: tuple[Any, np.ndarray]
    num_classes: int
    posterior_logits: np.ndarray | None = None  # of the test inputs, where known
    # Each version of the calibration labels, where there is more than one.
    calibration_labels: dict[str, np.ndarray] | None = None


def seed_key(seed: int, purpose: str) -> jax.Array:
    """A key of its own for each use of a seed, whatever else runs beside it."""
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(purpose.encode()))


def build_model(name: str, num_classes: int, precision: str) -> nn.Module:
    kind, attributes = MODELS[name]
    return getattr(models, kind)(num_classes, dtype=precision, **attributes)


@functools.cache  # one object, so that runs share their compiled step
def adam(learning_rate: float) -> optax.GradientTransformation:
    return optax.adam(learning_rate)


def time_step(settings: Training, method: Method, problem: Problem) -> float:
    """The seconds of one step, on a model that is then thrown away."""
    key = jax.random.key(0)
    _, step, state = _start(settings, method, problem, key)
    batch = tuple(part[: settings.batch_size] for part in problem.train)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch, key))
        times.append(time.perf_counter() - started)
    return min(times)


def score(path: Path, trained: Trained, problem: Problem) -> list[protocols.Row]:
    """Saves the weights and the predictions in `path`."""
    model, variables, fit = trained
    for leftover in path.glob("weights*"):  # of a run that stopped while scoring
        shutil.rmtree(leftover)
    training.save_variables(path / "weights", variables)

    rows = []
    for protocol in protocols.PROTOCOLS:
        calibration, test = (
            (_predict(model, variables, inputs, protocol), labels)
            for inputs, labels in (problem.calibration, problem.test)
        )
        folder.save_predictions(path, "calibration", protocol, *calibration)
        folder.save_predictions(path, "test", protocol, *test)
        plain, scaled = protocols.score_model(protocol, calibration, test, problem.posterior_logits)
        if problem.calibration_labels:
            scaled["by_calibration_labels"] = {
                name: protocols.score_briefly(protocol, (calibration[0], labels), test)
                for name, labels in problem.calibration_labels.items()
            }
        rows += [plain | fit, scaled | fit]
    return rows


def _start(
    settings: Training, method: Method, problem: Problem, key: jax.Array
) -> tuple[nn.Module, Any, training.TrainState]:
    """The model, its step and its first state."""
    model = build_model(settings.model, problem.num_classes, settings.precision)
    optimizer = adam(settings.learning_rate)
    step = training.make_train_step(
        model,
        optimizer,
        num_classes=problem.num_classes,
        d=method.d,
        alpha=settings.alpha,
        regmixup=method.regmixup,
        devices=jax.devices(),
    )
    return model, step, training.init_state(key, model, optimizer, problem.train[0])


def train(
    checkpoints: Path,
    checkpoint_seconds: float,
    settings: Training,
    method: Method,
    seed: int,
    problem: Problem,
    on_progress: Callable[[training.Progress], None],
) -> Trained:
    """Goes on from what `checkpoints` holds. Only the leader's statistics are fresh."""
    init_key, train_key = jax.random.split(seed_key(seed, method.name))
    model, step, state = _start(settings, method, problem, init_key)
    (inputs, labels), variables = problem.train, state.variables
    limit = settings.epochs if method.d else settings.erm_max_epochs
    team, plan = training.Team(jax.devices()), checkpoints / "plan.json"

    def planned_epochs() -> int:
        saved = plan.exists() and read_json(plan, newest=folder.FORMAT, what="a training plan")
        return saved["epochs"] if saved else settings.epochs

    def measure_and_plan() -> dict[str, float]:
        nonlocal variables
        variables = training.reestimate_batch_stats(
            model, state.variables, inputs, batch_size=_SCORING_BATCH
        )
        fit = _training_fit(_predict(model, variables, inputs, "standard"), labels)
        if fit["train_accuracy"] < protocols.INTERPOLATES and epochs < limit:
            more = min(limit, epochs + max(1, settings.epochs // 4))
            write_json(plan, {"format": folder.FORMAT, "epochs": more})
        return fit

    epochs, fit = 0, {}
    while (planned := team.decide(planned_epochs)) > epochs:
        epochs = planned
        state = training.train(
            train_key,
            step,
            state,
            inputs,
            labels,
            epochs=epochs,
            batch_size=settings.batch_size,
            checkpoint_dir=checkpoints,
            checkpoint_seconds=checkpoint_seconds,
            on_progress=on_progress,
        )
        fit = team.decide(measure_and_plan)
    return model, variables, {"epochs": epochs} | fit


def _predict(model: nn.Module, variables: dict[str, Any], inputs: Any, protocol: str) -> np.ndarray:
    logits = training.predict(
        model, variables, inputs, batch_size=_SCORING_BATCH, use_batch_stats=protocol == "paper"
    )
    if not np.isfinite(logits).all():
        raise training.DivergenceError("the logits are not finite; lower the learning rate")
    return logits


def _training_fit(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Whether the model interpolates, and the figures of the paper's Table 1."""
    second, first = np.sort(logits, axis=1)[:, -2:].mean(axis=0, dtype=np.float64)
    return {
        "train_accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "train_max_logit": float(first),
        "train_second_logit": float(second),
    }

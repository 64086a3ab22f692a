"""One run: trains a model, follows it from epoch to epoch, and saves what it predicts."""

import dataclasses
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import serialization

import tsmix
from experiments._study import recipes
from experiments._study.folder import FORMAT, read_plan
from experiments._study.own_code import Fingerprints
from experiments._study.problems import Problem, seed_key
from experiments._study.protocols import INTERPOLATES
from experiments._study.settings import ERM, Method, Training
from tsmix import training
from tsmix.storage import replacing, write_json

# The published code scores in batches of 500, and its batch norm makes that size matter.
_SCORING_BATCH = 500
Point = dict[str, Any]  # of a curve: an epoch's figures


@dataclasses.dataclass
class Plan:
    """The epochs that a run has been given, its curve so far, and early stopping's best weights.

    It may be ahead of the newest checkpoint. A resumed run then takes the same steps again, and
    keeps what is recorded of them. Of several processes, all but the leader have an empty one.
    """

    checkpoints: Path
    epochs: int = 0
    curve: list[Point] = dataclasses.field(default_factory=list)
    code: Fingerprints = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, checkpoints: Path, epochs: int, code: Fingerprints) -> "Plan":
        saved = read_plan(checkpoints)
        if saved.get("code", {}) != code and not any(checkpoints.glob("step-*")):
            saved = {}  # of code that has been mended since
        plan = cls(checkpoints, saved.get("epochs", epochs), saved.get("curve", []), code)
        checkpoints.mkdir(exist_ok=True)
        plan.save()
        return plan

    def save(self) -> None:
        content = {"epochs": self.epochs, "curve": self.curve, "code": self.code}
        write_json(self.checkpoints / "plan.json", {"format": FORMAT} | content, indent=None)

    @property
    def best_epoch(self) -> int:
        return min(self.curve, key=lambda point: point["held_out_nll"])["epoch"]

    def save_best(self, variables: Any) -> None:
        """Call it before `save`. The best of the saved curve is kept until the next call."""
        kept = sorted(self.checkpoints.glob("best-*"), key=lambda path: int(path.stem[5:]))
        with replacing(self.checkpoints / f"best-{self.best_epoch}.msgpack") as file:
            content = {"format": FORMAT, "variables": jax.device_get(variables)}
            file.write(serialization.to_bytes(content))
        for old in [path for path in kept if int(path.stem[5:]) < self.best_epoch][:-1]:
            old.unlink()

    def load_best(self, like: Any) -> Any:
        content = (self.checkpoints / f"best-{self.best_epoch}.msgpack").read_bytes()
        return serialization.from_bytes({"variables": like}, content)["variables"]


@dataclasses.dataclass(frozen=True)
class Trained:
    model: nn.Module
    variables: dict[str, Any]  # with fresh batch statistics
    fit: dict[str, float]  # its epochs, and how it fits its training data


def time_step(settings: Training, method: Method, problem: Problem) -> float:
    """The seconds of one step, on a model that is then thrown away."""
    key = jax.random.key(0)
    _, step, state = _start(settings, method, problem, key)
    needed = max(settings.batch_size, 2 * settings.neighbors)
    inputs, labels = (part[:needed] for part in problem.train)
    rows = slice(settings.batch_size)
    batch = recipes.training_inputs(settings, method, inputs, labels)[rows], labels[rows]
    times = []
    for _ in range(4):
        started = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch, key))
        times.append(time.perf_counter() - started)
    return min(times)


def _start(
    settings: Training, method: Method, problem: Problem, key: jax.Array
) -> tuple[nn.Module, Any, training.TrainState]:
    """The model, its step and its first state."""
    model = recipes.build_model(settings.model, problem.num_classes, settings.precision)
    optimizer = recipes.build_optimizer(settings, len(problem.train[1]))
    step = recipes.build_step(settings, method, model, optimizer, problem.num_classes)
    return model, step, training.init_state(key, model, optimizer, problem.train[0])


def train(
    plan: Plan,
    checkpoint_seconds: float,
    settings: Training,
    method: Method,
    seed: int,
    problem: Problem,
    on_progress: Callable[[training.Progress], None],
    on_point: Callable[[Point], None],
) -> Trained:
    """Goes on from the plan's checkpoints. Only the leader's plan and statistics are fresh."""
    stops_early = method.family == "early-stopping"  # which is ERM's own run, cut short
    init_key, train_key = jax.random.split(seed_key(seed, (ERM if stops_early else method).name))
    model, step, state = _start(settings, method, problem, init_key)
    inputs = recipes.training_inputs(settings, method, *problem.train)
    team, trained = training.Team(jax.devices()), Trained(model, state.variables, {})

    def follow(at: training.Progress, variables: dict[str, Any]) -> bool:
        if not plan.curve or at.epoch > plan.curve[-1]["epoch"]:
            point = _point(at, model, variables, problem)
            plan.curve.append(point)
            if stops_early and plan.best_epoch == at.epoch:
                plan.save_best(variables)
            if stops_early and at.epoch - plan.best_epoch >= settings.patience:
                plan.epochs = at.epoch
            if method == ERM and settings.until_fit and point["train_accuracy"] >= INTERPOLATES:
                fit = _finished(model, variables, problem, at.epoch).fit
                plan.epochs = at.epoch if fit["train_accuracy"] >= INTERPOLATES else plan.epochs
            plan.save()
            on_point(point)
        return at.epoch >= plan.epochs

    def finish() -> None:
        nonlocal trained
        if stops_early:
            trained = _finished(model, plan.load_best(state.variables), problem, plan.best_epoch)
            return
        trained = _finished(model, state.variables, problem, epochs)
        unfit = method == ERM and trained.fit["train_accuracy"] < INTERPOLATES
        if unfit and epochs < settings.erm_max_epochs:
            plan.epochs = min(settings.erm_max_epochs, epochs + max(1, settings.epochs // 4))
            plan.save()

    epochs = 0
    while team.decide(lambda: plan.epochs) > epochs:
        state = training.train(
            train_key,
            step,
            state,
            inputs,
            problem.train[1],
            epochs=team.decide(lambda: plan.epochs),
            batch_size=settings.batch_size,
            checkpoint_dir=plan.checkpoints,
            checkpoint_seconds=checkpoint_seconds,
            on_progress=on_progress,
            on_epoch=lambda at, state: team.decide(lambda: follow(at, state.variables)),
            batch_stats="running",  # `_finished` measures them, in the protocol's batches
        )
        epochs = team.decide(lambda: plan.epochs)
        team.decide(finish)
    return trained


def save(path: Path, trained: Trained, problem: Problem, protocols: tuple[str, ...]) -> None:
    """The weights, and each protocol's predictions of the calibration and the test split."""
    for leftover in path.glob("weights*"):  # of a run that stopped while scoring
        shutil.rmtree(leftover)
    training.save_variables(path / "weights", trained.variables)
    for protocol in protocols:
        for split, (inputs, labels) in (
            ("calibration", problem.calibration),
            ("test", problem.test),
        ):
            logits = predict(trained.model, trained.variables, inputs, protocol)
            with replacing(path / f"{split}-{protocol}.npz") as file:
                np.savez(file, logits=logits, labels=labels, format=FORMAT)


def predict(model: nn.Module, variables: dict[str, Any], inputs: Any, protocol: str) -> np.ndarray:
    own_statistics = protocol == "paper" and "batch_stats" in variables
    logits = training.predict(
        model, variables, inputs, batch_size=_SCORING_BATCH, use_batch_stats=own_statistics
    )
    if not np.isfinite(logits).all():
        raise training.DivergenceError("the logits are not finite; lower the learning rate")
    return logits


def _point(
    at: training.Progress, model: nn.Module, variables: dict[str, Any], problem: Problem
) -> Point:
    """Each batch has its own statistics: stored ones fail after Mixup, and fresh ones are slow."""
    point = {"epoch": at.epoch, "loss": at.loss}
    sample = tuple(part[:_SCORING_BATCH] for part in problem.train)
    for name, (inputs, labels) in (("train", sample), ("held_out", problem.calibration)):
        logits = predict(model, variables, inputs, "paper")
        point[f"{name}_accuracy"] = float(np.mean(logits.argmax(axis=1) == labels))
    return point | {"held_out_nll": float(tsmix.negative_log_likelihood(logits, labels))}


def _finished(
    model: nn.Module, variables: dict[str, Any], problem: Problem, epochs: int
) -> Trained:
    """With whether the model interpolates, and the figures of the paper's Table 1."""
    inputs, labels = problem.train
    if "batch_stats" in variables:
        variables = training.reestimate_batch_stats(
            model, variables, inputs, batch_size=_SCORING_BATCH
        )
    logits = predict(model, variables, inputs, "standard")
    second, first = np.sort(logits, axis=1)[:, -2:].mean(axis=0, dtype=np.float64)
    fit = {
        "epochs": epochs,
        "train_accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "train_max_logit": float(first),
        "train_second_logit": float(second),
    }
    return Trained(model, variables, fit)

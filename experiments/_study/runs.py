"""One run: trains a model, follows it from epoch to epoch, and records what it predicts."""

import dataclasses
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

import tsmix
from experiments._study import folder, protocols, recipes
from experiments._study.features import last_hidden_layer
from experiments._study.own_code import Module
from experiments._study.problems import Problem, seed_key
from experiments._study.protocols import INTERPOLATES, Row
from experiments._study.settings import WITH_FEATURES, Config, Method
from experiments._study.summary import Condition, select
from tsmix import training
from tsmix.storage import replacing, write_json

# The published code scores in batches of 500, and its batch norm makes that size matter.
_SCORING_BATCH = 500


@dataclasses.dataclass(frozen=True)
class Run:
    study: Path
    config: Config
    seed: int
    condition: Condition
    method: Method

    def __str__(self) -> str:
        return f"{self.condition.label}, {self.method.label}, seed {self.seed}"

    @property
    def path(self) -> Path:
        return folder.run_path(self.study, self.condition.name, self.method.name, self.seed)

    @property
    def keys(self) -> Row:
        return self.condition.keys | {"method": self.method.name, "seed": self.seed}

    def is_finished(self) -> bool:
        """If it is, whatever a kill left of its optimiser state goes."""
        finished = bool(folder.read_run(self.path))
        if finished:
            shutil.rmtree(self.path / "checkpoints", ignore_errors=True)
        return finished

    def write_record(self, record: dict[str, Any], problem: Problem) -> None:
        """First adds the calibrators that it lacks, from the saved predictions."""
        rows = record["rows"]
        fit = {key: x for key, x in rows[0].items() if key == "epochs" or key.startswith("train_")}
        for name in self.config["calibrators"]:
            if not select(rows, calibrator=name):
                held, test = folder.read_predictions(self.path, "standard")
                features = self._features(problem) if name == WITH_FEATURES else (None, None)
                row = protocols.calibrator_row(name, held, test, problem, features)
                rows.append(self.keys | row | fit)
        folder.write_run(self.path, record)

    def _features(self, problem: Problem) -> list[np.ndarray]:
        model = recipes.build_model(self.config, problem)
        variables = training.load_variables(self.path / "weights")
        splits = problem.calibration, problem.test
        return [last_hidden_layer(model, variables, inputs) for inputs, _ in splits]


@dataclasses.dataclass
class Plan:
    """The epochs that a run has been given, its curve so far, and early stopping's best weights.

    It may be ahead of the newest checkpoint. A resumed run then takes the same steps again, and
    keeps what is recorded of them. Of several processes, only the leader opens it.
    """

    checkpoints: Path
    code: dict[str, Any]  # the fingerprints of the user's method and model
    epochs: int = 0
    curve: list[Row] = dataclasses.field(default_factory=list)

    def open(self, epochs: int) -> None:
        """Takes up the saved plan, or starts one of so many epochs."""
        saved = folder.read_plan(self.checkpoints)
        if saved.get("code", {}) != self.code and not any(self.checkpoints.glob("step-*")):
            saved = {}  # of code that has been mended since
        self.epochs = saved.get("epochs", epochs)
        self.curve = saved.get("curve", [])
        self.checkpoints.mkdir(exist_ok=True)
        self.save()

    def save(self) -> None:
        content = {"epochs": self.epochs, "curve": self.curve, "code": self.code}
        write_json(self.checkpoints / "plan.json", {"format": folder.FORMAT} | content, indent=None)

    @property
    def best_epoch(self) -> int:
        return min(self.curve, key=lambda point: point["held_out_nll"])["epoch"]

    def save_best(self, variables: Any) -> None:
        """Call it before `save`. The best of the saved curve is kept until the next call."""
        with replacing(self._weights(self.best_epoch)) as file:
            content = {"format": folder.FORMAT, "variables": jax.device_get(variables)}
            file.write(serialization.to_bytes(content))
        earlier = [path for path in map(self._weights, range(self.best_epoch)) if path.exists()]
        for path in earlier[:-1]:
            path.unlink()

    def load_best(self, like: Any) -> Any:
        content = self._weights(self.best_epoch).read_bytes()
        return serialization.from_bytes({"variables": like}, content)["variables"]

    def _weights(self, epoch: int) -> Path:
        return self.checkpoints / f"best-{epoch}.msgpack"


class Trainer:
    """A run's model, from its first state to its record."""

    def __init__(self, run: Run, problem: Problem) -> None:
        self.run = run
        self.problem = problem
        self.stops_early = run.method.family == "early-stopping"  # ERM's own run, cut short
        key = seed_key(run.seed, "erm" if self.stops_early else run.method.name)
        init_key, self.key = jax.random.split(key)
        self.model = recipes.build_model(run.config, problem)
        optimizer = recipes.build_optimizer(run.config)
        self.step = recipes.build_step(
            run.config, run.method, self.model, optimizer, problem.num_classes
        )
        self.state = recipes.first_state(init_key, run.config, problem, optimizer)

    def time_step(self) -> float:
        """The seconds of one step. The trainer is of no use afterwards."""
        size = self.run.config["batch_size"]
        needed = max(size, 2 * self.run.config["neighbors"])
        inputs, labels = (part[:needed] for part in self.problem.train)
        batch = self._as_the_step_takes(inputs, labels)[:size], labels[:size]
        times = []
        for _ in range(4):
            started = time.perf_counter()
            self.state, _ = jax.block_until_ready(self.step(self.state, batch, self.key))
            times.append(time.perf_counter() - started)
        return min(times)

    def train(self, plan: Plan, on_point: Callable[[Row], None], **options: Any) -> None:
        """Goes on from the plan's checkpoints. The options are those of `training.train`."""
        team = training.Team(jax.devices())
        inputs = self._as_the_step_takes(*self.problem.train)

        def follow(at: training.Progress, state: training.TrainState) -> bool:
            if not plan.curve or at.epoch > plan.curve[-1]["epoch"]:
                self._record_epoch(plan, at, state.variables)
                on_point(plan.curve[-1])
            return at.epoch >= plan.epochs

        while True:
            self.state = training.train(
                self.key,
                self.step,
                self.state,
                inputs,
                self.problem.train[1],
                epochs=team.decide(lambda: plan.epochs),
                batch_size=self.run.config["batch_size"],
                checkpoint_dir=plan.checkpoints,
                on_epoch=lambda at, state: team.decide(lambda: follow(at, state)),
                batch_stats="running",  # `_measure_fit` measures them, in the protocol's batches
                **options,
            )
            if team.decide(lambda: self._conclude(plan)):
                return

    def _as_the_step_takes(self, inputs: Any, labels: np.ndarray) -> Any:
        if self.run.method.family == "nn-mixup":
            return tsmix.find_neighbors(inputs, labels, num_neighbors=self.run.config["neighbors"])
        return inputs

    def _record_epoch(self, plan: Plan, at: training.Progress, variables: dict[str, Any]) -> None:
        """Adds its point to the curve, and ends the plan there if the run should stop."""
        config = self.run.config
        point = _point(at, self.model, variables, self.problem)
        plan.curve.append(point)
        if self.stops_early and plan.best_epoch == at.epoch:
            plan.save_best(variables)
        if self.stops_early and at.epoch - plan.best_epoch >= config["patience"]:
            plan.epochs = at.epoch
        awaits_fit = self.run.method.name == "erm" and config["until_fit"]
        if awaits_fit and point["train_accuracy"] >= INTERPOLATES:  # which is only of a sample
            self._measure_fit(variables, at.epoch)
            if self.fit["train_accuracy"] >= INTERPOLATES:
                plan.epochs = at.epoch
        plan.save()

    def _conclude(self, plan: Plan) -> bool:
        """Whether the run is over. ERM may get more epochs, while it does not fit its labels."""
        if self.stops_early:
            self._measure_fit(plan.load_best(self.state.variables), plan.best_epoch)
            return True
        self._measure_fit(self.state.variables, plan.epochs)
        most = self.run.config["erm_max_epochs"]
        unfit = self.run.method.name == "erm" and self.fit["train_accuracy"] < INTERPOLATES
        if not unfit or plan.epochs >= most:
            return True
        plan.epochs = min(most, plan.epochs + max(1, self.run.config["epochs"] // 4))
        plan.save()
        return False

    def _measure_fit(self, variables: dict[str, Any], epochs: int) -> None:
        """Sets `variables`, with fresh batch statistics, and `fit`, as in the paper's Table 1."""
        inputs, labels = self.problem.train
        if "batch_stats" in variables:
            variables = training.reestimate_batch_stats(
                self.model, variables, inputs, batch_size=_SCORING_BATCH
            )
        logits = _predict(self.model, variables, inputs, "standard")
        second, first = np.sort(logits, axis=1)[:, -2:].mean(axis=0, dtype=np.float64)
        self.variables = variables
        self.fit = {
            "epochs": epochs,
            "train_accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
            "train_max_logit": float(first),
            "train_second_logit": float(second),
        }

    def save_and_score(self) -> dict[str, list[Row]]:
        """Saves the weights and each protocol's predictions. Gives their rows and references."""
        run, problem = self.run, self.problem
        # What a run has left that stopped while scoring.
        for leftover in run.path.glob("weights*"):
            shutil.rmtree(leftover)
        for leftover in run.path.glob(".*.tmp"):
            leftover.unlink()
        training.save_variables(run.path / "weights", self.variables)

        rows, references = [], []
        for protocol in protocols.protocols_of(run.config):
            for split in ("calibration", "test"):
                inputs, labels = getattr(problem, split)
                logits = _predict(self.model, self.variables, inputs, protocol)
                with replacing(run.path / f"{split}-{protocol}.npz") as file:
                    np.savez(file, logits=logits, labels=labels, format=folder.FORMAT)
            held, test = folder.read_predictions(run.path, protocol)
            own = protocols.model_rows(protocol, held, test, problem)
            rows += [run.keys | row | self.fit for row in own]
            references += [run.keys | row for row in protocols.reference_rows(protocol, problem)]
        return {"rows": rows, "references": references}


def _predict(model: Module, variables: dict[str, Any], inputs: Any, protocol: str) -> np.ndarray:
    own_statistics = protocol == "paper" and "batch_stats" in variables
    logits = training.predict(
        model, variables, inputs, batch_size=_SCORING_BATCH, use_batch_stats=own_statistics
    )
    if not np.isfinite(logits).all():
        raise training.DivergenceError("the logits are not finite; lower the learning rate")
    return logits


def _point(
    at: training.Progress, model: Module, variables: dict[str, Any], problem: Problem
) -> Row:
    """Each batch has its own statistics: stored ones fail after Mixup, and fresh ones are slow."""
    point = {"epoch": at.epoch, "loss": at.loss}
    sample = tuple(part[:_SCORING_BATCH] for part in problem.train)
    for name, (inputs, labels) in (("train", sample), ("held_out", problem.calibration)):
        logits = _predict(model, variables, inputs, "paper")
        point[f"{name}_accuracy"] = float(np.mean(logits.argmax(axis=1) == labels))
    return point | {"held_out_nll": float(tsmix.negative_log_likelihood(logits, labels))}

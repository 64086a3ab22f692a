"""Runs a grid of conditions, methods and seeds into a folder."""

import contextlib
import dataclasses
import io
import itertools
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments._study import folder, protocols, results, runs
from experiments._study.execution import Execution
from experiments._study.methods import Method
from experiments._study.options import Training
from experiments._study.protocols import Row
from tsmix._src.console.command import note
from tsmix._src.console.progress import Meter, duration, meter
from tsmix.training import DivergenceError, Progress, Team


class Run(NamedTuple):
    seed: int
    condition: results.Condition
    method: Method

    def __str__(self) -> str:
        return f"{self.condition.label}, {self.method.label}, seed {self.seed}"


@dataclasses.dataclass(frozen=True)
class Study:
    out: Path
    config: dict[str, Any]
    settings: Training
    execution: Execution
    load: Callable[[float, int], runs.Problem]  # by a condition's value and a seed

    def run(self, title: str) -> None:
        """Runs what this shard has not finished, and reports on the whole folder."""
        team = Team(jax.devices())
        with contextlib.nullcontext() if team.leads else contextlib.redirect_stderr(io.StringIO()):
            team.decide(lambda: folder.open_study(self.out, self.config))
            axes = (
                range(self.settings.seeds),
                results.conditions(self.config),
                self.settings.methods,
            )
            index, parts = self.execution.shard
            grid = list(itertools.starmap(Run, itertools.product(*axes)))[index::parts]
            finished = team.decide(lambda: [self._is_finished(run) for run in grid])
            pending = [run for run, done in zip(grid, finished, strict=True) if not done]
            self._announce(title, len(grid), pending)
            with meter(len(pending) * self.settings.epochs * self._steps_per_epoch) as progress:
                for run in pending:
                    self._run_one(run, team, progress)
            team.decide(lambda: results.publish(self.out))

    @property
    def _steps_per_epoch(self) -> int:
        return -(-self.config["train_size"] // self.settings.batch_size)

    def _path(self, run: Run) -> Path:
        return folder.run_path(self.out, run.condition.name, run.method.name, run.seed)

    def _is_finished(self, run: Run) -> bool:
        """If it is, whatever a kill left of its optimiser state goes."""
        if finished := folder.read_run(self._path(run)) is not None:
            shutil.rmtree(self._path(run) / "checkpoints", ignore_errors=True)
        return finished

    def _announce(self, title: str, count: int, pending: list[Run]) -> None:
        settings, devices, parts = self.settings, jax.devices(), self.execution.shard[1]
        steps = settings.epochs * self._steps_per_epoch
        note(
            f"{title}\nMethods: {', '.join(method.label for method in settings.methods)}. "
            f"Model: {settings.model}. Seeds: {settings.seeds}.\n"
            f"Runs{' of this shard' * (parts > 1)}: {count}, of which {count - len(pending)} are "
            f"finished. Each is {settings.epochs} epochs at batch {settings.batch_size} "
            f"({steps:,} steps), on {len(devices)} x {devices[0].device_kind}.\nOutput: {self.out}"
        )
        if pending and settings.preset == "paper":
            seed, condition, method = pending[0]
            seconds = runs.time_step(settings, method, self.load(condition.value, seed))
            note(
                f"Estimated cost here: {duration(seconds * steps * len(pending))} "
                f"({len(pending) * steps:,} steps of {seconds:.2g} s). "
                "Ctrl-C stops; a rerun goes on."
            )

    def _run_one(self, run: Run, team: Team, progress: Meter) -> None:
        path, started = self._path(run), time.monotonic()
        with contextlib.ExitStack() as stack:

            def claim() -> bool:
                stack.enter_context(folder.writable(path))
                for leftover in path.glob(".*.tmp"):
                    leftover.unlink()
                return not self._is_finished(run)  # another process may have, meanwhile

            if not team.decide(claim):
                return
            problem = self.load(run.condition.value, run.seed)
            try:
                trained = runs.train(
                    path / "checkpoints",
                    self.execution.checkpoint_seconds,
                    self.settings,
                    run.method,
                    run.seed,
                    problem,
                    self._reporter(run, progress),
                )
                team.decide(lambda: self._finish(run, trained, problem, started))
            except DivergenceError as error:
                raise DivergenceError(f"{run}: {error}") from None

    def _finish(
        self, run: Run, trained: runs.Trained, problem: runs.Problem, started: float
    ) -> None:
        path, keys = (
            self._path(run),
            run.condition.keys | {"method": run.method.name, "seed": run.seed},
        )
        rows = [keys | row for row in runs.score(path, trained, problem)]
        seconds = round(time.monotonic() - started, 1)
        references = [keys | row for row in _reference_rows(problem)]
        folder.write_run(path, {"seconds": seconds, "rows": rows, "references": references})
        shutil.rmtree(path / "checkpoints")
        results.collect(self.out)
        note(
            f"{run}: done in {duration(seconds)}, training accuracy {rows[0]['train_accuracy']:.3f}"
        )

    def _reporter(self, run: Run, progress: Meter) -> Callable[[Progress], None]:
        reported, planned = 0, self.settings.epochs * self._steps_per_epoch

        def on_progress(at: Progress) -> None:
            nonlocal reported, planned
            progress.extend(at.total_steps - planned)
            if at.step > reported + 1:
                note(f"{run}: resumed after step {at.step - 1}")
                progress.skip(at.step - 1 - reported)
            reported, planned = at.step, at.total_steps
            epoch = f"epoch {at.epoch}/{planned // self._steps_per_epoch}"
            progress.advance(f"{run}: {epoch}, loss {at.loss:.3f}")

        return on_progress


def _reference_rows(problem: runs.Problem) -> list[Row]:
    labels = problem.test[1]
    references = {"uniform": np.zeros((len(labels), problem.num_classes), np.float32)}
    if problem.posterior_logits is not None:
        references["bayes"] = problem.posterior_logits
    return [
        {"method": name} | protocols.score(protocol, logits, labels, problem.posterior_logits)
        for name, logits in references.items()
        for protocol in protocols.PROTOCOLS
    ]

"""Runs a study's grid of conditions, methods and seeds into a folder."""

import argparse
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

from experiments._study import execution, folder, own_code, protocols, results, runs
from experiments._study.problems import Problem
from experiments._study.runs import Plan, Point
from experiments._study.settings import ERM, Method, Training, require_sensible
from experiments._study.summary import Condition, conditions, select
from tsmix._src.console.command import note
from tsmix._src.console.progress import Meter, duration, meter
from tsmix.training import DivergenceError, Progress, Team


class Run(NamedTuple):
    seed: int
    condition: Condition
    method: Method

    def __str__(self) -> str:
        return f"{self.condition.label}, {self.method.label}, seed {self.seed}"

    @property
    def keys(self) -> dict[str, Any]:
        return self.condition.keys | {"method": self.method.name, "seed": self.seed}


@dataclasses.dataclass(frozen=True)
class Study:
    out: Path
    config: dict[str, Any]
    settings: Training
    flags: argparse.Namespace  # those of `execution`
    load: Callable[[Any, int], Problem]  # by a condition's value and a seed

    def run(self, title: str) -> None:
        """Runs what this shard has not finished, and reports on the whole folder."""
        team = Team(jax.devices())
        with contextlib.nullcontext() if team.leads else contextlib.redirect_stderr(io.StringIO()):
            require_sensible(self.settings, self.config["train_size"])
            problems = (self.load(x.value, 0) for x in conditions(self.config))
            code = own_code.fingerprints(self.config, problems)
            team.decide(lambda: own_code.require_same_code(self.out, code))
            team.decide(lambda: folder.open_study(self.out, self.config))
            grid = self._grid()
            finished = team.decide(lambda: [self._is_finished(run) for run in grid])
            pending = [run for run, done in zip(grid, finished, strict=True) if not done]
            self._announce(title, len(grid), pending)
            team.decide(lambda: self._catch_up(list(itertools.compress(grid, finished))))
            with meter(len(pending) * self.settings.epochs * self._steps_per_epoch) as progress:
                for run in pending:
                    self._run_one(run, code, team, progress)
            team.decide(lambda: results.publish(self.out))

    def _grid(self) -> list[Run]:
        """This shard's runs. Those that take their length from ERM's are in its shard."""
        methods, (index, parts) = self.settings.methods, self.flags.shard
        axes = range(self.settings.seeds), conditions(self.config), methods
        together = len(methods) if self.settings.until_fit else 1
        grid = itertools.starmap(Run, itertools.product(*axes))
        return [run for place, run in enumerate(grid) if place // together % parts == index]

    @property
    def _steps_per_epoch(self) -> int:
        return -(-self.config["train_size"] // self.settings.batch_size)

    def _path(self, run: Run) -> Path:
        return folder.run_path(self.out, run.condition.name, run.method.name, run.seed)

    def _is_finished(self, run: Run) -> bool:
        """If it is, whatever a kill left of its optimiser state goes."""
        finished = bool(folder.read_run(self._path(run)))
        if finished:
            shutil.rmtree(self._path(run) / "checkpoints", ignore_errors=True)
        return finished

    def _announce(self, title: str, count: int, pending: list[Run]) -> None:
        settings, devices = self.settings, jax.devices()
        whose = "Runs of this shard" if self.flags.shard[1] > 1 else "Runs"
        epochs = f"at most {settings.epochs}" if settings.until_fit else settings.epochs
        steps = settings.epochs * self._steps_per_epoch
        note(
            f"{title}\nMethods: {', '.join(method.label for method in settings.methods)}. "
            f"Model: {settings.model}. Seeds: {settings.seeds}.\n"
            f"{whose}: {count}, of which {count - len(pending)} are finished. "
            f"Each is {epochs} epochs at batch {settings.batch_size} "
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

    def _catch_up(self, finished: list[Run]) -> None:
        """Gives finished runs the calibrators and the logs that were asked for since."""
        for run in finished:
            record = folder.read_run(self._path(run))
            with self._curve_log(run, record.get("curve", [])):
                pass
            if set(self.settings.calibrators) - {row["calibrator"] for row in record["rows"]}:
                with folder.writable(self._path(run), wait=True):
                    record = folder.read_run(self._path(run))
                    self._calibrate(run, record, self.load(run.condition.value, run.seed))
                note(f"{run}: scored under {', '.join(self.settings.calibrators)}")

    def _calibrate(self, run: Run, record: dict[str, Any], problem: Problem) -> None:
        """Adds the rows that the record lacks, from the saved predictions, and writes it."""
        rows, path = record["rows"], self._path(run)
        fit = {key: x for key, x in rows[0].items() if key == "epochs" or key.startswith("train_")}
        for name in self.settings.calibrators:
            if not select(rows, calibrator=name):
                held, test = folder.read_predictions(path, "standard")
                rows.append(run.keys | protocols.calibrator_row(name, held, test, problem) | fit)
        folder.write_run(path, record)

    def _curve_log(self, run: Run, so_far: list[Point], wanted: bool = True) -> Any:
        if not (wanted and self.flags.tensorboard):
            return contextlib.nullcontext(lambda _: None)
        return execution.curve_log(self.out / "tensorboard" / self._path(run).name, so_far)

    def _epochs(self, run: Run) -> int:
        if not self.settings.until_fit or run.method == ERM:
            return self.settings.epochs
        return folder.read_run(self._path(run._replace(method=ERM)))["rows"][0]["epochs"]

    def _run_one(self, run: Run, code: own_code.Fingerprints, team: Team, progress: Meter) -> None:
        path, started = self._path(run), time.monotonic()
        code = {name: code[name] for name in (self.settings.model, run.method.name) if name in code}
        with contextlib.ExitStack() as stack:
            plan = Plan(path / "checkpoints")

            def claim() -> bool:
                nonlocal plan
                stack.enter_context(folder.writable(path))
                for leftover in path.glob(".*.tmp"):
                    leftover.unlink()
                if self._is_finished(run):  # another process may have, meanwhile
                    return False
                plan = Plan.open(plan.checkpoints, self._epochs(run), code)
                return True

            if not team.decide(claim):
                return
            problem = self.load(run.condition.value, run.seed)
            reporter = _Reporter(run, progress, self.settings.epochs, self._steps_per_epoch)
            try:
                trained = runs.train(
                    plan,
                    self.flags.checkpoint_seconds,
                    self.settings,
                    run.method,
                    run.seed,
                    problem,
                    reporter.on_progress,
                    stack.enter_context(self._curve_log(run, plan.curve, team.leads)),
                )
                reporter.close()
                team.decide(lambda: self._finish(run, trained, plan, problem, started))
            except DivergenceError as error:
                raise DivergenceError(f"{run}: {error}") from None

    def _finish(
        self, run: Run, trained: runs.Trained, plan: Plan, problem: Problem, started: float
    ) -> None:
        # The published code's protocol serves to compare with the paper's tables alone.
        used = ("standard",) if self.config["experiment"] == "overlap" else protocols.PROTOCOLS
        runs.save(self._path(run), trained, problem, used)
        rows, references = [], []
        for protocol in used:
            held, test = folder.read_predictions(self._path(run), protocol)
            own = protocols.model_rows(protocol, held, test, problem)
            rows += [run.keys | row | trained.fit for row in own]
            references += [run.keys | row for row in protocols.reference_rows(protocol, problem)]
        seconds = round(time.monotonic() - started, 1)
        record = {"seconds": seconds, "rows": rows, "references": references}
        self._calibrate(run, record | {"curve": plan.curve, "code": plan.code}, problem)
        shutil.rmtree(plan.checkpoints)
        results.collect(self.out)
        note(
            f"{run}: done in {duration(time.monotonic() - started)}, "
            f"training accuracy {rows[0]['train_accuracy']:.3f}"
        )


class _Reporter:
    """Moves the study's meter along with one run, which may be longer or shorter than planned."""

    def __init__(self, run: Run, progress: Meter, epochs: int, steps_per_epoch: int) -> None:
        self._run, self._progress, self._steps_per_epoch = run, progress, steps_per_epoch
        self._reported, self._planned = 0, epochs * steps_per_epoch

    def on_progress(self, at: Progress) -> None:
        self._progress.extend(at.total_steps - self._planned)
        if at.step > self._reported + 1:
            note(f"{self._run}: resumed after step {at.step - 1}")
            self._progress.skip(at.step - 1 - self._reported)
        self._reported, self._planned = at.step, at.total_steps
        epoch = f"epoch {at.epoch}/{at.total_steps // self._steps_per_epoch}"
        self._progress.advance(f"{self._run}: {epoch}, loss {at.loss:.3f}")

    def close(self) -> None:
        self._progress.extend(self._reported - self._planned)

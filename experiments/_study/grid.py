"""Runs a study's grid of conditions, methods and seeds into a folder."""

import argparse
import contextlib
import dataclasses
import io
import itertools
import shutil
import time
from collections.abc import Callable
from typing import Any

import jax

from experiments._study import execution, folder, own_code, results, settings
from experiments._study.problems import Problem
from experiments._study.runs import Plan, Run, Trainer
from experiments._study.settings import Config, parse_method, steps_per_epoch
from experiments._study.summary import conditions
from tsmix._src.console.command import note
from tsmix._src.console.progress import Meter, duration, meter
from tsmix.training import DivergenceError, Progress, Team


class Study:
    """`load` takes a condition's value and a seed. The default folder's name starts with `stem`."""

    def __init__(
        self, flags: argparse.Namespace, config: Config, stem: str, load: Callable[..., Problem]
    ) -> None:
        execution.start(flags)
        settings.require_sensible(config)
        self.flags = flags
        self.config = config
        self.out = flags.out or settings.default_folder(stem, config)
        self.load = load
        self.team = Team(jax.devices())

    def run(self, title: str) -> None:
        """Runs what this shard has not finished, and reports on the whole folder."""
        team, config = self.team, self.config
        with contextlib.nullcontext() if team.leads else contextlib.redirect_stderr(io.StringIO()):
            problems = (self.load(condition.value, 0) for condition in conditions(config))
            code = own_code.fingerprints(config, problems)
            team.decide(lambda: own_code.require_same_code(self.out, code))
            team.decide(lambda: folder.open_study(self.out, config))
            grid = self._grid()
            finished = team.decide(lambda: [run.is_finished() for run in grid])
            pending = [run for run, done in zip(grid, finished, strict=True) if not done]
            self._announce(title, len(grid), pending)
            team.decide(lambda: self._catch_up(list(itertools.compress(grid, finished))))
            with meter(len(pending) * config["epochs"] * steps_per_epoch(config)) as progress:
                for run in pending:
                    try:
                        self._run_one(run, code, progress)
                    except DivergenceError as error:
                        raise DivergenceError(f"{run}: {error}") from None
            team.decide(lambda: results.publish(self.out))

    def _grid(self) -> list[Run]:
        """This shard's runs. Those that take their length from ERM's are in its shard."""
        methods = [parse_method(name) for name in self.config["methods"]]
        cells = itertools.product(range(self.config["seeds"]), conditions(self.config), methods)
        grid = [Run(self.out, self.config, *cell) for cell in cells]
        index, parts = self.flags.shard
        together = len(methods) if self.config["until_fit"] else 1
        return [run for place, run in enumerate(grid) if place // together % parts == index]

    def _problem(self, run: Run) -> Problem:
        return self.load(run.condition.value, run.seed)

    def _announce(self, title: str, count: int, pending: list[Run]) -> None:
        config = self.config
        devices = jax.devices()
        methods = ", ".join(parse_method(name).label for name in config["methods"])
        whose = "Runs of this shard" if self.flags.shard[1] > 1 else "Runs"
        epochs = f"at most {config['epochs']}" if config["until_fit"] else config["epochs"]
        steps = config["epochs"] * steps_per_epoch(config)
        note(
            f"{title}\nMethods: {methods}. Model: {config['model']}. Seeds: {config['seeds']}.\n"
            f"{whose}: {count}, of which {count - len(pending)} are finished. "
            f"Each is {epochs} epochs at batch {config['batch_size']} "
            f"({steps:,} steps), on {len(devices)} x {devices[0].device_kind}.\nOutput: {self.out}"
        )
        if pending and config["preset"] == "paper":
            seconds = Trainer(pending[0], self._problem(pending[0])).time_step()
            note(
                f"Estimated cost here: {duration(seconds * steps * len(pending))} "
                f"({len(pending) * steps:,} steps of {seconds:.2g} s). "
                "Ctrl-C stops; a rerun goes on."
            )

    def _catch_up(self, finished: list[Run]) -> None:
        """Gives finished runs the calibrators and the logs that were asked for since."""
        calibrators = self.config["calibrators"]
        for run in finished:
            record = folder.read_run(run.path)
            with self._curve_log(run, record.get("curve", [])):
                pass
            if set(calibrators) - {row["calibrator"] for row in record["rows"]}:
                with folder.writable(run.path, wait=True):
                    run.write_record(folder.read_run(run.path), self._problem(run))
                note(f"{run}: scored under {', '.join(calibrators)}")

    def _curve_log(self, run: Run, so_far: list[Any]) -> contextlib.AbstractContextManager[Any]:
        if self.flags.tensorboard and self.team.leads:
            return execution.curve_log(self.out / "tensorboard" / run.path.name, so_far)
        return contextlib.nullcontext(lambda point: None)

    def _epochs(self, run: Run) -> int:
        if not self.config["until_fit"] or run.method.name == "erm":
            return self.config["epochs"]
        erm = dataclasses.replace(run, method=parse_method("erm"))
        return folder.read_run(erm.path)["rows"][0]["epochs"]

    def _run_one(self, run: Run, code: own_code.Fingerprints, progress: Meter) -> None:
        started = time.monotonic()
        used = (self.config["model"], run.method.name)
        plan = Plan(run.path / "checkpoints", {name: code[name] for name in used if name in code})
        with contextlib.ExitStack() as stack:
            self.team.decide(lambda: stack.enter_context(folder.writable(run.path)))
            if self.team.decide(run.is_finished):  # another process may have, meanwhile
                return
            self.team.decide(lambda: plan.open(self._epochs(run)))
            trainer = Trainer(run, self._problem(run))
            reporter = _Reporter(run, progress)
            trainer.train(
                plan,
                stack.enter_context(self._curve_log(run, plan.curve)),
                checkpoint_seconds=self.flags.checkpoint_seconds,
                on_progress=reporter.on_progress,
            )
            reporter.close()
            self.team.decide(lambda: self._finish(trainer, plan, started))

    def _finish(self, trainer: Trainer, plan: Plan, started: float) -> None:
        scores = trainer.save_and_score()
        seconds = time.monotonic() - started
        record = {"seconds": round(seconds, 1), **scores, "curve": plan.curve, "code": plan.code}
        trainer.run.write_record(record, trainer.problem)
        shutil.rmtree(plan.checkpoints)
        results.collect(self.out)
        note(
            f"{trainer.run}: done in {duration(time.monotonic() - started)}, "
            f"training accuracy {trainer.fit['train_accuracy']:.3f}"
        )


class _Reporter:
    """Moves the study's meter along with one run, which may be longer or shorter than planned."""

    def __init__(self, run: Run, progress: Meter) -> None:
        self._run = run
        self._progress = progress
        self._reported = 0
        self._planned = run.config["epochs"] * steps_per_epoch(run.config)

    def on_progress(self, at: Progress) -> None:
        self._progress.extend(at.total_steps - self._planned)
        if at.step > self._reported + 1:
            note(f"{self._run}: resumed after step {at.step - 1}")
            self._progress.skip(at.step - 1 - self._reported)
        self._reported, self._planned = at.step, at.total_steps
        epochs = at.total_steps // steps_per_epoch(self._run.config)
        self._progress.advance(f"{self._run}: epoch {at.epoch}/{epochs}, loss {at.loss:.3f}")

    def close(self) -> None:
        self._progress.extend(self._reported - self._planned)

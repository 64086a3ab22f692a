"""Runs a grid of conditions, methods and seeds into a folder."""

import dataclasses
import itertools
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from experiments._study import protocols, runs
from experiments._study.figures import write_diagrams
from experiments._study.folder import StudyFolder, read_run, write_run
from experiments._study.methods import Method
from experiments._study.options import Training
from experiments._study.protocols import Row
from tsmix._src.atomic import write_text
from tsmix._src.cli.command import note
from tsmix._src.cli.progress import Meter, duration, meter
from tsmix._src.cli.tables import Report, markdown, print_report
from tsmix.training import DivergenceError, Progress


@dataclasses.dataclass(frozen=True)
class Condition:
    """One setting of the data, such as a value of μ."""

    name: str  # for files
    label: str  # for people
    keys: dict[str, Any]  # for rows
    load: Callable[[int], runs.Problem]

    def select(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if self.keys.items() <= row.items()]


def run_study(
    folder: StudyFolder, settings: Training, conditions: Sequence[Condition], train_size: int
) -> list[Row]:
    """Runs what is not finished. Returns the rows of every finished run in the folder."""
    steps = settings.epochs * -(-train_size // settings.batch_size)
    grid = list(itertools.product(range(settings.seeds), conditions, settings.methods))
    pending = [
        (seed, condition, method)
        for seed, condition, method in grid
        if read_run(folder.run_path(condition.name, method.name, seed)) is None
    ]
    devices = jax.local_devices()
    note(
        f"Methods: {', '.join(method.label for method in settings.methods)}. "
        f"Model: {settings.model}. Seeds: {settings.seeds}.\n"
        f"Runs: {len(grid)}, of which {len(grid) - len(pending)} are finished. Each is "
        f"{settings.epochs} epochs at batch {settings.batch_size} ({steps:,} steps), "
        f"on {len(devices)} x {devices[0].device_kind}.\nOutput: {folder.path}"
    )
    if pending and settings.preset == "paper":
        seed, condition, method = pending[0]
        seconds = runs.time_step(settings, method, condition.load(seed))
        note(
            f"Estimated cost here: {duration(seconds * steps * len(pending))} "
            f"({len(pending) * steps:,} steps of {seconds:.2g} s). Ctrl-C stops; a rerun goes on."
        )
    with meter(len(pending) * steps) as progress:
        for seed, condition, method in pending:
            _run_one(folder, settings, condition, method, seed, progress)
            folder.write_results(_finished_rows(folder, conditions))
    rows = _finished_rows(folder, conditions)
    folder.write_results(rows)
    for seed, condition, method in grid:
        path = folder.run_path(condition.name, method.name, seed)
        shutil.rmtree(path / "checkpoints", ignore_errors=True)
    return rows


def publish(
    folder: StudyFolder,
    conditions: Sequence[Condition],
    rows: Sequence[Row],
    report: Report,
    caption: str,
) -> None:
    write_text(folder.path / "table.md", markdown(report))
    for condition in conditions:
        write_diagrams(folder, condition.name, condition.label, condition.select(rows), caption)
    print_report(report)
    note(f"\nResults, tables, figures and predictions are in {folder.path}")


def _run_one(
    folder: StudyFolder,
    settings: Training,
    condition: Condition,
    method: Method,
    seed: int,
    progress: Meter,
) -> None:
    title = f"{condition.label}, {method.label}, seed {seed}"
    path = folder.run_path(condition.name, method.name, seed)
    problem = condition.load(seed)
    steps_per_epoch = -(-len(problem.train[1]) // settings.batch_size)
    reported, planned = 0, settings.epochs * steps_per_epoch

    def on_progress(at: Progress) -> None:
        nonlocal reported, planned
        progress.extend(at.total_steps - planned)
        if at.step > reported + 1:
            note(f"{title}: resumed after step {at.step - 1}")
            progress.skip(at.step - 1 - reported)
        reported, planned = at.step, at.total_steps
        epoch = f"epoch {at.epoch}/{planned // steps_per_epoch}"
        progress.advance(f"{title}: {epoch}, loss {at.loss:.3f}")

    try:
        record = runs.run(path, settings, method, seed, problem, on_progress)
    except DivergenceError as error:
        raise DivergenceError(f"{title}: {error}") from None
    record["rows"] = [
        condition.keys | {"method": method.name, "seed": seed} | row for row in record["rows"]
    ]
    record["references"] = _reference_rows(condition, seed, problem)
    write_run(path, record)
    shutil.rmtree(path / "checkpoints")
    fitted = record["rows"][0]["train_accuracy"]
    note(f"{title}: done in {duration(record['seconds'])}, training accuracy {fitted:.3f}")


def _reference_rows(condition: Condition, seed: int, problem: runs.Problem) -> list[Row]:
    labels = problem.test[1]
    references = {"uniform": np.zeros((len(labels), problem.num_classes), np.float32)}
    if problem.posterior_logits is not None:
        references["bayes"] = problem.posterior_logits
    return [
        condition.keys
        | {"method": name, "seed": seed}
        | protocols.score(protocol, logits, labels, problem.posterior_logits)
        for name, logits in references.items()
        for protocol in protocols.PROTOCOLS
    ]


def _finished_rows(folder: StudyFolder, conditions: Sequence[Condition]) -> list[Row]:
    rows = []
    for condition, seed in itertools.product(conditions, range(folder.config["seeds"])):
        paths = [folder.run_path(condition.name, name, seed) for name in folder.config["methods"]]
        records = [record for record in map(read_run, paths) if record is not None]
        for record in records:
            rows += record["rows"]
        if records:
            rows += records[0]["references"]
    return rows

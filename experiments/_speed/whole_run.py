"""What a run costs beyond its bare steps, and how soon a new process starts to train."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import jax

from experiments._study.gaussian_study import gaussian_problem
from experiments._study.recipes import adam
from tsmix import models, training
from tsmix._src.console.command import note
from tsmix._src.console.progress import meter
from tsmix._src.console.tables import Table

_EPOCHS, _BATCH = 20, 500


def time_whole_run() -> list[Table]:
    """Bare steps are timed before and after the run, in case the machine's speed drifts."""
    note("Timing a run of 4-Mixup beside its bare steps")
    data, key = gaussian_problem(0.01, 0).train, jax.random.key(0)
    model, optimizer = models.ResNeXt(2), adam(1e-3)
    erm, mixup = (training.make_train_step(model, optimizer, num_classes=2, d=d) for d in (0, 4))
    state = training.init_state(key, model, optimizer, data[0])
    starts = range(0, len(data[1]), _BATCH)
    batches = jax.device_put([tuple(part[at : at + _BATCH] for part in data) for at in starts])

    def bare_epochs(count: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for batch in batches * count:
            state, _ = jax.block_until_ready(erm(state, batch, key))
        return (time.perf_counter() - start) / count

    bare_epochs(1)  # compiles
    before = bare_epochs(2)
    fresh = training.init_state(key, model, optimizer, data[0])
    with tempfile.TemporaryDirectory() as folder, meter(_EPOCHS * len(batches)) as progress:
        start = time.perf_counter()
        training.train(
            key,
            mixup,
            fresh,
            *data,
            epochs=_EPOCHS,
            checkpoint_dir=folder,
            on_progress=lambda at: progress.advance(f"loss {at.loss:.3f}"),
        )
        whole = time.perf_counter() - start
    bare = _EPOCHS * (before + bare_epochs(2)) / 2
    header = "Epochs", "Bare ERM steps, s", "With data, 4-Mixup, checkpoints, progress, s", "Excess"
    row = str(_EPOCHS), f"{bare:.1f}", f"{whole:.1f}", f"{whole / bare - 1:+.1%}"
    step_seconds = bare / _EPOCHS * _BATCH / len(data[1])
    return [Table("A whole run on the Gaussians", header, [row]), _time_start(step_seconds)]


def _time_start(step_seconds: float) -> Table:
    note("Timing the start of experiments.gaussian")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache"))}
        rows = []
        for name in ("First", "Second"):
            seconds = _seconds_to_first_step(Path(folder, name), environment)
            rows.append((name, f"{seconds:.1f}", f"{seconds - 2 * step_seconds:.1f}"))
    header = "Process", "To the first progress line, s", "Less the two steps before it, s"
    return Table("The start of experiments.gaussian, with one compilation cache", header, rows)


def _seconds_to_first_step(out: Path, environment: Mapping[str, str]) -> float:
    command = [sys.executable, "-m", "experiments.gaussian", "--mu", "0.01", "--out", str(out)]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        trains = any(b"epoch 1/" in line for line in process.stderr or ())
        seconds = time.perf_counter() - start
        process.kill()
    if not trains:
        raise OSError("python -m experiments.gaussian ended before its first step")
    return seconds

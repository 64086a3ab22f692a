"""Training ResNeXt-50: a step beside its peers, its memory, and a whole run."""

import collections
import contextlib
import json
import math
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

import tsmix
from experiments._speed.timing import (
    COMPARED,
    answering,
    compared,
    installed,
    race,
    run_python,
    torch_device,
)
from experiments._study.problems import gaussian_problem
from experiments._study.recipes import adam
from tsmix import data, models, training
from tsmix._src.console.command import note
from tsmix._src.console.progress import meter
from tsmix._src.console.tables import Table

_TORCH_LAYOUTS = ("PyTorch, default", "PyTorch, channels-last")
_ADAM = adam(1e-3)
_EPOCHS = 20
_BATCH = 500
_IMAGES = 73_257  # as in SVHN
# By the names that XLA gives its CPU kernels; the first match counts.
_KINDS = {
    "products and sums": r"dot|ynn|xnn|reduce",
    "copies": r"^(copy|transpose|bitcast|concatenate|pad|slice)",
    "elementwise": r"",
}
_ENCLOSING = r"jit|call|cond"  # their time is that of the kernels inside them
_THREE_STEPS = """
import sys, time
from experiments._study.execution import keep_freed_memory
if sys.argv[1] == "keeping":
    keep_freed_memory()
import numpy as np
images, labels = np.random.default_rng(0).random((500, 32, 32, 3), "f4"), np.zeros(500, "i4")
if sys.argv[2] == "tsmix":
    from experiments._speed.training import Stepper
    step = Stepper(images, labels, 10)
else:
    from experiments._speed.torch_resnext import lone_step
    step = lone_step(images, labels, *sys.argv[2:])
step()
start = time.perf_counter()
step(), step()
print(f"{(time.perf_counter() - start) / 2:.2f}")
"""
# For any checkout, so it needs only the public interface. The options are `keep_freed_memory`'s.
_STEPS_ON_REQUEST = """
import ctypes, platform, sys
if platform.libc_ver()[0] == "glibc":
    for option in (-1, -1), (-4, 0), (-8, 1):
        ctypes.CDLL(None).mallopt(*option)
import jax, numpy as np, optax
from tsmix import models, training
batch, classes = jax.device_put(tuple(np.load(sys.argv[1]).values())), int(sys.argv[2])
model, adam, key = models.ResNeXt(classes), optax.adam(1e-3), jax.random.key(0)
step = training.make_train_step(model, adam, num_classes=classes, d=0)
state = jax.block_until_ready(training.init_state(key, model, adam, batch[0]))
print(flush=True)
for _ in sys.stdin:
    state, metrics = jax.block_until_ready(step(state, batch, key))
    print(float(metrics["loss"]), flush=True)
"""


class Stepper:
    """Each call takes one more step on the same batch, and gives its loss."""

    def __init__(
        self, images: np.ndarray, labels: np.ndarray, classes: int, **options: Any
    ) -> None:
        self.model = models.ResNeXt(classes, **options)
        self.step = training.make_train_step(self.model, _ADAM, num_classes=classes, d=0)
        self.state = training.init_state(jax.random.key(0), self.model, _ADAM, images)
        self.batch = jax.device_put((images, labels))  # as PyTorch's batch is

    def __call__(self) -> float:
        outcome = self.step(self.state, self.batch, jax.random.key(0))
        self.state, metrics = jax.block_until_ready(outcome)
        return float(metrics["loss"])


def time_training_step(
    side: int, num_classes: int, repeats: int, baseline: Path | None, *, stock_flax: bool
) -> tuple[list[Table], float]:
    """The tables, and the seconds of our step."""
    random = np.random.default_rng(0)
    images = random.standard_normal((500, side, side, 3), np.float32)
    labels = random.integers(num_classes, size=500, dtype=np.int32)
    tuned = Stepper(images, labels, num_classes)
    contenders: dict[str, Any] = {"tsmix": tuned}
    device = torch_device()
    if device:
        from experiments._speed.torch_resnext import torch_resnext, torch_step

        params = jax.tree.map(np.array, tuned.state.variables["params"])
        for name in _TORCH_LAYOUTS:
            contenders[name] = torch_step(torch_resnext(params), images, labels, name, device)
    title = f"ResNeXt-50 step, {side}x{side} inputs, batch 500, float32"
    timings = race(title, contenders, repeats, warm=True)
    if stock_flax and jax.default_backend() == "cpu":  # elsewhere it is ours
        stock = Stepper(images, labels, num_classes, convolutions="native")
        timings |= race(title, {"Stock Flax": stock}, 1)

    seconds = timings["tsmix"].seconds
    tables = [Table(title, COMPARED, compared(title, timings, rel_tol=5e-3))]  # by the first loss
    if jax.default_backend() == "cpu":
        tables.append(_breakdown(tuned, seconds, repeats))
    if baseline:
        tables.append(_beside_baseline(images, labels, num_classes, baseline, repeats))
    return tables, seconds


def _beside_baseline(
    images: np.ndarray, labels: np.ndarray, num_classes: int, baseline: Path, repeats: int
) -> Table:
    """Ours too gets a process of its own. The two differ little, so they take many turns."""
    title = "That step beside the baseline's"
    checkouts = {"tsmix": Path(tsmix.__file__).parent.parent, "The baseline": baseline}
    with contextlib.ExitStack() as stack:
        batch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "batch.npz")
        np.savez(batch, images, labels)
        contenders = {
            name: stack.enter_context(answering(["-c", _STEPS_ON_REQUEST, batch, num_classes], x))
            for name, x in checkouts.items()
        }
        timings = race(title, contenders, 5 * repeats)
    return Table(title, COMPARED, compared(title, timings, rel_tol=5e-3))


def _breakdown(tuned: Stepper, seconds: float, repeats: int) -> Table:
    """Where a step's time goes, and how near it comes to the machine's matrix-product rate."""
    jaxpr = jax.make_jaxpr(tuned.step)(tuned.state, tuned.batch, jax.random.key(0))
    flops = _product_flops(jaxpr.jaxpr)
    rate = _matrix_rate(repeats)
    shares = _time_by_kind(tuned)
    header = ["GFLOP", "Machine's GFLOP/s", "Share reached", *(f"In {kind}" for kind in shares)]
    row = [f"{flops / 1e9:.0f}", f"{rate / 1e9:.0f}", f"{flops / seconds / rate:.0%}"]
    row += [f"{share:.0%}" for share in shares.values()]
    return Table("That step's matrix products, and where its time goes", header, [row])


def _matrix_rate(repeats: int) -> float:
    """The FLOP/s of a large float32 product in XLA."""
    matrix = jnp.ones((3072, 3072))
    timing = race("a matrix product", {"XLA": lambda: matrix @ matrix}, repeats)["XLA"]
    return 2 * len(matrix) ** 3 / timing.seconds


def _product_flops(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            length = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * length * equation.outvars[0].aval.size
        total += sum(map(_product_flops, jax.extend.core.jaxprs_in_params(equation.params)))
    return total


def _time_by_kind(step: Callable[[], Any]) -> dict[str, float]:
    """Each kind of kernel's share of one profiled step."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [event for plane in profile.planes for line in plane.lines for event in line.events]
    starts = {event.name: event.start_ns for event in events if "hlo_op" in dict(event.stats)}
    totals: dict[str, float] = collections.defaultdict(float)
    for event in events:  # a kernel ends on whichever thread finishes it
        name = event.name.removeprefix("end: ")
        if name != event.name and name in starts and not re.search(_ENCLOSING, name):
            kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))
            totals[kind] += event.start_ns - starts[name]
    return {kind: totals[kind] / (sum(totals.values()) or math.nan) for kind in _KINDS}


def time_input_pipeline(step_seconds: float, repeats: int) -> Table:
    """What it costs to feed images to a step."""
    random = np.random.default_rng(0)
    tracemalloc.start()
    images = data.NormalizedImages(random.integers(256, size=(_IMAGES, 32, 32, 3), dtype=np.uint8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    def batch() -> jax.Array:
        return jax.device_put(images[random.integers(_IMAGES, size=500)])

    seconds = race("the input pipeline", {"tsmix": batch}, 5 * repeats)["tsmix"].seconds
    row = f"{_IMAGES:,}", f"{seconds:.4f}", f"{seconds / step_seconds:.2%}", f"{peak / 1e9:.2f}"
    return Table("Input pipeline", ("Images", "Batch, s", "Share of a step", "Data, GB"), [row])


def measure_memory() -> Table:
    """Each library is in a process that imports no other."""
    names = ["tsmix", *_TORCH_LAYOUTS] if installed("torch") else ["tsmix"]
    note(f"Measuring peak memory: {', '.join(names)}")
    variables = jax.eval_shape(models.ResNeXt(10).init, jax.random.key(0), np.ones((1, 32, 32, 3)))
    shapes = json.dumps(jax.tree.map(np.shape, variables["params"]))
    rows = []
    for name in names:
        rows.append([name])
        for allocator in ("keeping", "default"):
            run = run_python(["-c", _THREE_STEPS, allocator, name, shapes])
            rows[-1] += [f"{run.gigabytes:.2f}", run.last_line]
    header = ("", "Keeping freed memory: peak GB", "Step, s", "Default: peak GB", "Step, s")
    return Table("A process that takes three steps on images, by glibc's setting", header, rows)


def time_whole_run() -> Table:
    """Bare steps are timed before and after the run, in case the machine's speed drifts."""
    note("Timing a run of 4-Mixup beside its bare steps")
    points = gaussian_problem(0.01, 0).train
    key = jax.random.key(0)
    erm = Stepper(*points, 2)
    mixup = training.make_train_step(erm.model, _ADAM, num_classes=2, d=4)
    starts = range(0, len(points[1]), _BATCH)
    batches = jax.device_put([tuple(part[at : at + _BATCH] for part in points) for at in starts])

    def bare_epochs(count: int) -> float:
        start = time.perf_counter()
        for batch in batches * count:
            erm.batch = batch
            erm()
        return (time.perf_counter() - start) / count

    bare_epochs(1)  # compiles
    before = bare_epochs(2)
    fresh = training.init_state(key, erm.model, _ADAM, points[0])
    with tempfile.TemporaryDirectory() as folder, meter(_EPOCHS * len(batches)) as progress:
        start = time.perf_counter()
        training.train(
            key,
            mixup,
            fresh,
            *points,
            epochs=_EPOCHS,
            checkpoint_dir=folder,
            on_progress=lambda at: progress.advance(f"loss {at.loss:.3f}"),
        )
        whole = time.perf_counter() - start
    bare = _EPOCHS * (before + bare_epochs(2)) / 2
    header = "Epochs", "Bare ERM steps, s", "With data, 4-Mixup, checkpoints, progress, s", "Excess"
    row = str(_EPOCHS), f"{bare:.1f}", f"{whole:.1f}", f"{whole / bare - 1:+.1%}"
    return Table("A whole run on the Gaussians", header, [row])

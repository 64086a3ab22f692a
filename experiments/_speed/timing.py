"""Times contenders side by side: as calls in this process, or as processes of their own."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tsmix._src.console.command import note

COMPARED = "Library", "First call, s", "Time, s", "Time / tsmix", "Answer"
# A child starts with its parent's peak memory, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.run([sys.executable, *sys.argv[1:]]).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)
sys.exit(code)
"""


@dataclasses.dataclass(frozen=True)
class Timing:
    first: float  # with compilation
    seconds: float  # the median of the later calls
    answer: Any  # of the first call


@dataclasses.dataclass(frozen=True)
class Process:
    seconds: float
    gigabytes: float  # at its peak
    last_line: str  # of what it printed


def race(
    title: str, contenders: Mapping[str, Callable[[], Any]], repeats: int, *, warm: bool = False
) -> dict[str, Timing]:
    """The contenders take turns, so that a drift in the machine's speed hits them alike.

    With `warm`, a turn is three calls, and its first, which wins its memory back, does not count.
    """
    note(f"Timing {title}: {', '.join(contenders)}")
    firsts = {name: _timed(call) for name, call in contenders.items()}
    later: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(-(-repeats // 2) if warm else repeats):
        for name, call in contenders.items():
            time.sleep(0.05)  # the last library's threads spin for a moment
            if warm:
                _timed(call)
            later[name] += [_timed(call)[0] for _ in range(2 if warm else 1)]
    return {
        name: Timing(first, statistics.median(later[name]), answer)
        for name, (first, answer) in firsts.items()
    }


def compared(title: str, timings: Mapping[str, Timing], **tolerance: float) -> list[list[str]]:
    """A row of `COMPARED` for each contender. Each one's answer must be close to ours."""
    answers = {name: float(jax.tree.leaves(x.answer)[0]) for name, x in timings.items()}
    if not all(math.isclose(x, answers["tsmix"], **tolerance) for x in answers.values()):
        raise FloatingPointError(f"the answers of {title} differ: {answers}")
    rows = []
    for name, x in timings.items():
        ratio = x.seconds / timings["tsmix"].seconds
        times = f"{x.first:.2f}", f"{x.seconds:.4f}", f"{ratio:.2f}"
        rows.append([name, *times, f"{answers[name]:.5f}"])
    return rows


def run_python(arguments: Sequence[object], checkout: Path | None = None) -> Process:
    """A fresh process with no compiled programs. It may use the tsmix of another `checkout`."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", _MEASURE, *map(str, arguments)]
    run = subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True)
    if run.returncode:
        raise OSError(f"a timed process failed: {' '.join(run.stderr.splitlines()[-1:])}")
    *printed, measured = run.stdout.splitlines()
    seconds, gigabytes = map(float, measured.split())
    return Process(seconds, gigabytes, printed[-1] if printed else "")


@contextlib.contextmanager
def answering(arguments: Sequence[object], checkout: Path) -> Iterator[Callable[[], float]]:
    """A process of another checkout, as a contender.

    It prints a line once it is ready, and then a number for each line that it reads.
    """
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    with subprocess.Popen(command, env=environment, cwd=checkout, **pipes) as process:

        def read() -> str:
            line = process.stdout.readline()  # type: ignore[union-attr]
            if not line:
                raise OSError(f"the process of {checkout} failed")
            return line

        def ask() -> float:
            print(file=process.stdin)
            return float(read())

        read()
        yield ask


def overconfident_model(num_rows: int, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Labels follow the softmax of the logits at T = 1.7."""
    random = np.random.default_rng(0)
    logits = random.standard_normal((num_rows, num_classes), np.float32)
    logits *= 1.5 * math.log(num_classes)
    labels = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    return 1.7 * logits, labels.astype(np.int32)


def installed(package: str) -> bool:
    found = importlib.util.find_spec(package) is not None
    if not found:
        note(f'Skipping {package}, which is not installed; see the extra "speed".')
    return found


def torch_device() -> str | None:
    """PyTorch's name for JAX's device; None if it is not installed or cannot use that."""
    if not installed("torch"):
        return None
    import torch

    backend = jax.default_backend()
    if backend == "cpu" or (backend == "gpu" and torch.cuda.is_available()):
        return "cpu" if backend == "cpu" else "cuda"
    note(f"Skipping PyTorch, which cannot use this {backend.upper()}.")
    return None


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer

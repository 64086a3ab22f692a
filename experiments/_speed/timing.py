"""Times contenders side by side."""

import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from tsmix._src.console.command import note


@dataclasses.dataclass(frozen=True)
class Timing:
    first: float  # with compilation
    seconds: float  # the median of the later calls
    answer: Any  # of the first call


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
            later[name] += [_timed(call)[0] for _ in range(1 + 2 * warm)][warm:]
    return {
        name: Timing(first, statistics.median(later[name]), answer)
        for name, (first, answer) in firsts.items()
    }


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

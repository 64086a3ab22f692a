"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tsmix._src.console.command import note

_SECONDS_BETWEEN_LINES = 15


@dataclasses.dataclass
class Meter:
    total: int
    bar: Any = None  # rich's, with one task
    done: int = 0
    timed: int = 0  # the units since `first_time`
    first_time: float | None = None
    last_line: float = -math.inf

    def extend(self, units: int) -> None:
        self.total += units

    def skip(self, units: int) -> None:
        """Counts work that an earlier process did, which tells nothing of the speed."""
        self.done += units

    def advance(self, description: str, units: int = 1) -> None:
        now = time.monotonic()
        self.done += units
        left = ""
        if self.first_time is None:
            self.first_time = now  # the first unit includes compilation
        else:
            self.timed += units
            seconds = (now - self.first_time) / self.timed * (self.total - self.done)
            left = f"about {duration(seconds)} left"
        if self.bar is not None:
            (task,) = self.bar.task_ids
            counts = {"total": self.total, "completed": self.done}
            self.bar.update(task, description=description, left=left, **counts)
        elif now - self.last_line >= _SECONDS_BETWEEN_LINES:
            self.last_line = now
            note(f"[{self.done / self.total:4.0%}] {description}" + (f"; {left}" if left else ""))


@contextlib.contextmanager
def meter(total: int) -> Iterator[Meter]:
    if not sys.stderr.isatty():
        yield Meter(total)
        return
    import rich.console  # which is slow, and only a terminal needs it
    import rich.progress

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.fields[left]}"),
        console=rich.console.Console(stderr=True),
        refresh_per_second=2,
        transient=True,
    ) as bar:
        bar.add_task("Starting", total=total, left="")
        yield Meter(total, bar)


@contextlib.contextmanager
def stage(title: str) -> Iterator[Callable[[float], None]]:
    """Takes the share that is done. It shows nothing unless the stage turns out to be slow."""
    start = time.monotonic()
    shown = None
    patience = 0.3 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    with contextlib.ExitStack() as stack:

        def update(share: float) -> None:
            nonlocal shown
            if shown is None and time.monotonic() - start > patience:
                shown = stack.enter_context(meter(1000))
            if shown is not None and int(1000 * share) > shown.done:
                shown.advance(title, int(1000 * share) - shown.done)

        yield update


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"

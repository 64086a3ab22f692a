"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tsmix._src.console.command import note

_SECONDS_BETWEEN_LINES = 15


class Meter:
    def __init__(self, total: int, bar: Any) -> None:
        self._total, self._bar = total, bar
        self._done = self._timed = 0
        self._first_time: float | None = None
        self._last_line = -float("inf")
        if bar is not None:
            self._task = bar.add_task("Starting", total=total, left="")

    def extend(self, units: int) -> None:
        self._total += units

    def skip(self, units: int) -> None:
        """Counts work that an earlier process did, which tells nothing of the speed."""
        self._done += units

    def advance(self, description: str, units: int = 1) -> None:
        now = time.monotonic()
        self._done += units
        left = ""
        if self._first_time is None:
            self._first_time = now  # the first unit includes compilation
        else:
            self._timed += units
            seconds = (now - self._first_time) / self._timed * (self._total - self._done)
            left = f"about {duration(seconds)} left"
        if self._bar is not None:
            self._bar.update(
                self._task,
                total=self._total,
                completed=self._done,
                description=description,
                left=left,
            )
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            note(f"[{self._done / self._total:4.0%}] {description}" + (f"; {left}" if left else ""))


@contextlib.contextmanager
def meter(total: int) -> Iterator[Meter]:
    if not sys.stderr.isatty():
        yield Meter(total, None)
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
        yield Meter(total, bar)


@contextlib.contextmanager
def stage(title: str) -> Iterator[Callable[[float], None]]:
    """Takes the share that is done. It shows nothing unless the stage turns out to be slow."""
    start, shown, done = time.monotonic(), None, 0
    patience = 0.3 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    with contextlib.ExitStack() as stack:

        def update(share: float) -> None:
            nonlocal shown, done
            if shown is None and time.monotonic() - start > patience:
                shown = stack.enter_context(meter(1000))
            units = int(1000 * share) - done
            if shown is not None and units > 0:
                shown.advance(title, units)
                done += units

        yield update


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"

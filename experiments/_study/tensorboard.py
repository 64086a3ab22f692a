"""Logs a run's curve for TensorBoard."""

import contextlib
import importlib.util
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from experiments._study.plan import Point


def require_writer() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise ValueError(
            '--tensorboard needs tensorboardX; in the clone, pip install ".[tensorboard]"'
        )


@contextlib.contextmanager
def curve_log(path: Path, so_far: Sequence[Point]) -> Iterator[Callable[[Point], None]]:
    """It starts afresh from `so_far`, so that a resumed run has each epoch once."""
    from tensorboardX import SummaryWriter

    def log(point: Point) -> None:
        for name in sorted(point.keys() - {"epoch"}):
            writer.add_scalar(name, point[name], point["epoch"])
        writer.flush()

    shutil.rmtree(path, ignore_errors=True)
    with SummaryWriter(str(path.resolve())) as writer:
        for point in so_far:
            log(point)
        yield log

"""Steps on images, each library in a process that imports no other: peak memory, and time."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from experiments._speed.processes import seconds_and_gigabytes
from experiments._study.allocator import keep_freed_memory
from tsmix._src.console.command import note
from tsmix._src.console.tables import Table

_SHAPE = 500, 32, 32, 3


def measure_own_processes(names: list[str]) -> Table:
    import jax
    from flax.traverse_util import flatten_dict

    from tsmix.models import ResNeXt

    note(f"Measuring peak memory: {', '.join(names)}")
    params = jax.eval_shape(ResNeXt(10).init, jax.random.key(0), np.ones(_SHAPE))["params"]
    with tempfile.TemporaryDirectory() as folder:
        shapes = {key: x.shape for key, x in flatten_dict(params, sep="/").items()}
        np.savez(Path(folder, "shapes.npz"), **shapes)

        def measure(name: str, allocator: str) -> list[str]:
            _, peak = seconds_and_gigabytes(["-m", __name__, name, allocator, folder])
            return [f"{peak:.2f}", Path(folder, "seconds").read_text()]

        rows = [(name, *measure(name, "keeping"), *measure(name, "default")) for name in names]
    header = ("", "Keeping freed memory: peak GB", "Step, s", "Default: peak GB", "Step, s")
    return Table("A process that takes three steps on images, by glibc's setting", header, rows)


def _take_steps(name: str, allocator: str, folder: str) -> None:
    if allocator == "keeping":
        keep_freed_memory()
    images, labels = np.random.default_rng(0).random(_SHAPE, np.float32), np.zeros(500, np.int32)
    if name == "tsmix":
        from experiments._speed.training_step import Stepper

        step: Any = Stepper.start(images, labels, 10)
    else:
        from experiments._speed.torch_resnext import torch_resnext, torch_step

        params: dict[str, Any] = {}
        for key, shape in np.load(Path(folder, "shapes.npz")).items():
            *modules, leaf = key.split("/")
            node = params
            for module in modules:
                node = node.setdefault(module, {})
            node[leaf] = np.broadcast_to(np.float32(0.01), shape)
        model = torch_resnext(params, (3, 4, 6, 3), 32)
        step = torch_step(model, images, labels, channels_last="channels-last" in name)
    step()
    started = time.perf_counter()
    step()
    step()
    Path(folder, "seconds").write_text(f"{(time.perf_counter() - started) / 2:.2f}")


if __name__ == "__main__":
    _take_steps(*sys.argv[1:])

"""The peak memory of training on images. Each library gets a process that imports no other."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from experiments._speed.processes import seconds_and_gigabytes
from tsmix._src.cli.command import note
from tsmix._src.cli.tables import Table

_SHAPE = 500, 32, 32, 3


def measure_memory(names: list[str]) -> Table:
    import jax
    from flax.traverse_util import flatten_dict

    from tsmix.models import ResNeXt

    note(f"Measuring peak memory: {', '.join(names)}")
    params = jax.eval_shape(ResNeXt(10).init, jax.random.key(0), np.ones(_SHAPE))["params"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shapes.npz")
        np.savez(path, **{key: x.shape for key, x in flatten_dict(params, sep="/").items()})
        rows = [
            (name, f"{seconds_and_gigabytes(['-m', __name__, name, str(path)])[1]:.2f}")
            for name in names
        ]
    return Table("Peak memory of a process that takes three steps on images", ("", "GB"), rows)


def _take_steps(name: str, shapes: str) -> None:
    images, labels = np.random.default_rng(0).random(_SHAPE, np.float32), np.zeros(500, np.int32)
    if name == "tsmix":
        from experiments._speed.training_step import Stepper

        step: Any = Stepper.start(images, labels, 10)
    else:
        from experiments._speed.torch_resnext import torch_resnext, torch_step

        params: dict[str, Any] = {}
        for key, shape in np.load(shapes).items():
            *modules, leaf = key.split("/")
            node = params
            for module in modules:
                node = node.setdefault(module, {})
            node[leaf] = np.broadcast_to(np.float32(0.01), shape)
        model = torch_resnext(params, (3, 4, 6, 3), 32)
        step = torch_step(model, images, labels, channels_last="channels-last" in name)
    for _ in range(3):
        step()


if __name__ == "__main__":
    _take_steps(*sys.argv[1:])

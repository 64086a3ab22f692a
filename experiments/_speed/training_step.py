"""One Adam step of ResNeXt-50, beside PyTorch and stock Flax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from experiments._speed.timing import installed, race
from tsmix import models, training
from tsmix._src.cli.tables import Table


def time_training_step(
    side: int, num_classes: int, repeats: int, *, stock_flax: bool
) -> tuple[Table, float]:
    """The table, and the seconds of our step."""
    random = np.random.default_rng(0)
    images = random.standard_normal((500, side, side, 3), np.float32)
    labels = random.integers(num_classes, size=500, dtype=np.int32)
    model, optimizer = models.ResNeXt(num_classes), optax.adam(1e-3)
    variables = training.init_state(jax.random.key(0), model, optimizer, images).variables

    def flax_step(module: models.ResNeXt) -> Callable[[], float]:
        step = training.make_train_step(module, optimizer, num_classes=num_classes, d=0)
        state = training.TrainState.create(variables, optimizer)

        def call() -> float:
            nonlocal state
            state, metrics = jax.block_until_ready(step(state, (images, labels), jax.random.key(0)))
            return float(metrics["loss"])

        return call

    contenders: dict[str, Any] = {"tsmix": flax_step(model)}
    if installed("torch"):
        from experiments._speed.torch_resnext import torch_resnext, torch_step

        build = functools.partial(torch_resnext, variables["params"], model.depths, model.groups)
        for name, channels_last in (("PyTorch, default", False), ("PyTorch, channels-last", True)):
            contenders[name] = torch_step(build(), images, labels, channels_last=channels_last)
    title = f"ResNeXt-50 step, {side}x{side} inputs, batch 500, float32"
    timings = race(title, contenders, repeats)
    if stock_flax:  # once is enough at its speed
        timings |= race(title, {"Stock Flax": flax_step(model.clone(convolutions="native"))}, 1)

    ours = timings["tsmix"]
    for name, timing in timings.items():
        if not math.isclose(timing.answer, ours.answer, rel_tol=5e-3):
            raise FloatingPointError(f"{name}'s loss is {timing.answer}, but ours {ours.answer}")
    rows = [
        (
            name,
            f"{t.first:.1f}",
            f"{t.seconds:.2f}",
            f"{t.seconds / ours.seconds:.2f}",
            f"{t.answer:.4f}",
        )
        for name, t in timings.items()
    ]
    header = ("", "First call, s", "Step, s", "Time / tsmix", "First loss")
    return Table(title, header, rows), ours.seconds

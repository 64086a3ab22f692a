"""One Adam step of ResNeXt-50, beside PyTorch and stock Flax."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
import optax

from experiments._speed import breakdown
from experiments._speed.timing import race, torch_device
from tsmix import models, training
from tsmix._src.console.tables import Table

TORCH_LAYOUTS = ("PyTorch, default", "PyTorch, channels-last")
_ADAM = optax.adam(1e-3)


@dataclasses.dataclass
class Stepper:
    """Each call takes one more step on the same batch, and gives its loss."""

    step: Any
    state: training.TrainState
    batch: tuple[jax.Array, jax.Array]

    @classmethod
    def start(
        cls, images: np.ndarray, labels: np.ndarray, classes: int, **options: Any
    ) -> "Stepper":
        model = models.ResNeXt(classes, **options)
        step = training.make_train_step(model, _ADAM, num_classes=classes, d=0)
        state = training.init_state(jax.random.key(0), model, _ADAM, images)
        return cls(step, state, jax.device_put((images, labels)))  # as PyTorch's batch is

    def __call__(self) -> float:
        outcome = self.step(self.state, self.batch, jax.random.key(0))
        self.state, metrics = jax.block_until_ready(outcome)
        return float(metrics["loss"])


def time_training_step(
    side: int, num_classes: int, repeats: int, *, stock_flax: bool
) -> tuple[list[Table], float]:
    """The tables, and the seconds of our step."""
    random = np.random.default_rng(0)
    images = random.standard_normal((500, side, side, 3), np.float32)
    labels = random.integers(num_classes, size=500, dtype=np.int32)
    tuned = Stepper.start(images, labels, num_classes)
    contenders: dict[str, Any] = {"tsmix": tuned}
    if device := torch_device():
        from experiments._speed.torch_resnext import torch_resnext, torch_step

        model = models.ResNeXt(num_classes)
        params = jax.tree.map(np.array, tuned.state.variables["params"])
        build = functools.partial(torch_resnext, params, model.depths, model.groups)
        for name, channels_last in zip(TORCH_LAYOUTS, (False, True), strict=True):
            contenders[name] = torch_step(
                build(), images, labels, channels_last=channels_last, device=device
            )
    title = f"ResNeXt-50 step, {side}x{side} inputs, batch 500, float32"
    timings = race(title, contenders, repeats, warm=True)
    if stock_flax and jax.default_backend() == "cpu":  # elsewhere it is ours
        stock = Stepper.start(images, labels, num_classes, convolutions="native")
        timings |= race(title, {"Stock Flax": stock}, 1)

    ours, rows = timings["tsmix"], []
    for name, t in timings.items():
        if not math.isclose(t.answer, ours.answer, rel_tol=5e-3):
            raise FloatingPointError(f"{name}'s loss is {t.answer}, but ours {ours.answer}")
        ratio = t.seconds / ours.seconds
        rows.append((name, f"{t.first:.1f}", f"{t.seconds:.2f}", f"{ratio:.2f}", f"{t.answer:.4f}"))
    tables = [Table(title, ("", "First call, s", "Step, s", "Time / tsmix", "First loss"), rows)]
    if jax.default_backend() == "cpu":
        tables.append(_breakdown(tuned, ours.seconds, repeats))
    return tables, ours.seconds


def _breakdown(tuned: Stepper, seconds: float, repeats: int) -> Table:
    jaxpr = jax.make_jaxpr(tuned.step)(tuned.state, tuned.batch, jax.random.key(0))
    flops, rate = breakdown.product_flops(jaxpr.jaxpr), breakdown.matrix_rate(repeats)
    shares = breakdown.time_by_kind(tuned)
    header = ["GFLOP", "Machine's GFLOP/s", "Share reached", *(f"In {kind}" for kind in shares)]
    row = [f"{flops / 1e9:.0f}", f"{rate / 1e9:.0f}", f"{flops / seconds / rate:.0%}"]
    row += [f"{share:.0%}" for share in shares.values()]
    return Table("That step's matrix products, and where its time goes", header, [row])

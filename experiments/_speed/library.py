"""The temperature fit, the ECE and the loss, beside the installed peers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tsmix
from experiments._speed.timing import installed, race, torch_device
from tsmix._src.console.tables import Table

Contenders = dict[str, Callable[[], Any]]
_OURS: dict[str, Callable[..., Any]] = {
    "fit_temperature": lambda logits, labels: tsmix.fit_temperature(logits, labels).temperature,
    "ECE from logits": tsmix.expected_calibration_error,
    "Loss and gradient": jax.jit(
        jax.value_and_grad(lambda z, y: tsmix.softmax_cross_entropy(z, y).mean())
    ),
}


def time_library(num_rows: int, num_classes: int, repeats: int) -> list[Table]:
    logits, labels = overconfident_model(num_rows, num_classes)
    on_device = jnp.asarray(logits), jnp.asarray(labels)
    size = f"{num_rows:,} x {num_classes:,}"
    peers = {
        "fit_temperature": _temperature_peers(logits, labels),
        "ECE from logits": _ece_peers(logits, labels),
        "Loss and gradient": _loss_peers(*on_device),
    }
    rows = []
    for task, ours in _OURS.items():
        contenders: Contenders = {"tsmix": functools.partial(ours, *on_device), **peers[task]}
        turns = repeats if task == "fit_temperature" else 3 * repeats
        timings = race(f"{task} at {size}", contenders, turns)
        answers = {name: float(jax.tree.leaves(t.answer)[0]) for name, t in timings.items()}
        for name, timing in timings.items():
            # torchmetrics' float32 sums drift by about 3e-4 at a million rows.
            if not math.isclose(answers[name], answers["tsmix"], abs_tol=1e-3):
                raise FloatingPointError(f"the answers of {task} at {size} differ: {answers}")
            ratio = timing.seconds / timings["tsmix"].seconds
            times = f"{timing.first:.2f}", f"{timing.seconds:.4f}", f"{ratio:.2f}"
            rows.append((task if name == "tsmix" else "", name, *times, f"{answers[name]:.5f}"))
    header = ("Task", "Library", "First call, s", "Time, s", "Time / tsmix", "Answer")
    return [Table(f"{size} logits", header, rows), _growth(size, *on_device, repeats)]


def count_compilations() -> Table:
    """In calls on 20 numbers of rows. A first call's own are counted too."""
    logits, labels = overconfident_model(20_000, 10)
    tasks = {name: _OURS[name] for name in ("fit_temperature", "ECE from logits")}
    tasks |= {"evaluate": tsmix.evaluate}
    tasks |= {"A curve": functools.partial(tsmix.fit_calibrator, method="curve")}
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: events.append(event)
    )
    rows = []
    for task, ours in tasks.items():
        jax.clear_caches()
        counts = []
        for count in range(1000, 20_001, 1000):
            events.clear()
            ours(logits[:count], labels[:count])
            counts.append(sum(name.endswith("backend_compile_duration") for name in events))
        rows.append((task, str(np.count_nonzero(counts)), str(sum(counts))))
    header = "Task", "Calls that compiled", "Programs"
    return Table("20 calls, on 1,000 to 20,000 rows of 10 classes", header, rows)


def _growth(size: str, logits: jax.Array, labels: jax.Array, repeats: int) -> Table:
    """Both sizes are too large for the cache, or the ratio would measure the cache."""
    larger = jnp.tile(logits, (10, 1)), jnp.tile(labels, 10)
    rows = []
    for task, ours in _OURS.items():
        contenders: Contenders = {
            "these rows": functools.partial(ours, logits, labels),
            "ten times as many": functools.partial(ours, *larger),
        }
        small, large = race(f"{task} at {size}", contenders, repeats).values()
        memory: Any = jax.jit(ours).lower(logits, labels).compile().memory_analysis()
        extra = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / logits.nbytes
        rows.append((task, f"{large.seconds / small.seconds:.1f}", f"{extra:.2f}"))
    header = ("Task", "Time for 10 times the rows", "Extra memory / logits")
    return Table(f"Growth from {size}", header, rows)


def overconfident_model(num_rows: int, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Labels follow the softmax of the logits at T = 1.7."""
    random = np.random.default_rng(0)
    logits = random.standard_normal((num_rows, num_classes), np.float32)
    logits *= 1.5 * math.log(num_classes)
    labels = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    return 1.7 * logits, labels.astype(np.int32)


def _temperature_peers(logits: np.ndarray, labels: np.ndarray) -> Contenders:
    peers: Contenders = {}
    if installed("sklearn"):
        # What CalibratedClassifierCV(method="temperature") runs, less its cross-validation.
        from sklearn.calibration import _TemperatureScaling

        peers["scikit-learn"] = lambda: 1 / _TemperatureScaling().fit(logits, labels).beta_
    if installed("probmetrics") and (device := torch_device()):
        import torch
        from probmetrics.calibrators import TemperatureScalingCalibrator
        from probmetrics.distributions import CategoricalLogits

        predictions = CategoricalLogits(torch.tensor(logits, device=device))
        targets = torch.tensor(labels, device=device).long()

        def probmetrics() -> float:
            calibrator = TemperatureScalingCalibrator()
            calibrator.fit_torch(predictions, targets)
            return 1 / calibrator.invtemp_

        peers["probmetrics"] = probmetrics
    return peers


def _ece_peers(logits: np.ndarray, labels: np.ndarray) -> Contenders:
    if not (installed("torchmetrics") and (device := torch_device())):
        return {}
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    tensors = torch.tensor(logits, device=device), torch.tensor(labels, device=device).long()
    return {"torchmetrics": lambda: multiclass_calibration_error(*tensors, logits.shape[1]).item()}


def _loss_peers(logits: jax.Array, labels: jax.Array) -> Contenders:
    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return {"optax": functools.partial(jax.jit(jax.value_and_grad(loss)), logits, labels)}

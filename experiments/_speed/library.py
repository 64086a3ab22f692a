"""The jitted functions beside the installed peers: on arrays, and on distilgpt2's next tokens."""

import functools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tsmix
from experiments._speed.timing import (
    COMPARED,
    compared,
    installed,
    overconfident_model,
    race,
    run_python,
    torch_device,
)
from tsmix._src.console.command import note
from tsmix._src.console.tables import Table

_MODEL = "distilbert/distilgpt2"
_BATCHES = 12
_TEXTS = 8
Batches = Iterator[tuple[Any, Any]]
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
        # torchmetrics' float32 sums drift by about 3e-4 at a million rows.
        rows += [[task, *row] for row in compared(task, timings, abs_tol=1e-3)]
    return [Table(f"{size} logits", ("Task", *COMPARED), rows), _growth(size, *on_device, repeats)]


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


def _temperature_peers(logits: np.ndarray, labels: np.ndarray) -> Contenders:
    peers: Contenders = {}
    if installed("sklearn"):
        # What CalibratedClassifierCV(method="temperature") runs, less its cross-validation.
        from sklearn.calibration import _TemperatureScaling

        peers["scikit-learn"] = lambda: 1 / _TemperatureScaling().fit(logits, labels).beta_
    device = torch_device()
    if device and installed("probmetrics"):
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
    device = torch_device()
    if not (device and installed("torchmetrics")):
        return {}
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    tensors = torch.tensor(logits, device=device), torch.tensor(labels, device=device).long()
    return {"torchmetrics": lambda: multiclass_calibration_error(*tensors, logits.shape[1]).item()}


def _loss_peers(logits: jax.Array, labels: jax.Array) -> Contenders:
    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return {"optax": functools.partial(jax.jit(jax.value_and_grad(loss)), logits, labels)}


def time_language_model(repeats: int) -> list[Table]:
    """Batches differ in length. Each contender makes a first call, in a process of its own."""
    if not (torch_device() and installed("transformers")):
        return []
    rows = []
    for task, contenders in _TASKS.items():
        note(f"Timing {task} of distilgpt2: {', '.join(contenders)}")
        turns = [[_in_own_process(task, name) for name in contenders] for _ in range(repeats)]
        (ours, answer, tokens), (theirs, their_answer, _) = np.median(turns, axis=0)
        if not math.isclose(answer, their_answer, rel_tol=1e-3):
            raise FloatingPointError(f"the answers of {task} differ: {answer} and {their_answer}")
        rows.append((task, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", f"{answer:.5f}"))
    title = f"distilgpt2, {_BATCHES} batches, {tokens:,.0f} tokens; the model's time is left out"
    return [Table(title, ("Task", "tsmix, s", "Plain PyTorch, s", "Ours / its", "Answer"), rows)]


def _our_metrics(batches: Batches) -> float:
    state = tsmix.init_metrics()
    for logits, labels in batches:
        state = tsmix.update_metrics(state, logits, labels, mask=labels != -100)
        jax.block_until_ready(state)  # or its work would be counted as the model's
    return float(tsmix.compute_metrics(state)["ece"])


def _torch_metrics(batches: Batches) -> float:
    """Accuracy, NLL, Brier score and ECE."""
    import torch

    sums = torch.zeros(3)
    residuals = torch.zeros(15)
    count = 0
    for logits, labels in batches:
        log_probs, labels = logits[labels != -100].log_softmax(-1), labels[labels != -100]
        probs = log_probs.exp()
        own = log_probs.gather(1, labels[:, None])[:, 0]
        confidence, predicted = probs.max(-1)
        correct = (predicted == labels).float()
        brier = probs.square().sum(-1) - 2 * own.exp() + 1
        sums += torch.stack([correct.sum(), -own.sum(), brier.sum()])
        residuals.index_add_(0, (confidence * 15).ceil().long() - 1, confidence - correct)
        count += len(labels)
    return residuals.abs().sum().item() / count


def _our_temperature(batches: Batches) -> float:
    rows = ({"logits": x, "labels": y, "mask": y != -100} for x, y in batches)
    return float(tsmix.fit_temperature_from_batches(rows).temperature)


def _torch_temperature(batches: Batches) -> float:
    """The usual recipe, which holds all the logits."""
    import torch

    kept = [(logits[labels != -100], labels[labels != -100]) for logits, labels in batches]
    count = sum(len(labels) for _, labels in kept)
    inverse = torch.ones((), requires_grad=True)
    optimizer = torch.optim.LBFGS([inverse], line_search_fn="strong_wolfe", tolerance_grad=1e-3)

    def closure() -> float:
        optimizer.zero_grad()
        total = 0.0
        for logits, labels in kept:
            loss = torch.nn.functional.cross_entropy(logits * inverse, labels, reduction="sum")
            (loss / count).backward()
            total += loss.item() / count
        return total

    optimizer.step(closure)
    return 1 / inverse.item()


_TASKS: dict[str, dict[str, Callable[[Batches], float]]] = {
    "Metrics": {"tsmix": _our_metrics, "PyTorch": _torch_metrics},
    "Temperature": {"tsmix": _our_temperature, "PyTorch": _torch_temperature},
}


def _in_own_process(task: str, name: str) -> list[float]:
    return json.loads(run_python(["-m", __name__, task, name]).last_line)


def _measure(task: str, name: str) -> tuple[float, float, int]:
    """The seconds, the answer and the tokens. Compiling counts; imports and the model do not."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tsmix import fit_temperature_from_batches, update_metrics  # noqa: F401

    if torch_device() != "cpu":
        torch.set_default_device(torch_device())
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(_MODEL)
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    texts = list(dict.fromkeys(x for x in paragraphs if 150 < len(x) < 500))
    model_seconds = 0.0
    tokens = 0

    def batches() -> Batches:
        nonlocal model_seconds, tokens
        for start in range(0, _BATCHES * _TEXTS, _TEXTS):
            started = time.perf_counter()
            inputs = tokenizer(texts[start : start + _TEXTS], padding=True, return_tensors="pt")
            with torch.no_grad():
                logits = model(**inputs).logits[:, :-1]
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)[:, 1:]
            tokens += int((labels != -100).sum())
            model_seconds += time.perf_counter() - started
            yield logits, labels

    started = time.perf_counter()
    answer = _TASKS[task][name](batches())
    return time.perf_counter() - started - model_seconds, answer, tokens


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))

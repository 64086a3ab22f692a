"""distilgpt2's next tokens, in batches of differing lengths, beside plain PyTorch.

Each contender has a process of its own, so that its time is that of a first call.
"""

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

from tsmix._src.console.command import note
from tsmix._src.console.tables import Table

_MODEL, _BATCHES, _TEXTS = "distilbert/distilgpt2", 12, 8
Batches = Iterator[tuple[Any, Any]]


def time_language_model(repeats: int) -> list[Table]:
    from experiments._speed.timing import installed, torch_device

    if not (torch_device() and installed("transformers")):
        return []
    rows = []
    for task, contenders in _TASKS.items():
        note(f"Timing {task} of distilgpt2: {', '.join(contenders)}")
        turns = [{name: _in_own_process(task, name) for name in contenders} for _ in range(repeats)]
        runs = {
            name: {key: statistics.median(x[name][key] for x in turns) for key in turns[0][name]}
            for name in contenders
        }
        for name, run in runs.items():
            if not math.isclose(run["answer"], runs["tsmix"]["answer"], rel_tol=1e-3):
                raise FloatingPointError(f"the answers of {task} differ: {runs}")
            cells = []
            for key in ("loop", "own", "own_cpu"):
                cells += [f"{run[key]:.1f}", f"{run[key] / runs['PyTorch'][key]:.2f}"]
            rows.append((task if name == "tsmix" else "", name, *cells, f"{run['answer']:.5f}"))
    header = ["Task", "Library"]
    for title in ("With the model, s", "Without it, s", "Without it, CPU s"):
        header += [title, "/ PyTorch"]
    title = f"distilgpt2, {_BATCHES} batches, {runs['tsmix']['tokens']:,.0f} tokens, the first call"
    return [Table(title, (*header, "Answer"), rows)]


def _our_metrics(batches: Batches) -> float:
    import tsmix

    state = tsmix.init_metrics()
    for logits, labels in batches:
        state = tsmix.update_metrics(state, logits, labels, mask=labels != -100)
        _wait(state)  # or its work would be counted as the model's
    return float(tsmix.compute_metrics(state)["ece"])


def _torch_metrics(batches: Batches) -> float:
    """Accuracy, NLL, Brier score and ECE."""
    import torch

    sums, residuals, count = torch.zeros(3), torch.zeros(15), 0
    for logits, labels in batches:
        log_probs, labels = logits[labels != -100].log_softmax(-1), labels[labels != -100]
        probs, own = log_probs.exp(), log_probs.gather(1, labels[:, None])[:, 0]
        confidence, predicted = probs.max(-1)
        correct = (predicted == labels).float()
        brier = probs.square().sum(-1) - 2 * own.exp() + 1
        sums += torch.stack([correct.sum(), -own.sum(), brier.sum()])
        residuals.index_add_(0, (confidence * 15).ceil().long() - 1, confidence - correct)
        count += len(labels)
    return residuals.abs().sum().item() / count


def _our_temperature(batches: Batches) -> float:
    import tsmix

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


def _wait(state: Any) -> None:
    import jax

    jax.block_until_ready(state)


def _in_own_process(task: str, name: str) -> dict[str, float]:
    run = subprocess.run([sys.executable, "-m", __name__, task, name], capture_output=True)
    if run.returncode:
        raise OSError(f"{_MODEL} could not be timed: {run.stderr.decode().splitlines()[-1]}")
    return json.loads(run.stdout)


def _measure(task: str, name: str) -> dict[str, float]:
    """Imports and the loading of the model are not counted. Compiling is."""
    import jax
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from experiments._speed.timing import torch_device
    from tsmix import fit_temperature  # noqa: F401  (it imports the library)

    if (device := torch_device()) != "cpu":
        torch.set_default_device(device)
    jax.config.update("jax_enable_compilation_cache", False)
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(_MODEL)
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    texts = list(dict.fromkeys(x for x in paragraphs if 150 < len(x) < 500))
    in_model = {"wall": 0.0, "cpu": 0.0, "tokens": 0}

    def batches() -> Batches:
        for start in range(0, _BATCHES * _TEXTS, _TEXTS):
            wall, cpu = time.perf_counter(), time.process_time()
            inputs = tokenizer(texts[start : start + _TEXTS], padding=True, return_tensors="pt")
            with torch.no_grad():
                logits = model(**inputs).logits[:, :-1]
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)[:, 1:]
            in_model["tokens"] += int((labels != -100).sum())
            in_model["wall"] += time.perf_counter() - wall
            in_model["cpu"] += time.process_time() - cpu
            yield logits, labels

    wall, cpu = time.perf_counter(), time.process_time()
    answer = _TASKS[task][name](batches())
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    times = {"loop": wall, "own": wall - in_model["wall"], "own_cpu": cpu - in_model["cpu"]}
    return times | {"answer": answer, "tokens": in_model["tokens"]}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))

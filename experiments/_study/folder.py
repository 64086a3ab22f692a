"""A study's output folder: its configuration, its finished runs and its results."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import tsmix
from experiments._study.methods import file_name, parse_method
from tsmix.storage import locked, read_json, replacing, write_json

FORMAT = 1
_OUTPUTS = ("runs", "figures", "table.md")


def run_name(condition: str, method: str, seed: int) -> str:
    return f"{condition}-{file_name(method)}-seed{seed}"


def run_path(study: Path, condition: str, method: str, seed: int) -> Path:
    return study / "runs" / run_name(condition, method, seed)


def open_study(path: Path, config: dict[str, Any]) -> None:
    """Starts the folder, or adds seeds, methods and calibrators; another change is refused."""
    _merged_config(path, config)  # a refused folder is not even given a lock file
    with writable(path, wait=True):
        if saved_config(path) is None:
            write_results(path, config, [])
        else:
            update_results(path, config=_merged_config(path, config))


@contextlib.contextmanager
def writable(path: Path, *, wait: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path, wait=wait))
        except BlockingIOError:
            raise
        except OSError as error:
            raise OSError(f"cannot write to the output folder {path}: {error.strerror}") from error
        yield


def saved_config(path: Path) -> dict[str, Any] | None:
    """The configuration that a folder holds. Somebody else's files are never overwritten."""
    # In this order, since a shard that starts meanwhile writes results.json first.
    others = [name for name in _OUTPUTS if (path / name).exists()]
    if (path / "results.json").exists():
        return read_results(path)["config"]
    if others:
        raise ValueError(f"{path} holds {others[0]} but no results.json; choose another --out")
    return None


def require_same(path: Path, saved: dict[str, Any], config: dict[str, Any], *free: str) -> None:
    for name in config | saved:
        if name not in free and saved.get(name) != config.get(name):
            there, here = (x.get(name, "the default") for x in (saved, config))
            raise ValueError(
                f"{path} holds another configuration: {name} is {there} there "
                f"and {here} here; choose another --out"
            )


def read_results(path: Path) -> dict[str, Any]:
    file = path / "results.json"
    results = read_json(file, newest=FORMAT, what="a tsmix results file")
    if not isinstance(results.get("config"), dict) or not isinstance(results.get("rows"), list):
        raise ValueError(f"{file} is not a tsmix results file: it lacks config or rows")
    return results


def write_results(path: Path, config: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    results = {"format": FORMAT, "config": config, "environment": environment(), "rows": rows}
    write_json(path / "results.json", results)


def update_results(path: Path, **changes: Any) -> dict[str, Any]:
    results = read_results(path) | changes
    write_json(path / "results.json", results)
    return results


def read_run(path: Path) -> dict[str, Any] | None:
    """The record of a finished run, which is the last thing that a run writes."""
    file = path / "run.json"
    return read_json(file, newest=FORMAT, what="a tsmix run record") if file.exists() else None


def write_run(path: Path, record: dict[str, Any]) -> None:
    write_json(path / "run.json", {"format": FORMAT, "environment": environment()} | record)


def save_predictions(
    path: Path, split: str, protocol: str, logits: np.ndarray, labels: np.ndarray
) -> None:
    with replacing(path / f"{split}-{protocol}.npz") as file:
        np.savez(file, logits=logits, labels=labels, format=FORMAT)


def load_predictions(path: Path, split: str, protocol: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path / f"{split}-{protocol}.npz", allow_pickle=False) as arrays:
        return arrays["logits"], arrays["labels"]


def environment() -> dict[str, Any]:
    packages = ("jax", "flax", "optax", "orbax-checkpoint", "numpy")
    return {
        "tsmix": tsmix.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_count": os.cpu_count(),
        "device": jax.local_devices()[0].device_kind,
        "device_count": jax.device_count(),
        "process_count": jax.process_count(),
    }


def _merged_config(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    saved = saved_config(path)
    if saved is None:
        return config
    free = ["seeds", "methods", "calibrators", "preset"]
    if not (_has_regmixup(saved) and _has_regmixup(config)):
        free.append("regmixup_alpha")
    require_same(path, saved, config, *free)
    merged = (
        saved
        | config
        | {
            "seeds": max(saved["seeds"], config["seeds"]),
            "methods": sorted({*saved["methods"], *config["methods"]}, key=parse_method),
        }
    )
    calibrators = sorted({*saved.get("calibrators", []), *config.get("calibrators", [])})
    return merged | ({"calibrators": calibrators} if calibrators else {})


def _has_regmixup(config: dict[str, Any]) -> bool:
    return any(parse_method(name).family == "regmixup" for name in config["methods"])

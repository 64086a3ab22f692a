"""An experiment's output folder: its results.json, and a study's finished runs."""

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
from experiments._study.protocols import Labelled, Row
from experiments._study.settings import DEFAULTS, Config, file_name, parse_method
from tsmix.storage import locked, read_json, write_json

FORMAT = 1
STUDIES = ("gaussian", "benchmarks", "overlap")
Results = dict[str, Any]  # what results.json holds
_OUTPUTS = ("runs", "figures", "table.md")


def run_name(condition: str, method: str, seed: int) -> str:
    return f"{condition}-{file_name(method)}-seed{seed}"


def run_path(study: Path, condition: str, method: str, seed: int) -> Path:
    return study / "runs" / run_name(condition, method, seed)


def open_study(path: Path, config: Config) -> None:
    """Starts the folder, or adds seeds, methods and calibrators; another change is refused."""
    with opened(path, config, "seeds", "methods", "calibrators", "preset", wait=True) as saved:
        old = saved["config"]
        merged = old | config | {"seeds": max(old["seeds"], config["seeds"])}
        merged["methods"] = sorted({*old["methods"], *config["methods"]}, key=parse_method)
        merged["calibrators"] = sorted({*old["calibrators"], *config["calibrators"]})
        write_results(path, saved | {"config": merged})


@contextlib.contextmanager
def opened(path: Path, config: Config, *free: str, wait: bool = False) -> Iterator[Results]:
    """Locks the folder, and gives its results so far. Only the `free` settings may differ."""
    _results_so_far(path, config, free)  # a refused folder is not even given a lock file
    with writable(path, wait=wait):
        yield _results_so_far(path, config, free)


def _results_so_far(path: Path, config: Config, free: tuple[str, ...]) -> Results:
    """Somebody else's files are never overwritten."""
    # In this order, since a shard that starts meanwhile writes results.json first.
    others = [name for name in _OUTPUTS if (path / name).exists()]
    if not (path / "results.json").exists():
        if others:
            raise ValueError(f"{path} holds {others[0]} but no results.json; choose another --out")
        return new_results(config, [])
    results = read_results(path)
    saved = results["config"]
    if "regmixup_alpha" not in saved.keys() & config.keys():  # one of them has no RegMixup
        free += ("regmixup_alpha",)
    for name in config | saved:
        if name not in free and saved.get(name) != config.get(name):
            there, here = (x.get(name, "the default") for x in (saved, config))
            raise ValueError(
                f"{path} holds another configuration: {name} is {there} there "
                f"and {here} here; choose another --out"
            )
    return results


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


def read_results(path: Path) -> Results:
    file = path / "results.json"
    results = read_json(file, newest=FORMAT, what="a tsmix results file")
    if not isinstance(results.get("config"), dict) or not isinstance(results.get("rows"), list):
        raise ValueError(f"{file} is not a tsmix results file: it lacks config or rows")
    results["config"] = _completed(results["config"])
    if results["config"].get("experiment") in STUDIES:
        _name_calibrators(results["rows"] + results.get("diagrams", []))
    return results


def _completed(config: Config) -> Config:
    """Fills in the settings that an older file leaves unsaid."""
    experiment = config.get("experiment")
    if experiment == "logit_gap":
        return config | {"studies": [_completed(study) for study in config["studies"]]}
    if experiment not in STUDIES:
        return config
    unsaid = dict(DEFAULTS)
    if experiment == "benchmarks":
        unsaid["test_labels"] = "clean"
    if any(parse_method(name).family == "regmixup" for name in config["methods"]):
        unsaid["regmixup_alpha"] = config["alpha"]
    return config | {name: value for name, value in unsaid.items() if name not in config}


def _name_calibrators(rows: list[Row]) -> None:
    """An older row names none, and has a temperature or nothing."""
    for row in rows:
        row.setdefault("calibrator", "temperature" if row["scaled"] else "none")


def new_results(config: Config, rows: list[Row]) -> Results:
    return {"format": FORMAT, "config": config, "environment": environment(), "rows": rows}


def write_results(path: Path, results: Results) -> Results:
    """Gives them back as they are stored, with None for a figure that is not finite."""
    write_json(path / "results.json", results)
    return read_results(path)


def read_run(path: Path) -> dict[str, Any]:
    """The record of a finished run, which is the last thing that a run writes; or nothing."""
    record = _read(path / "run.json", "a tsmix run record")
    _name_calibrators(record.get("rows", []) + record.get("references", []))
    return record


def write_run(path: Path, record: dict[str, Any]) -> None:
    write_json(path / "run.json", {"format": FORMAT, "environment": environment()} | record)


def read_plan(checkpoints: Path) -> dict[str, Any]:
    return _read(checkpoints / "plan.json", "a training plan")


def read_predictions(run: Path, protocol: str) -> tuple[Labelled, Labelled]:
    with (
        np.load(run / f"calibration-{protocol}.npz", allow_pickle=False) as held,
        np.load(run / f"test-{protocol}.npz", allow_pickle=False) as test,
    ):
        return (held["logits"], held["labels"]), (test["logits"], test["labels"])


def _read(file: Path, what: str) -> dict[str, Any]:
    return read_json(file, newest=FORMAT, what=what) if file.exists() else {}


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

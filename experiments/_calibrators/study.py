"""Runs the comparison of calibrators into a folder."""

import importlib.metadata
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tsmix
from experiments._calibrators.contestants import Fitter, contestants
from experiments._calibrators.own_models import OWN_MODELS, Labelled
from experiments._calibrators.report import comparison_outputs
from experiments._study import folder
from experiments._study.protocols import Row
from tsmix._src.console.command import note
from tsmix._src.console.progress import meter
from tsmix._src.console.tables import print_report

_PEER_PACKAGES = {"probmetrics": "probmetrics", "sklearn": "scikit-learn"}


def run_comparison(
    out: Path, files: Sequence[str], sizes: Sequence[int], names: Sequence[str] | None, seed: int
) -> None:
    fitters = contestants()
    if unknown := [name for name in names or () if name not in fitters]:
        raise ValueError(f"--methods takes {', '.join(fitters)}; not {unknown[0]}")
    fitters = {x: fit for x, fit in fitters.items() if x in ("temperature", *(names or fitters))}
    sources = _sources(files, seed)
    config = {
        "experiment": "calibrators",
        "files": list(sources),
        "fit_rows": sorted(set(sizes)),
        "methods": list(fitters),
        "seed": seed,
        "peers": {
            package: importlib.metadata.version(package)
            for prefix, package in _PEER_PACKAGES.items()
            if any(name.startswith(prefix) for name in fitters)
        },
    }
    folder.require_same(out, folder.saved_config(out) or config, config)
    for path in files:  # a bad file stops the run before any work
        _read(path)
    rows: list[Row] = []
    with folder.writable(out), meter(len(sources) * len(fitters)) as progress:
        for file, load in sources.items():
            fitted, fresh = _split(load(), sizes, seed)
            for name, fit in fitters.items():
                for part in fitted:
                    keys = {"file": file, "fit_rows": len(part["labels"]), "method": name}
                    rows.append(keys | _score(fit, part, fresh))
                progress.advance(f"{file}: {name}")
        folder.write_results(out, config, rows)
        outputs = comparison_outputs(folder.read_results(out))
        outputs.write(out)
    print_report(outputs.report)
    note(f"\nResults, tables and figures are in {out}")


def _sources(files: Sequence[str], seed: int) -> Mapping[str, Callable[[], Labelled]]:
    if not files:
        return {name: partial(make, seed) for name, make in OWN_MODELS.items()}
    paths = [Path(file).absolute() for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return {
        path.relative_to(root).as_posix(): partial(_read, file)
        for path, file in zip(paths, files, strict=True)
    }


def _read(path: str) -> Labelled:
    data = tsmix.load_predictions(path)
    if len(data["labels"]) < 2:
        raise ValueError(f"{path}: one row cannot be both fitted to and scored on")
    return data


def _split(data: Labelled, sizes: Sequence[int], seed: int) -> tuple[list[Labelled], Labelled]:
    """The first rows of a shuffle at each size, and the rows that none of those hold."""
    if np.all(data.get("weights", 1) == 1):
        data.pop("weights", None)
    order = np.random.default_rng(seed).permutation(len(data["labels"]))
    counts = sorted({min(size, len(order) // 2) for size in sizes})
    *fitted, fresh = (
        {name: array[rows] for name, array in data.items()}
        for rows in (*(order[:count] for count in counts), order[counts[-1] :])
    )
    return fitted, fresh


def _score(fit: Fitter, part: Labelled, fresh: Labelled) -> Row:
    """The time is that of a second fit, when everything is compiled."""
    arguments = part["logits"], part["labels"], part.get("weights")
    try:
        fit(*arguments)
        start = time.perf_counter()
        apply = fit(*arguments)
        seconds = time.perf_counter() - start
        calibrated: dict[str, Any] = fresh | {"logits": apply(fresh["logits"])}
        return {"seconds": seconds} | tsmix.evaluate(**calibrated)
    except ValueError as error:
        return dict.fromkeys(("seconds", *tsmix.evaluate(**fresh))) | {"refused": str(error)}

"""Runs the grid into a folder."""

import contextlib
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from experiments._study import folder
from experiments._study.protocols import Row
from experiments._theory.cell import TEST_POINTS, Cell, calibrated_rows, untrained_rows
from experiments._theory.figures import theory_outputs
from experiments._theory.networks import trained_rows
from tsmix._src.console.command import note
from tsmix._src.console.progress import meter
from tsmix._src.console.tables import print_report

_MAX_K = 16_384  # the test logits are then half a gigabyte
_MAX_TRAINED_K = 1024
_WORKERS = 2  # a cell is mostly NumPy, which keeps one core busy
_TRAINED = "erm_trained"
# The parts of a cell, by a method that each gives a row for; and their cost, for the time left.
_PARTS = {
    "erm_oracle": (untrained_rows, 1),
    "erm_overlap": (calibrated_rows, 1),
    _TRAINED: (trained_rows, 8),
}


@dataclasses.dataclass(frozen=True)
class Grid:
    dims: list[int]
    k: list[int]
    alpha: list[float]
    trained_k: list[int]
    seeds: int
    per_class: int


def run_theory_study(out: Path, grid: Grid) -> None:
    for flag, values, limit in (
        ("k", grid.k, _MAX_K),
        ("trained-k", grid.trained_k, _MAX_TRAINED_K),
    ):
        if max(values, default=0) > limit:
            raise ValueError(f"--{flag} goes up to {limit}, for memory's sake; not {max(values)}")
    config = {"experiment": "theory", **vars(grid), "test_size": TEST_POINTS}
    folder.require_same(out, folder.saved_config(out) or config, config, "seeds")
    with folder.writable(out):
        saved: dict[str, Any] = (
            folder.read_results(out) if folder.saved_config(out) else {"config": config}
        )
        config["seeds"] = max(grid.seeds, saved["config"]["seeds"])
        rows: list[Row] = saved.get("rows", [])
        pending, finished = _pending(grid, rows)
        note(
            f"{len(pending)} data sets to go, {finished} finished; networks are trained on "
            f"{sum(_TRAINED in parts for parts in pending.values())}.\nOutput: {out}"
        )
        costs = [sum(_PARTS[part][1] for part in parts) for parts in pending.values()]
        with meter(sum(costs)) as progress, contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(_WORKERS)
            stack.callback(pool.shutdown, cancel_futures=True)
            made = pool.map(lambda x: _rows(Cell(grid.per_class, *x), pending[x]), pending)
            for new, cost in zip(made, costs, strict=True):
                rows += new
                folder.write_results(out, config, rows)
                title = "{dim}-d, k = {k}, α = {alpha}, seed {seed}".format(**new[0])
                progress.advance(title, cost)
        outputs = theory_outputs({"config": config, "rows": rows})
        outputs.write(out)
    print_report(outputs.report)
    note(f"\nResults, tables and figures are in {out}")


def _pending(grid: Grid, rows: list[Row]) -> tuple[dict[tuple, list[str]], int]:
    """The parts that each unfinished cell lacks, and the number of finished cells."""
    done = {(row["dim"], row["k"], row["alpha"], row["seed"], row["method"]) for row in rows}
    lacking = {}
    for cell in itertools.product(grid.dims, grid.k, grid.alpha, range(grid.seeds)):
        trains = cell[1] in grid.trained_k and cell[2] == grid.alpha[0]
        lacking[cell] = [x for x in _PARTS if (*cell, x) not in done and (trains or x != _TRAINED)]
    pending = {cell: parts for cell, parts in lacking.items() if parts}
    return pending, len(lacking) - len(pending)


def _rows(cell: Cell, parts: list[str]) -> list[Row]:
    return [cell.keys | row for part in parts for row in _PARTS[part][0](cell)]

"""Runs the grid into a folder."""

import contextlib
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from experiments._study import folder
from experiments._study.protocols import Row
from experiments._theory.cell import TEST_POINTS, Cell, untrained_rows
from experiments._theory.curves import TRAINED
from experiments._theory.figures import theory_outputs
from experiments._theory.networks import trained_rows
from tsmix._src.console.command import note
from tsmix._src.console.progress import meter
from tsmix._src.console.tables import print_report

_MAX_K = 16_384  # the test logits are then half a gigabyte
_MAX_TRAINED_K = 1024
_WORKERS = 2  # a cell is mostly NumPy, which keeps one core busy
_TRAINING_COST = 8  # in untrained cells, for the time left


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
        done = {(row["dim"], row["k"], row["alpha"], row["seed"]) for row in rows}
        axes = itertools.product(grid.dims, grid.k, grid.alpha, range(grid.seeds))
        # Whether each cell that is left trains networks.
        pending = {
            x: x[1] in grid.trained_k and x[2] == grid.alpha[0] for x in axes if x not in done
        }
        note(
            f"{len(pending)} data sets to go, {len(done)} finished; networks are trained on "
            f"{sum(pending.values())}.\nOutput: {out}"
        )
        work = len(pending) + _TRAINING_COST * sum(pending.values())
        with meter(work) as progress, contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(_WORKERS)
            stack.callback(pool.shutdown, cancel_futures=True)
            for new in pool.map(lambda x: _rows(Cell(grid.per_class, *x), pending[x]), pending):
                rows += new
                folder.write_results(out, config, rows)
                title = "{dim}-d, k = {k}, α = {alpha}, seed {seed}".format(**new[0])
                progress.advance(title, 1 + _TRAINING_COST * (new[-1]["method"] in TRAINED))
        outputs = theory_outputs({"config": config, "rows": rows})
        outputs.write(out)
    print_report(outputs.report)
    note(f"\nResults, tables and figures are in {out}")


def _rows(cell: Cell, trains: bool) -> list[Row]:
    return [
        cell.keys | row for row in untrained_rows(cell) + (trained_rows(cell) if trains else [])
    ]

"""The `tsmix` command as a whole process: its time and its peak memory."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from experiments._speed.library import overconfident_model
from tsmix._src.cli.command import note
from tsmix._src.cli.tables import Table

# A child starts with its parent's peak memory, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
command = [sys.executable, "-m", "tsmix", *sys.argv[1:]]
subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024))
"""
_CASES = (
    ("evaluate", 10_000, 10, "npz"),
    ("evaluate", 10_000, 10, "csv"),
    ("evaluate", 10_000_000, 10, "npz"),
    ("evaluate", 10_000_000, 10, "csv"),
    ("diagnose", 10_000, 100, "npz"),
)


def time_commands(repeats: int) -> Table:
    rows = [("--help", *_time(["--help"], repeats))]
    for command, num_rows, num_classes, suffix in _CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"predictions.{suffix}")
            _write(path, *overconfident_model(num_rows, num_classes))
            turns = repeats if num_rows * num_classes < 10**6 else 1
            title = f"{command}, {num_rows:,} x {num_classes}, .{suffix}"
            rows.append((title, *_time([command, str(path)], turns)))
    return Table("The command line", ("tsmix", "Time, s", "Peak memory, GB"), rows)


def _write(path: Path, logits: np.ndarray, labels: np.ndarray) -> None:
    if path.suffix == ".npz":
        np.savez(path, logits=logits, labels=labels)
    else:
        columns = {f"logit_{index}": column for index, column in enumerate(logits.T)}
        pyarrow.csv.write_csv(pa.table(columns | {"label": labels}), path)


def _time(arguments: list[str], repeats: int) -> tuple[str, str]:
    note(f"Timing tsmix {arguments[0]}")
    command = [sys.executable, "-c", _MEASURE, *arguments]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(repeats)]
    seconds, peak = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    return f"{seconds:.2f}", f"{peak / 1e9:.2f}"

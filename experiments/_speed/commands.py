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
from experiments._speed.processes import seconds_and_gigabytes
from tsmix._src.console.command import note
from tsmix._src.console.tables import Table

_CASES = (
    (10_000, "npz"),
    (10_000, "csv"),
    (10_000_000, "npz"),
    (10_000_000, "csv"),  # its target is set by the row above
)

# The reading alone is timed, with no interpreter to start.
_READ_CSV = """
import sys, time, pyarrow.csv
start = time.perf_counter()
pyarrow.csv.read_csv(sys.argv[1])
print(time.perf_counter() - start)
"""


def time_commands(repeats: int) -> Table:
    rows = [("--help", *_time(["--help"], repeats))]
    for num_rows, suffix in _CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"predictions.{suffix}")
            _write(path, *overconfident_model(num_rows, 10))
            turns = repeats if num_rows < 10**5 else 1
            title = f"evaluate, {num_rows:,} x 10, .{suffix}"
            rows.append((title, *_time(["evaluate", str(path)], turns)))
            if suffix == "csv" and num_rows >= 10**6:
                rows += _csv_target(path, npz_seconds=float(rows[-2][1]))
    rows += _time_groups(repeats)
    return Table(
        "The command line, from an empty cache", ("tsmix", "Time, s", "Peak memory, GB"), rows
    )


def time_diagnosis() -> Table:
    """The second file has other rows than the first, and finds what the first compiled."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.npz")
        for size, cache in (
            ((10_000, 100), "empty"),
            ((10_111, 100), "after another file"),
            ((50_000, 1000), "empty"),
        ):
            note(f"Timing tsmix diagnose on {size[0]:,} rows")
            _write(path, *overconfident_model(*size))
            (evaluate, _), (diagnose, peak) = (
                seconds_and_gigabytes(["-m", "tsmix", x, str(path)], Path(folder, f"{x}{size[1]}"))
                for x in ("evaluate", "diagnose")
            )
            cells = (f"{x:.2f}" for x in (evaluate, diagnose, diagnose / evaluate, peak))
            rows.append(("{:,} x {:,}".format(*size), cache, *cells))
    header = "Logits", "Cache", "evaluate, s", "diagnose, s", "Ratio", "Its peak memory, GB"
    return Table("A diagnosis", header, rows)


def _time_groups(repeats: int) -> list[tuple[str, str, str]]:
    logits, labels = overconfident_model(200_000, 10)
    groups = np.random.default_rng(0).choice(20, len(labels), p=np.arange(1, 21) / 210)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := str(Path(folder, "groups.npz")), logits=logits, labels=labels, site=groups)
        return [
            ("evaluate, 200,000 x 10, .npz", *_time(["evaluate", path], repeats)),
            ("The same in 20 groups", *_time(["evaluate", path, "--by", "site"], repeats)),
        ]


def _csv_target(path: Path, npz_seconds: float) -> list[tuple[str, str, str]]:
    seconds = float(subprocess.check_output([sys.executable, "-c", _READ_CSV, path]))
    return [
        ("pyarrow alone, reading that .csv", f"{seconds:.2f}", ""),
        ("Target for it: twice pyarrow, plus the .npz", f"{2 * seconds + npz_seconds:.2f}", "2.00"),
    ]


def _write(path: Path, logits: np.ndarray, labels: np.ndarray) -> None:
    if path.suffix == ".npz":
        np.savez(path, logits=logits, labels=labels)
    else:
        columns = {f"logit_{index}": column for index, column in enumerate(logits.T)}
        pyarrow.csv.write_csv(pa.table(columns | {"label": labels}), path)


def _time(arguments: list[str], repeats: int) -> tuple[str, str]:
    note(f"Timing tsmix {arguments[0]}")
    runs = [seconds_and_gigabytes(["-m", "tsmix", *arguments]) for _ in range(repeats)]
    seconds, peak = (statistics.median(column) for column in zip(*runs, strict=True))
    return f"{seconds:.2f}", f"{peak:.2f}"

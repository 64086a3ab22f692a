"""The fit of `auto`: beside its best peer, and as a whole command on a large file."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from experiments._calibrators.contestants import contestants
from experiments._calibrators.report import OURS, RIVAL
from experiments._speed.library import overconfident_model
from experiments._speed.processes import seconds_and_gigabytes
from experiments._speed.timing import race
from tsmix._src.console.command import note
from tsmix._src.console.tables import Table


def time_calibrators(repeats: int) -> list[Table]:
    rows = *overconfident_model(10_000, 100), None
    fits = {
        x: functools.partial(fit, *rows) for x, fit in contestants().items() if x in (OURS, RIVAL)
    }
    timings = race("calibrators", fits, repeats)
    beside = [
        (name, f"{x.first:.2f}", f"{x.seconds:.2f}", f"{timings[OURS].seconds / x.seconds:.2f}")
        for name, x in timings.items()
    ]
    return [
        Table("Fitting 10,000 x 100 logits", ("", "First call, s", "Time, s", "auto / it"), beside),
        Table(
            "tsmix fit --method auto, 1,000 classes",
            ("Rows", "Time, s", "Peak memory, GB"),
            list(map(_whole_command, (12_500, 50_000))),
        ),
    ]


def _whole_command(num_rows: int) -> tuple[str, str, str]:
    note(f"Timing tsmix fit on {num_rows:,} rows")
    with tempfile.TemporaryDirectory() as folder:
        path, out = str(Path(folder, "predictions.npz")), str(Path(folder, "calibrator.json"))
        logits, labels = overconfident_model(num_rows, 1000)
        np.savez(path, logits=logits, labels=labels)
        seconds, peak = seconds_and_gigabytes(
            ["-m", "tsmix", "fit", path, "--method", OURS, "--out", out]
        )
    return f"{num_rows:,}", f"{seconds:.1f}", f"{peak:.2f}"

"""Whole processes on a small file, beside scripts that do the same with scikit-learn."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from experiments._speed.library import overconfident_model
from experiments._speed.processes import seconds_and_gigabytes
from experiments._speed.timing import installed
from tsmix._src.console.command import note
from tsmix._src.console.tables import Table

_LOAD = """
import sys, numpy as np
file = np.load(sys.argv[1])
logits, labels = file["logits"], file["labels"]
"""
_SCORE = """
from scipy.special import softmax
from sklearn.calibration import _TemperatureScaling, calibration_curve
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss

def score(logits):
    probs = softmax(logits.astype(float), axis=1)
    right, confidence = probs.argmax(1) == labels, probs.max(1)
    for bins in ("uniform", "quantile"):
        print(calibration_curve(right, confidence, n_bins=15, strategy=bins))
    print(accuracy_score(labels, probs.argmax(1)), log_loss(labels, probs))
    print(brier_score_loss(labels, probs))
"""
_FIT = "beta = _TemperatureScaling().fit(logits, labels).beta_\n"
# For each task, our arguments to Python and the peer's script.
_TASKS = {
    "tsmix evaluate": (["-m", "tsmix", "evaluate"], _LOAD + _SCORE + "score(logits)"),
    "tsmix fit": (
        ["-m", "tsmix", "fit", "--out", "{folder}/calibrator.json"],
        _LOAD + _SCORE + _FIT + "score(logits)\nscore(beta * logits)",
    ),
    "A script with fit_temperature": (
        ["-c", _LOAD + "import tsmix\nprint(tsmix.fit_temperature(logits, labels))"],
        _LOAD + "from sklearn.calibration import _TemperatureScaling\n" + _FIT,
    ),
}


def time_first_calls(repeats: int) -> list[Table]:
    """Each turn has a number of rows that no earlier one had."""
    if not installed("sklearn"):
        return []
    rows, (logits, labels) = [], overconfident_model(10_000 + 37 * repeats, 10)
    for task, (arguments, script) in _TASKS.items():
        note(f"Timing {task}")
        with tempfile.TemporaryDirectory() as folder:
            file, cache, turns = f"{folder}/predictions.npz", Path(folder), []
            ours = [*(x.replace("{folder}", folder) for x in arguments), file]
            for count in range(10_000, len(labels) + 1, 37):
                np.savez(file, logits=logits[:count], labels=labels[:count])
                processes = (ours, None), (ours, cache), (["-c", script, file], None)
                turns.append([seconds_and_gigabytes(*process)[0] for process in processes])
        empty, filled, peer = map(statistics.median, zip(*turns[1:], strict=True))
        cells = (empty, empty / peer, filled, filled / peer, peer)
        rows.append((task, *(f"{x:.2f}" for x in cells)))
    header = "", "Empty cache, s", "/ peer", "After another file, s", "/ peer", "scikit-learn, s"
    return [Table("A whole process, on about 10,000 x 10 logits", header, rows)]

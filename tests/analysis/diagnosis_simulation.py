"""`diagnose` on models that one temperature calibrates exactly.

`python -m tests.analysis.diagnosis_simulation` prints the table in docs/command-line.md.
"""

import warnings
from typing import NamedTuple

import numpy as np

import tsmix
from tests.support import reference

FRESH = 2000
# Classes, rows a class, and trials.
GRID = [
    (2, 50, 200),
    (2, 100, 200),
    (2, 1000, 200),
    (10, 10, 200),
    (10, 200, 100),
    (100, 2, 100),
    (100, 10, 60),
    (100, 100, 20),
    (1000, 1, 100),
    (1000, 2, 60),
    (1000, 5, 20),
]


class Trials(NamedTuple):
    false_alarms: int
    optimism: dict  # by method: the mean of the reported gain less the gain on fresh rows


def trials(classes, rows, count):
    alarms, gaps = 0, {}
    for seed in range(count):
        logits, labels = reference.predictions(seed, rows + FRESH, classes)
        result = tsmix.diagnose(logits[:rows], labels[:rows])
        alarms += result.verdict == "needs_richer_calibrator"
        # Against the posterior, the fresh rows' own labels add no noise.
        posterior, fresh = reference.softmax(logits[rows:] / 2), {}
        for method in (x for x in tsmix.CALIBRATORS if x in result.candidates):
            calibrator = tsmix.fit_calibrator(logits[:rows], labels[:rows], method=method)
            fresh[method] = reference.nll(
                tsmix.apply_calibrator(calibrator, logits[rows:]), posterior
            )
            reported = float(result.candidates[method].gain.estimate)
            gaps.setdefault(method, []).append(reported - (fresh["temperature"] - fresh[method]))
    return Trials(alarms, {method: np.mean(values) for method, values in gaps.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of classes that drew no row
    for classes, per_class, count in GRID:
        found = trials(classes, classes * per_class, count)
        gaps = found.optimism.values()
        print(
            f"| {classes:,} | {per_class} | {found.false_alarms} of {count} "
            f"| {min(gaps):+.4f} to {max(gaps):+.4f} |",
            flush=True,
        )

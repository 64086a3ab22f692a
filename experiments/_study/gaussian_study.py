"""Section 5.1's data, and the study on it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments._study.execution import Execution
from experiments._study.options import Training
from experiments._study.problem import Problem, seed_key
from experiments._study.study import Study
from tsmix import data

_SIZES = {"train_size": 3600, "calibration_size": 400, "test_size": 1000}
_IMAGE = (10, 10, 3)


def gaussian_problem(mu: float, seed: int) -> Problem:
    points, labels = data.sample_gaussians(seed_key(seed, "data"), sum(_SIZES.values()), mu=mu)
    cuts = np.cumsum(list(_SIZES.values()))[:-1]
    images = np.split(np.asarray(points).reshape(-1, *_IMAGE), cuts)
    train, calibration, test = zip(images, np.split(np.asarray(labels), cuts), strict=True)
    posterior = data.gaussian_posterior_logits(points[cuts[-1] :], mu=mu)
    return Problem(train, calibration, test, 2, np.asarray(posterior))


def run_gaussian_study(
    out: Path, mus: Sequence[float], settings: Training, execution: Execution
) -> None:
    title = (
        f"Two Gaussians in 300 dimensions, μ = {', '.join(map(str, mus))}: "
        "{train_size:,} training, {calibration_size} calibration and {test_size:,} test "
        "points.".format(**_SIZES)
    )
    config = {"experiment": "gaussian", "mu": list(mus)} | _SIZES | settings.as_config()
    Study(out, config, settings, execution, gaussian_problem).run(title)

"""Unit Gaussians that overlap in pairs, and the study on them."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special

from experiments._overlap.report import caption
from experiments._study.execution import Execution
from experiments._study.options import MODELS, Training
from experiments._study.problem import Problem, seed_key
from experiments._study.study import Study

_DIM, _TEST_SIZE = 32, 5000


def paired_problem(
    config: Mapping[str, Any], classes_and_overlap: tuple[int, float], seed: int
) -> Problem:
    """Classes 2i and 2i + 1 lie on either side of a random centre, in a random direction."""
    classes, overlap = classes_and_overlap
    random = np.random.RandomState(np.asarray(jax.random.key_data(seed_key(seed, "data"))))
    centres, directions = random.normal(size=(2, -(-classes // 2), config["dim"]))
    # Unit Gaussians that lie 2h apart share the mass 2 Φ(-h).
    offsets = -special.ndtri(overlap / 2) * directions / np.linalg.norm(directions, axis=1)[:, None]
    means = config["spread"] * centres[:, None] + np.stack([-offsets, offsets], axis=1)
    means = means.reshape(-1, config["dim"])[:classes]

    def sample(split: str) -> tuple[np.ndarray, np.ndarray]:
        labels = random.randint(classes, size=config[f"{split}_size"], dtype=np.int32)
        return random.normal(means[labels]).astype(np.float32), labels

    test, calibration, train = map(sample, ("test", "calibration", "train"))
    posterior = special.log_softmax(test[0] @ means.T - (means**2).sum(1) / 2, axis=1)
    return Problem(train, calibration, test, classes, posterior.astype(np.float32))


def run_overlap_study(
    out: Path, data: Mapping[str, Any], settings: Training, execution: Execution
) -> None:
    if settings.model in MODELS.keys() - {"mlp"}:
        raise ValueError(f"--model {settings.model} takes images; here, choose mlp or your own")
    sizes = {"dim": _DIM, "calibration_size": data["train_size"] // 3, "test_size": _TEST_SIZE}
    config = {"experiment": "overlap", **data, **sizes, **settings.as_config()}
    load = functools.partial(paired_problem, config)
    Study(out, config, settings, execution, load).run(caption(config))

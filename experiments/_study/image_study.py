"""Section 5.2's label-noise study, on any image set."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments._study.execution import Execution
from experiments._study.options import Training
from experiments._study.problem import Problem, seed_key
from experiments._study.reports import image_caption
from experiments._study.study import Study
from tsmix import data

_MIN_IMAGES = 20


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    dataset: str
    noise: Sequence[float]
    clean_calibration: bool
    image_size: int | None
    test_labels: str

    def as_config(self) -> dict[str, Any]:
        """One that names no test labels means clean ones."""
        return {name: x for name, x in vars(self).items() if (name, x) != ("test_labels", "clean")}


def split_sizes(dataset: data.ImageDataset, limit: int | None) -> dict[str, int]:
    available = len(dataset.train_labels)
    used = min(available, limit or available)
    if used < _MIN_IMAGES:
        raise ValueError(f"the study needs at least {_MIN_IMAGES} training images, not {used}")
    return {
        "available_size": available,
        "train_size": used - used // 10,
        "calibration_size": used // 10,
        "test_size": len(dataset.test_labels),
    }


def image_problem(
    dataset: data.ImageDataset,
    train_size: int,
    calibration_size: int,
    clean_calibration: bool,
    noise: float,
    seed: int,
    test_labels: str = "clean",
) -> Problem:
    """The noise comes before the calibration split."""
    clean, num_classes = dataset.train_labels, len(dataset.class_names)

    def with_noise(labels: np.ndarray) -> np.ndarray:
        key = seed_key(seed, "noise")
        return np.asarray(data.paired_label_noise(key, labels, num_classes=num_classes, rate=noise))

    noisy = with_noise(clean)
    # The same key gives the same partners, and the later places give other flips.
    noisy_test = with_noise(np.concatenate([clean, dataset.test_labels]))[len(clean) :]
    test_versions = {"clean": dataset.test_labels, "noisy": noisy_test}
    order = np.asarray(jax.random.permutation(seed_key(seed, "data"), len(clean)))
    kept, held = order[:train_size], order[train_size : train_size + calibration_size]
    train = data.NormalizedImages(dataset.train_images, rows=kept)
    calibration = data.NormalizedImages(dataset.train_images, rows=held, like=train)
    versions = {"noisy": noisy[held], "clean": clean[held]}
    return Problem(
        (train, noisy[kept]),
        (calibration, versions["clean" if clean_calibration else "noisy"]),
        (data.NormalizedImages(dataset.test_images, like=train), test_versions[test_labels]),
        num_classes,
        calibration_labels=versions,
        test_labels=test_versions,
    )


def run_image_study(
    out: Path,
    dataset: data.ImageDataset,
    limit: int | None,
    images: ImageSettings,
    settings: Training,
    execution: Execution,
) -> None:
    sizes = split_sizes(dataset, limit)
    facts = {"data": dataset.description, "official": dataset.official, "tfds": dataset.tfds_name}
    config = {
        "experiment": "benchmarks",
        **images.as_config(),
        **facts,
        **sizes,
        **settings.as_config(),
    }
    load = functools.partial(
        image_problem,
        dataset,
        sizes["train_size"],
        sizes["calibration_size"],
        images.clean_calibration,
        test_labels=images.test_labels,
    )
    Study(out, config, settings, execution, load).run(image_caption(config))

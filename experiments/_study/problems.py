"""The data of one run, in each of the three studies."""

import dataclasses
import zlib
from typing import Any

import jax
import numpy as np
from scipy import special

from experiments._study.settings import Config
from tsmix import data

GAUSSIAN_SIZES = {"train_size": 3600, "calibration_size": 400, "test_size": 1000}
_IMAGE = (10, 10, 3)
_MIN_IMAGES = 20


@dataclasses.dataclass(frozen=True)
class Problem:
    """The data of one seed. Each split is `(inputs, labels)`."""

    train: tuple[Any, np.ndarray]
    calibration: tuple[Any, np.ndarray]
    test: tuple[Any, np.ndarray]
    num_classes: int
    posterior_logits: np.ndarray | None = None  # of the test inputs, where known
    # Each version of a split's labels, where there is more than one.
    calibration_labels: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    test_labels: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def seed_key(seed: int, purpose: str) -> jax.Array:
    """A key of its own for each use of a seed, whatever else runs beside it."""
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(purpose.encode()))


def gaussian_problem(mu: float, seed: int) -> Problem:
    """Section 5.1's two Gaussians."""
    *cuts, total = np.cumsum(list(GAUSSIAN_SIZES.values())).tolist()
    points, labels = data.sample_gaussians(seed_key(seed, "data"), total, mu=mu)
    images = np.split(np.asarray(points).reshape(-1, *_IMAGE), cuts)
    train, calibration, test = zip(images, np.split(np.asarray(labels), cuts), strict=True)
    posterior = data.gaussian_posterior_logits(points[cuts[-1] :], mu=mu)
    return Problem(train, calibration, test, 2, np.asarray(posterior))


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


def image_problem(dataset: data.ImageDataset, config: Config, noise: float, seed: int) -> Problem:
    """Section 5.2's label noise, on any image set. The noise comes before the calibration split."""
    clean = dataset.train_labels
    num_classes = len(dataset.class_names)

    def with_noise(labels: np.ndarray) -> np.ndarray:
        key = seed_key(seed, "noise")
        return np.asarray(data.paired_label_noise(key, labels, num_classes=num_classes, rate=noise))

    noisy = with_noise(clean)
    # The same key gives the same partners, and the later places give other flips.
    noisy_test = with_noise(np.concatenate([clean, dataset.test_labels]))[len(clean) :]
    test_versions = {"clean": dataset.test_labels, "noisy": noisy_test}
    order = np.asarray(jax.random.permutation(seed_key(seed, "data"), len(clean)))
    kept, held, _ = np.split(order, np.cumsum([config["train_size"], config["calibration_size"]]))
    train = data.NormalizedImages(dataset.train_images, rows=kept)
    calibration = data.NormalizedImages(dataset.train_images, rows=held, like=train)
    test = data.NormalizedImages(dataset.test_images, like=train)
    versions = {"noisy": noisy[held], "clean": clean[held]}
    return Problem(
        (train, noisy[kept]),
        (calibration, versions["clean" if config["clean_calibration"] else "noisy"]),
        (test, test_versions[config["test_labels"]]),
        num_classes,
        calibration_labels=versions,
        test_labels=test_versions,
    )


def paired_problem(config: Config, classes_and_overlap: tuple[int, float], seed: int) -> Problem:
    """Classes 2i and 2i + 1 lie on either side of a random centre, in a random direction."""
    classes, overlap = classes_and_overlap
    random = np.random.RandomState(np.asarray(jax.random.key_data(seed_key(seed, "data"))))
    centres, directions = random.normal(size=(2, -(-classes // 2), config["dim"]))
    # Unit Gaussians that lie 2h apart share the mass 2 Φ(-h).
    offsets = -special.ndtri(overlap / 2) * directions / np.linalg.norm(directions, axis=1)[:, None]
    means = config["spread"] * centres[:, None] + np.stack([-offsets, offsets], axis=1)
    means = means.reshape(-1, config["dim"])[:classes]

    def sample(split: str) -> tuple[np.ndarray, np.ndarray]:
        labels = random.randint(classes, size=int(config[f"{split}_size"]), dtype=np.int32)
        return random.normal(means[labels]).astype(np.float32), labels

    test, calibration, train = map(sample, ("test", "calibration", "train"))
    posterior = special.log_softmax(test[0] @ means.T - (means**2).sum(1) / 2, axis=1)
    return Problem(train, calibration, test, classes, posterior.astype(np.float32))

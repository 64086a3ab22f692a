"""The data of one run."""

import dataclasses
import zlib
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Problem:
    """The data of one seed. Each split is `(inputs, labels)`."""

    train: tuple[Any, np.ndarray]
    calibration: tuple[Any, np.ndarray]
    test: tuple[Any, np.ndarray]
    num_classes: int
    posterior_logits: np.ndarray | None = None  # of the test inputs, where known
    # Each version of a split's labels, where there is more than one.
    calibration_labels: dict[str, np.ndarray] | None = None
    test_labels: dict[str, np.ndarray] | None = None


def seed_key(seed: int, purpose: str) -> jax.Array:
    """A key of its own for each use of a seed, whatever else runs beside it."""
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(purpose.encode()))

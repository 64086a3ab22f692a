"""What it costs to feed images to a step, at the size of SVHN."""

import tracemalloc

import jax
import numpy as np

from experiments._speed.timing import race
from tsmix import data
from tsmix._src.console.tables import Table

_IMAGES = 73_257


def time_input_pipeline(step_seconds: float, repeats: int) -> Table:
    random = np.random.default_rng(0)
    tracemalloc.start()
    images = data.NormalizedImages(random.integers(256, size=(_IMAGES, 32, 32, 3), dtype=np.uint8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    def batch() -> jax.Array:
        return jax.device_put(images[random.integers(_IMAGES, size=500)])

    seconds = race("the input pipeline", {"tsmix": batch}, 5 * repeats)["tsmix"].seconds
    row = f"{_IMAGES:,}", f"{seconds:.4f}", f"{seconds / step_seconds:.2%}", f"{peak / 1e9:.2f}"
    return Table("Input pipeline", ("Images", "Batch, s", "Share of a step", "Data, GB"), [row])

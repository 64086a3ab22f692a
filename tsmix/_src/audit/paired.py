"""The mean of per-row differences, with its interval."""

import jax.numpy as jnp
import numpy as np

from tsmix._src.metrics.error_bars import normal_quantile
from tsmix._src.metrics.intervals import Interval


def mean_difference(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray, level: float = 0.95
) -> tuple[float, float, float]:
    """Of `first - second`: the estimate and its ends. An infinite mean has no doubt to it."""
    shares = weights / weights.sum(dtype=np.float64)
    with np.errstate(all="ignore"):
        differences = np.where(first == second, 0, np.subtract(first, second, dtype=np.float64))
        mean = float(np.sum(shares * differences))
        variance = (
            np.sum((shares * (differences - mean)) ** 2) * len(shares) / np.float64(len(shares) - 1)
        )
    reach = 0 if np.isinf(mean) else normal_quantile(level) * float(np.sqrt(variance))
    return mean, mean - reach, mean + reach


def difference_interval(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> Interval:
    return Interval(*map(jnp.asarray, mean_difference(first, second, weights)))

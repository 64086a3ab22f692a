"""Intervals in closed form, on the host."""

import statistics
from typing import Any

import numpy as np


def normal_quantile(level: float) -> float:
    """How many standard errors a central interval at `level` reaches to each side."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level!r}")
    return statistics.NormalDist().inv_cdf((1 + level) / 2)


def wilson(share: Any, count: Any, z: float) -> tuple[Any, Any]:
    centre = (share * count + z**2 / 2) / (count + z**2)
    reach = z * np.sqrt(np.maximum(share * (1 - share), 0) * count + z**2 / 4) / (count + z**2)
    return centre - reach, centre + reach


def mean_interval(values: np.ndarray, z: float) -> tuple[float, float, float]:
    """The mean, and the ends of its normal interval; NaN for a single value."""
    mean = float(values.mean(dtype=np.float64))
    with np.errstate(over="ignore", invalid="ignore"):
        spread = float(values.std(dtype=np.float64, ddof=1)) if len(values) > 1 else np.nan
    reach = z * spread / len(values) ** 0.5
    return mean, mean - reach, mean + reach

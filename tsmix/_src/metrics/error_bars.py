"""Intervals in closed form, on the host."""

import statistics
from typing import Any

import numpy as np

from tsmix._src.metrics.moments import Moments

Ends = tuple[float, float]


def normal_quantile(level: float) -> float:
    """How many standard errors a central interval at `level` reaches to each side."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level!r}")
    return statistics.NormalDist().inv_cdf((1 + level) / 2)


def wilson(share: Any, count: Any, z: float) -> tuple[Any, Any]:
    centre = (share * count + z**2 / 2) / (count + z**2)
    reach = z * np.sqrt(np.maximum(share * (1 - share), 0) * count + z**2 / 4) / (count + z**2)
    return centre - reach, centre + reach


def normal_interval(moments: Moments, level: float) -> Ends:
    """Of a weighted mean. One infinite row makes the population's mean infinite too."""
    mean, rows = float(moments.mean), moments.rows
    if np.isinf(mean):
        return mean, mean
    known = rows > 1 and not np.isnan(moments.variance)  # its terms may have overflowed
    variance = moments.variance * rows / (rows - 1) if known else np.inf
    reach = normal_quantile(level) * np.sqrt(variance)
    return mean - reach, mean + reach


def share_interval(moments: Moments, level: float) -> Ends:
    """Wilson's, if every value is 0 or 1. Weights may leave it fewer rows than Kish's count."""
    share, rows = moments.mean, moments.rows
    if np.isclose(moments.squares, moments.products, rtol=1e-9, atol=0):
        design_effect = moments.variance * rows / max(share * (1 - share), 1e-12)
        low, high = wilson(share, rows / max(design_effect, 1), normal_quantile(level))
    else:
        low, high = normal_interval(moments, level)
    return low, min(high, 1)

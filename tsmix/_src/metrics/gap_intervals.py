"""Intervals for the calibration errors, which allow for the estimates' upward bias.

An error is a norm of the bins' gaps, and noise can only add to a norm, on average. So an upper end
needs the estimate's standard error alone, while a lower end first takes off what noise added.
docs/metrics.md has the reasoning, and the coverage by simulation.
"""

import jax
import numpy as np

from tsmix._src.metrics import smooth
from tsmix._src.metrics.error_bars import Ends, normal_quantile
from tsmix._src.metrics.moments import GapMoments

_CHANCE_DRAWS = 2000


def expected_gap_interval(estimate: float, gaps: GapMoments, level: float) -> Ends:
    bins = gaps.filled()
    lift = _lift(bins.total, _noise(bins)).sum() / bins.weight.sum()
    reach = _reach_of_mean(estimate, bins, np.sign(bins.total) @ bins.products, level)
    return estimate - lift - reach, estimate + reach


def smoothed_gap_interval(estimate: float, grid: GapMoments, level: float) -> Ends:
    """That of the error at the bandwidth `estimate`, which holds the fixed point's.

    The error falls as the bandwidth grows, so the true fixed point lies between `estimate` and the
    true error at that bandwidth.
    """
    width, nodes = max(estimate, smooth.MIN_BANDWIDTH), np.linspace(0, 1, len(grid.total))
    # A Gaussian's square is a narrower Gaussian. Near an end it also meets its own reflection.
    overlap = 1 + np.exp(-((nodes / width) ** 2)) + np.exp(-(((1 - nodes) / width) ** 2))
    squares = np.stack([grid.squares, grid.by_chance]) * overlap / (2 * np.sqrt(np.pi) * width)
    masses, widths = np.stack([grid.total, grid.products, *squares]), width / np.sqrt([1, 1, 2, 2])
    total, products, *variances = np.asarray(_smoothed(masses, widths))
    noise = np.sqrt(np.maximum(np.maximum(*variances), np.finfo(float).tiny))
    lift = np.trapezoid(_lift(total, noise), nodes) / grid.weight.sum()
    reach = _reach_of_mean(estimate, grid, np.trapezoid(np.sign(total) * products, nodes), level)
    return estimate - lift - reach, estimate + reach


def average_gap_interval(estimate: float, gaps: GapMoments, level: float) -> Ends:
    bins = gaps.filled()
    lift = np.mean(_lift(bins.total, _noise(bins)) / bins.weight)
    rows = _rows(bins)
    variances = bins.variance + 0.25 / rows**2  # a bin of one row shows no variance
    reach = _reach(variances.sum(), rows.min() + normal_quantile(level) ** 2, level) / len(rows)
    return estimate - lift - reach, estimate + reach


def maximum_gap_interval(estimate: float, gaps: GapMoments, level: float) -> Ends:
    """Any bin may look worst by chance, so the lower ends must all hold at once (Bonferroni)."""
    bins = gaps.filled()
    sizes, confidence = np.abs(bins.mean), bins.confidence / bins.weight
    lows = sizes - _reach(bins.variance, _rows(bins), 1 - (1 - level) / (2 * len(sizes)))
    highs = sizes + _reach(bins.variance, _rows(bins), level)
    return lows.max(), np.minimum(highs, np.maximum(confidence, 1 - confidence)).max()


def ece_by_chance(gaps: GapMoments, level: float, random: np.random.Generator) -> float:
    """The ECE's quantile at `level` when each outcome is drawn from its own confidence."""
    bins, eces = gaps.filled(), np.zeros(_CHANCE_DRAWS)
    for weight, forecast, variance in zip(
        bins.weight, bins.confidence, bins.by_chance, strict=True
    ):
        if variance > 0:  # the binomial with the mean and variance of the bin's hits
            trials = np.clip(round(forecast * (weight - forecast) / variance), 1, 2**53)
            hits = random.binomial(trials, min(forecast / weight, 1), _CHANCE_DRAWS)
            eces += np.abs(hits / trials * weight - forecast)
    return float(np.quantile(eces / bins.weight.sum(), level))


def _lift(total: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """What normal noise added to `|total|`: on average right for a true 0, and ample elsewhere."""
    return 2 / np.sqrt(np.pi) * noise * np.exp(-0.5 * np.minimum(np.abs(total / noise), 30) ** 2)


def _noise(bins: GapMoments) -> np.ndarray:
    """The standard deviation of each bin's `total`, with a row to spare for the smallest bins."""
    variance = np.maximum(bins.squares, bins.by_chance) * (bins.rows + 1) / _rows(bins)
    return np.sqrt(np.maximum(variance, np.finfo(float).tiny))


def _rows(bins: GapMoments) -> np.ndarray:
    """A bin may have missed its heavy rows, so none counts as lighter than the sample's usual."""
    return np.clip(bins.weight * bins.weight.sum() / bins.weight_squares.sum(), 1, bins.rows)


def _reach_of_mean(estimate: float, bins: GapMoments, signed: float, level: float) -> float:
    """For the mean of each row's residual, `signed` as its bin's gap is."""
    weight, weight_squares = bins.weight.sum(), bins.weight_squares.sum()
    spread = max(bins.squares.sum() - estimate * (2 * signed - estimate * weight_squares), 0)
    return float(_reach(spread / weight**2, weight**2 / weight_squares, level))


def _reach(variance: np.ndarray, rows: np.ndarray, level: float) -> np.ndarray:
    """z standard errors, with z² more rows as wrong as can be, since rare mistakes go unseen."""
    z = normal_quantile(level)
    return z * np.sqrt(variance + (z / rows) ** 2)


_smoothed = jax.jit(jax.vmap(smooth.smoothed))

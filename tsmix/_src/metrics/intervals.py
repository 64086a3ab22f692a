"""Every interval in closed form, from weighted sums in float64 on the host.

A calibration error is a norm of the bins' gaps, and noise can only add to a norm, on average. So an
upper end needs the estimate's standard error alone, while a lower end first takes off what noise
added. docs/metrics.md has the reasoning, and the coverage by simulation.
"""

import dataclasses
import statistics
from typing import Any

import numpy as np

from tsmix._src.core.numpy_arrays import NUMPY, row_blocks
from tsmix._src.core.observations import Observations
from tsmix._src.core.pytrees import pytree
from tsmix._src.metrics import bins as binning
from tsmix._src.metrics.bins import MIN_BANDWIDTH, PARTITIONS, Partition, Smoother
from tsmix._src.metrics.forecasts import Forecasts

Ends = tuple[float, float]
LEVEL = 0.95
_CHANCE_DRAWS = 2000


@pytree
@dataclasses.dataclass(frozen=True)
class Interval:
    """An estimate with an interval.

    Attributes:
      estimate: The value itself.
      low: The interval's lower end.
      high: Its upper end.
    """

    estimate: Any
    low: Any
    high: Any


@dataclasses.dataclass(frozen=True)
class Moments:
    """Sums over rows of values x, weights w, and the weights u of the rows' observations.

    They are scalars, or there is one for each bin. Where each row is an observation, u is w.
    """

    weight: np.ndarray  # w
    total: np.ndarray  # w x
    weight_squares: np.ndarray  # w u
    products: np.ndarray  # w u x
    squares: np.ndarray  # w u x²

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.weight

    @property
    def rows(self) -> np.ndarray:
        """As many rows of equal weight would be as precise (Kish)."""
        return self.weight**2 / self.weight_squares

    @property
    def variance(self) -> np.ndarray:
        """Of the mean."""
        spread = self.squares - self.mean * (2 * self.products - self.mean * self.weight_squares)
        return np.maximum(spread, 0) / self.weight**2


@dataclasses.dataclass(frozen=True)
class GapMoments(Moments):
    """The moments of confidence minus outcome, x = c - o, in each bin."""

    confidence: np.ndarray  # w c
    by_chance: np.ndarray  # w u (c (1 - c) - o (1 - o)): the variance of `total`, if calibrated

    def filled(self) -> "GapMoments":
        return GapMoments(*(sums[self.weight_squares > 0] for sums in vars(self).values()))


def moments_of(values: np.ndarray, observations: Observations) -> Moments:
    def sums(weights: np.ndarray, values: np.ndarray, shared: np.ndarray) -> np.ndarray:
        terms = weights * values
        columns = weights, terms, weights * shared, terms * shared, terms * shared * values
        return np.array([column.sum() for column in columns])

    with np.errstate(over="ignore", invalid="ignore"):  # a loss may be infinite
        shared = observations.shared_weights(values)
        return Moments(*NUMPY.sum_rows(sums, observations.weights, values, shared))


def gap_moments(
    confidence: np.ndarray, outcome: np.ndarray, observations: Observations, num_bins: int
) -> dict[Partition, GapMoments]:
    weights = observations.weights
    quantiles = weighted_quantiles(confidence, binning.quantile_levels(num_bins, 1e-12), weights)
    has_cases = observations.cases is not None
    residuals = _residuals(confidence, outcome, weights, num_bins) if has_cases else []
    shared = observations.shared_weights(*residuals)
    sums: dict[Partition, Any] = dict.fromkeys(PARTITIONS, 0)
    for rows in row_blocks(confidence, 2**15):
        c, o, u = (x[rows].astype(float) for x in (confidence, outcome, shared))
        x, forecasts = c - o, Forecasts(confidence[rows], o, weights[rows])
        columns = np.ones_like(x), x, u, u * x, u * x**2, c, u * (c * (1 - c) - o * (1 - o))
        for name in PARTITIONS:
            tallies = binning.tally(forecasts, name, num_bins, *columns, quantiles=quantiles)
            sums[name] = sums[name] + np.array(tallies[1:])
    return {name: GapMoments(*fields) for name, fields in sums.items()}


def weighted_quantiles(values: np.ndarray, levels: Any, weights: np.ndarray) -> np.ndarray:
    """The first value at which each share of the weight is reached."""
    if weights.min() < weights.max():
        return np.quantile(values, levels, method="inverted_cdf", weights=weights)
    places = np.ceil(np.multiply(levels, len(values))).astype(int) - 1
    return np.sort(values)[places.clip(0, len(values) - 1)]  # quicker than `quantile`'s partition


def _residuals(
    confidence: np.ndarray, outcome: np.ndarray, weights: np.ndarray, num_bins: int
) -> list[np.ndarray]:
    """As they are; and with the sign of their bin's gap, as the ECE adds them up."""
    residuals, index = confidence - outcome, binning.equal_width_index(confidence, num_bins)
    return [residuals, residuals * np.sign(np.bincount(index, weights * residuals))[index]]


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


def mean_difference(
    first: np.ndarray, second: np.ndarray, observations: Observations, level: float = LEVEL
) -> Interval:
    """Of `first - second`, row by row. Rows that are infinite in both do not differ."""
    with np.errstate(all="ignore"):
        differences = np.where(first == second, 0, np.subtract(first, second, dtype=np.float64))
        moments = moments_of(differences, observations)
        return Interval(float(moments.mean), *map(float, normal_interval(moments, level)))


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
    width, nodes = max(estimate, MIN_BANDWIDTH), np.linspace(0, 1, len(grid.total))
    # A Gaussian's square is a narrower Gaussian. Near an end it also meets its own reflection.
    overlap = 1 + np.exp(-((nodes / width) ** 2)) + np.exp(-(((1 - nodes) / width) ** 2))
    squares = np.stack([grid.squares, grid.by_chance]) * overlap / (2 * np.sqrt(np.pi) * width)
    total, products = (Smoother(x).density(width) for x in (grid.total, grid.products))
    variances = [Smoother(x).density(width / np.sqrt(2)) for x in squares]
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

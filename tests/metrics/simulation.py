"""How often the intervals of `tsmix evaluate` cover the true errors.

`python -m tests.metrics.simulation` prints the tables of docs/metrics.md.
"""

import functools
import itertools

import numpy as np
from scipy import ndimage, optimize, special

from tests.support.models import measure
from tsmix import Predictions
from tsmix._src.console.tables import Table, markdown
from tsmix._src.metrics.table import METRICS

KEYS = "ece", "adaptive_ce", "average_ce", "maximum_ce", "smooth_ce"
TRUE_ECES = 0, 0.01, 0.04, 0.15
TRIALS = {50: 100, 200: 200, 2000: 150, 20_000: 100}  # for each number of rows
_POOL = 100_000
_EVEN = (np.arange(_POOL) + 0.5) / _POOL


@functools.cache
def _hundred_classes():
    return special.softmax(4 * np.random.default_rng(0).normal(size=(_POOL, 100)), axis=1).max(1)


def _overconfident(c, size):
    return c * (1 - size)


# A shape is the population's confidences, and their true frequencies for a `size` of error.
SHAPES = {
    "overconfident": (lambda: 0.5 + _EVEN / 2, _overconfident),
    "underconfident": (lambda: 0.5 + _EVEN / 2, lambda c, size: c + size * (1 - c)),
    "sign-changing": (lambda: _EVEN, lambda c, size: c + size * np.sin(4 * np.pi * c)),
    "one region": (lambda: 0.2 + 0.8 * _EVEN, lambda c, size: c - size * (abs(c - 0.77) < 0.1)),
    "crowded near 1": (lambda: 1 - special.betaincinv(0.1, 4, _EVEN) * 0.9, _overconfident),
    "all near 1": (lambda: 1 - 0.002 * _EVEN, _overconfident),
    "100 classes": (_hundred_classes, lambda c, size: c ** (1 + 4 * size)),
    "three values": (lambda: np.array([0.6, 0.75, 0.9])[np.arange(_POOL) % 3], _overconfident),
    "soft labels": (lambda: _EVEN, lambda c, size: c + size * np.sin(4 * np.pi * c)),
    "random weights": (lambda: 0.5 + _EVEN / 2, _overconfident),
    "mistakes weigh 4": (lambda: 0.5 + _EVEN / 2, _overconfident),
}


def _bin(confidence, num_bins):
    return np.searchsorted(np.arange(1, num_bins) / num_bins, confidence)


def _ece(index, gaps):
    return np.abs(np.bincount(index, gaps)).sum() / len(gaps)


def _smooth_error(confidence, gaps):
    masses = np.histogram(confidence, 2000, (0, 1), weights=gaps)[0] / len(gaps)

    def excess(width):
        return np.abs(ndimage.gaussian_filter1d(masses, 2000 * width, truncate=6)).sum() - width

    return optimize.brentq(excess, 1e-4, 0.5, xtol=1e-9) if gaps.any() else 0


@functools.cache
def population(shape, true_ece, num_bins):
    """Confidences, their true frequencies, each bin's gap, and the errors that weigh bins."""
    confidence, curve = SHAPES[shape][0](), SHAPES[shape][1]
    index = _bin(confidence, num_bins)

    def gaps_at(size):
        return confidence - np.clip(curve(confidence, size), 0, 1)

    size = true_ece and optimize.brentq(lambda x: _ece(index, gaps_at(x)) - true_ece, 0, 1)
    gaps = gaps_at(size)
    quantiles = np.sort(confidence)[-(-np.arange(1, num_bins) * _POOL // num_bins) - 1]
    errors = {
        "ece": true_ece,
        "adaptive_ce": _ece(np.searchsorted(quantiles, confidence), gaps),
        "smooth_ce": _smooth_error(confidence, gaps),
    }
    bin_gaps = np.abs(np.bincount(index, gaps)) / np.maximum(np.bincount(index), 1)
    return confidence, confidence - gaps, bin_gaps, errors


def draw(shape, true_ece, rows, random, num_bins=15):
    """A file of binary forecasts, and the true errors."""
    confidence, frequency, bin_gaps, errors = population(shape, true_ece, num_bins)
    chances, weights = None, None
    if shape == "mistakes weigh 4":  # only one in four of them was kept
        chances = (1 + 3 * frequency) / np.sum(1 + 3 * frequency)
        frequency = 4 * frequency / (1 + 3 * frequency)
    drawn = random.choice(_POOL, rows, p=chances)
    c, p = confidence[drawn], frequency[drawn]
    labels = (random.random(rows) < p).astype(np.int32)
    if shape == "soft labels":  # ten votes a row
        votes = random.binomial(10, p)
        labels = np.stack([10 - votes, votes], axis=1) / 10
    elif shape == "random weights":
        weights = random.lognormal(size=rows) / rows
    elif shape == "mistakes weigh 4":
        weights = 4.0 - 3 * labels
    seen = bin_gaps[np.unique(_bin(c, num_bins))]
    data = Predictions(np.stack([1 - c, c], axis=1), labels, weights=weights, kind="probs")
    return data, errors | {"average_ce": seen.mean(), "maximum_ce": seen.max()}


def coverage_and_width(shape, true_ece, rows, trials, num_bins=15):
    """For each of `KEYS`, the share of the intervals that hold the truth, and their mean width."""
    random = np.random.default_rng([list(SHAPES).index(shape), int(100 * true_ece), rows])
    results = []
    for _ in range(trials):
        data, truth = draw(shape, true_ece, rows, random, num_bins)
        found = measure(data, num_bins, mode="positive_class", seed=0)
        results.append([(truth[key], *found.intervals[key]) for key in KEYS])
    truths, lows, highs = np.moveaxis(np.array(results), 2, 0)
    return np.mean((lows <= truths) & (truths <= highs), axis=0), np.mean(highs - lows, axis=0)


def main():
    settings = list(itertools.product(TRIALS, TRUE_ECES))
    results = [[coverage_and_width(x, ece, n, TRIALS[n]) for n, ece in settings] for x in SHAPES]
    coverage, width = np.moveaxis(np.array(results), 2, 0)
    by_setting = [
        [f"{n:,}", str(ece), *(f"{c:.1%}, {w:.3f}" for c, w in zip(*cells, strict=True))]
        for (n, ece), *cells in zip(settings, coverage.min(0), np.median(width, 0), strict=True)
    ]
    by_shape = [
        [shape, *(f"{c:.1%}" for c in lowest)]
        for shape, lowest in zip(SHAPES, coverage.min(1), strict=True)
    ]
    header = [METRICS[key].label for key in KEYS]
    tables = [
        Table("Lowest coverage, and median width", ["Rows", "True ECE", *header], by_setting),
        Table("Lowest coverage", ["Shape", *header], by_shape),
    ]
    print(markdown(tables))


if __name__ == "__main__":
    main()

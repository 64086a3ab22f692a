"""What a calibrator remembers of its fitting rows: a few sums, against which new rows are held."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tsmix._src.calibrators.method import Stored, positive
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.status import FitStatus

RATE_SCALE, RATE_SHIFT = "rate_scale", "rate_shift"
BANDS = 8  # of confidence, each with as many fitting rows
_FEW_CLASSES = 10  # up to which each predicted class has its own bands
_AMPLE_VALUES, _AMPLE_ROWS = 2 * 10**7, 200_000
_VALUES_FOR_BIASES, _ROWS_FOR_CORRELATIONS = 2 * 10**6, 2000
LEAST_RATE = 1e-12


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """Sums over the *reference* probabilities: the calibrated ones, after `scale` and `bias`.

    Those two give a method that has no term for each class its right level. Without that, a change
    of the classes' rates cannot be read from its probabilities.
    """

    scale: np.ndarray
    bias: np.ndarray  # [K]
    rates: np.ndarray  # [K], the mean probabilities
    sharpness: np.ndarray  # [K], their variances as shares of those of the labels
    dependence: np.ndarray  # the sum of the squares of all their correlations
    edges: np.ndarray  # [BANDS - 1], of the probability that the top class is wrong
    counts: np.ndarray  # [K, cells], the observations by true class and by cell
    current: np.ndarray  # [K], the rates that the calibrator now expects
    current_noise: np.ndarray  # 1 over the rows from which those were estimated, or 0

    @staticmethod
    def stored(size: int) -> dict[str, Stored]:
        return {
            **dict.fromkeys(("scale", "dependence"), Stored(allows=positive)),
            **dict.fromkeys(("rates", "sharpness"), Stored(("K",), positive)),
            "bias": Stored(("K",)),
            "edges": Stored((BANDS - 1,), lambda x: x >= 0),
            "counts": Stored(("K", num_cells(size)), lambda x: x >= 0),
            "current": Stored(("K",), lambda x: x >= 0),
            "current_noise": Stored(allows=lambda x: x >= 0),
        }

    def stage(self, rates: np.ndarray) -> Params:
        """The arrays that take calibrated logits to those at these rates."""
        shift = self.bias + np.log(rates.clip(LEAST_RATE)) - np.log(self.rates)
        return {RATE_SCALE: self.scale, RATE_SHIFT: shift}

    def noise(self, rates: np.ndarray) -> float:
        """1 over the observations that the fitting rows are worth at these rates."""
        rows = self.counts.sum(1)
        expected = self.rates * rows.sum()  # a class without a row still has its probabilities
        return float((rates**2 / np.maximum((rows + expected) / 2, 0.5)).sum())


def at_new_rates(xp: Arrays, params: Params, calibrated: Array) -> Array:
    moved = params[RATE_SCALE] * xp.log_softmax(calibrated) + params[RATE_SHIFT][None, :]
    return xp.log_softmax(moved)


def probs_after(stage: Params, calibrated: np.ndarray) -> np.ndarray:
    """On the host, the probabilities that `at_new_rates` gives."""
    stage = {name: np.asarray(value, calibrated.dtype) for name, value in stage.items()}
    return NUMPY.map_rows(lambda block: np.exp(at_new_rates(NUMPY, stage, block)), calibrated)


def num_cells(size: int) -> int:
    return BANDS * (size if size <= _FEW_CLASSES else 1)


def doubts_of(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's top class, and the others' probability, which unlike 1 - p is not rounded."""
    top = probs.argmax(1)
    return top, NUMPY.row_sums(NUMPY.without_column(probs, top))[0]


def cells_of(top: np.ndarray, doubts: np.ndarray, edges: np.ndarray, size: int) -> np.ndarray:
    bands = NUMPY.as_index(NUMPY.searchsorted(edges, doubts))
    return bands + BANDS * top if size <= _FEW_CLASSES else bands


def moments(probs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean probabilities, and their `sharpness`."""
    shares = (weights / weights.sum()).astype(probs.dtype)
    mean = NUMPY.sum_rows(lambda w, p: w @ p, shares, probs)
    spread = NUMPY.sum_rows(lambda w, p: w @ (p - mean) ** 2, shares, probs).astype(float)
    rates = mean.astype(float).clip(LEAST_RATE)
    rates /= rates.sum()
    return rates, (spread / (rates * (1 - rates) + LEAST_RATE)).clip(1e-9, 1)


def summarise(sample: Sample, calibrate: Callable[[Array], Array], has_biases: bool) -> Summary:
    """On the host. `calibrate` maps a block of the sample's logits."""
    size = sample.num_classes
    sample = _thinned(sample, min(_AMPLE_VALUES // size, _AMPLE_ROWS))
    calibrated = sample.with_logits(NUMPY.map_rows(calibrate, sample.rows.scores))
    scale, bias = (1.0, np.zeros(size)) if has_biases else _level(calibrated)
    probs = probs_after({RATE_SCALE: scale, RATE_SHIFT: bias}, calibrated.rows.scores)
    weights, (top, doubts) = sample.rows.weights, NUMPY.map_rows(doubts_of, probs)
    levels = np.arange(1, BANDS) / BANDS
    edges = np.quantile(doubts, levels, method="inverted_cdf", weights=weights).astype(float)
    edges *= 1.001  # so that rounding cannot part tied rows
    cells, (classes, shares) = cells_of(top, doubts, edges, size), sample.entries
    places = classes * num_cells(size) + cells[:, None]
    counts = np.bincount(
        places.ravel(), (weights[:, None] * shares).ravel(), size * num_cells(size)
    )
    rates, sharpness = moments(probs, weights)
    return Summary(
        np.asarray(scale),
        bias,
        rates,
        sharpness,
        _dependence(probs),
        edges,
        counts.reshape(size, -1).round(3),
        rates,
        np.zeros(()),
    )


def _thinned(sample: Sample, most: int) -> Sample:
    count = len(sample.rows.weights)
    if count <= most:
        return sample
    return sample.part(np.random.default_rng(0).random(count) < most / count)


def _level(calibrated: Sample) -> tuple[float, np.ndarray]:
    some = _thinned(calibrated, _VALUES_FOR_BIASES // calibrated.num_classes)
    params, status, _ = find_method("temperature_bias").fit(some)
    scale = float(params["scale"] / params["unit"])
    if status != FitStatus.CONVERGED or not scale > 0:
        return 1.0, np.zeros(calibrated.num_classes)
    return scale, arguments.widen(params["bias"]).astype(float)


def _dependence(probs: np.ndarray) -> np.ndarray:
    some = probs[:: -(-len(probs) // _ROWS_FOR_CORRELATIONS)]
    if probs.shape[1] > len(some):  # as for a language model, they cannot be told
        return np.asarray(2.0 * probs.shape[1])
    centred = some - some.mean(0)
    centred /= np.linalg.norm(centred, axis=0) + 1e-30
    return np.asarray(max(float(np.sum((centred.T @ centred) ** 2)), probs.shape[1]))

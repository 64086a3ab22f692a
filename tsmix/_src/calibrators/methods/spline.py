"""For two classes: a smooth, monotone function from the model's log-odds to new ones.

Its prior is a Gaussian process: any straight line, a little of a parabola, and a Matérn curve of
one of several heights. The heights are averaged by their evidence, in Laplace's approximation. So
it is Platt's scaling where the rows are few, and bends as far as they prove the need.

It is a member of `auto`, and is fitted on the host alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsmix._src.calibrators.method import Fit, Method, Stored, sigmoid
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import newton
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.status import FitStatus

_CELLS, _KNOTS = 200, 14
# Standard deviations under the prior, in log-odds.
_LINE, _PARABOLA, _HEIGHTS = 5.0, 0.15, (0.2, 0.8, 3.0, 12.0)
_ANY_LINE = 50.0  # for a first fit, which finds where the rows are in doubt
_LENGTH = 1.3  # of the Matérn curve, where the knots span 1
_MOST_VARIANCE = 1.0  # far from any mistake, the posterior is nothing like a Gaussian
_LEAST_RISE = 1e-3  # between two knots, so that the rows keep their order


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    knots, values = params["knots"][None, :], params["values"][:, None]
    ways = (logits[:, 1:] - logits[:, :1] - knots[:, :-1]) / (knots[:, 1:] - knots[:, :-1])
    rises = values[1:, :] - values[:-1, :]
    odds = values[:1, :] + xp.matmul(xp.clip(ways, min=0.0, max=1.0), rises)
    return odds * xp.constant([[-0.5, 0.5]], odds)


class _Cells(NamedTuple):
    """Rows of nearly the same log-odds, together."""

    weights: np.ndarray
    events: np.ndarray

    def posterior(self, inputs: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, ...]:
        """For weights with a standard normal prior: their mode, covariance and log evidence."""

        def derivatives(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            probs = sigmoid(inputs @ point)
            hessian = (inputs.T * (self.weights * probs * (1 - probs))) @ inputs
            gradient = (self.weights * probs - self.events) @ inputs
            return gradient + point, hessian + np.eye(len(point))

        def expand(point: np.ndarray) -> tuple[float, Callable]:
            odds = inputs @ point
            loss = self.weights @ np.logaddexp(0, odds) - self.events @ odds + point @ point / 2
            return loss, lambda: newton.dense_step(*derivatives(point))

        point = newton.minimise(expand, start, 1e-2 / (1 + self.weights.sum())).point
        _, hessian = derivatives(point)
        evidence = -expand(point)[0] - np.linalg.slogdet(hessian)[1] / 2
        return point, np.linalg.inv(hessian), evidence


def _fit(sample: Sample) -> Fit:
    logits, weights = sample.rows.scores, sample.rows.weights.astype(float)
    classes, shares = sample.entries
    events = weights * (shares * classes).sum(1)
    margins, is_certain = _finite(logits[:, 1].astype(float) - logits[:, 0])
    places = _places(margins, weights)

    def cells_of(kept: Array) -> _Cells:
        return _Cells(np.bincount(places, weights * kept), np.bincount(places, events * kept))

    cells = cells_of(1)
    points = np.bincount(places, weights * margins) / cells.weights
    information = _information(points, cells)
    knots = _knots(points, np.sqrt(information * cells.weights), sample.dtype)
    hats = np.stack([np.interp(points, knots, row) for row in np.eye(len(knots))], axis=1)
    line, bends = _basis(knots, hats, information)
    spread = 1 / np.sqrt(max(float(sample.strength), 1e-4))
    sizes = [np.r_[_PARABOLA, np.full(len(knots), height)] for height in _HEIGHTS]
    bases = [spread * np.hstack([_LINE * line, size * bends]) for size in sizes]

    def fit_to(cells: _Cells, starts: list[np.ndarray]) -> tuple[Params, list[np.ndarray]]:
        found = [cells.posterior(hats @ x, start) for x, start in zip(bases, starts, strict=True)]
        modes, covariances, evidence = zip(*found, strict=True)
        odds = np.array(list(map(_predictive, bases, modes, covariances)))
        chances = np.exp(evidence - np.max(evidence))
        values = np.log(chances @ sigmoid(odds)) - np.log(chances @ sigmoid(-odds))
        values = _monotone(values, information @ hats + 1e-12)
        ends = _extended(knots, values, is_certain)
        return {name: x.astype(sample.dtype) for name, x in ends.items()}, list(modes)

    params, modes = fit_to(cells, [np.zeros(bases[0].shape[1])] * len(bases))
    return Fit(params, np.int32(FitStatus.CONVERGED), lambda kept: fit_to(cells_of(kept), modes)[0])


def _finite(margins: np.ndarray) -> tuple[np.ndarray, tuple[bool, bool]]:
    """A certain row lies a little beyond the others. With them, whether each end has one."""
    finite = np.abs(margins[np.isfinite(margins)])
    far = 1.25 * finite.max() if finite.any() else 1.0
    return margins.clip(-far, far), (margins.min() == -np.inf, margins.max() == np.inf)


def _places(margins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's cell. A cell is narrow both in its share of the rows and in the log-odds."""
    values, places = np.unique(margins, return_inverse=True)
    ranks = _midranks(np.bincount(places, weights))
    ways = (values - values[0]) / (np.ptp(values) or 1)
    cells = np.round(_CELLS * ranks) + np.round(_CELLS / 2 * ways)
    return np.cumsum(np.diff(cells, prepend=cells[0]) > 0)[places]


def _midranks(weights: np.ndarray) -> np.ndarray:
    return (np.cumsum(weights) - weights / 2) / weights.sum()


def _line(points: np.ndarray, weights: np.ndarray, at: np.ndarray) -> np.ndarray:
    centre = np.average(points, weights=weights)
    spread = np.sqrt(np.average((points - centre) ** 2, weights=weights))
    if not (spread and np.ptp(points)):  # one point may differ from its own mean by rounding
        spread = 1
    return np.stack([np.ones_like(at), (at - centre) / spread], axis=1)


def _information(points: np.ndarray, cells: _Cells) -> np.ndarray:
    """What each cell says of its log-odds, under Platt's scaling."""
    inputs = _ANY_LINE * _line(points, cells.weights, points)
    probs = sigmoid(inputs @ cells.posterior(inputs, np.zeros(2))[0])
    return cells.weights * (probs * (1 - probs) + 1e-9)


def _knots(points: np.ndarray, weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Close together where the rows are many and in doubt."""
    knots = np.interp(np.linspace(0, 1, _KNOTS), _midranks(weights), points)
    knots = np.unique(knots.astype(dtype)).astype(float)
    return knots if len(knots) > 1 else knots + np.array([-1, 1]) * max(1, abs(knots[0]))


def _basis(knots: np.ndarray, hats: np.ndarray, information: np.ndarray) -> tuple[np.ndarray, ...]:
    """At the knots: a line's two terms; and the parabola and the curve, less their best lines."""
    line = _line(hats @ knots, information, knots)
    places = np.linspace(0, np.sqrt(3) / _LENGTH, len(knots))
    distances = np.abs(places[:, None] - places)
    bends = np.c_[line[:, 1] ** 2, np.linalg.cholesky((1 + distances) * np.exp(-distances))]
    weighted = hats * np.sqrt(information / information.sum())[:, None]
    bends -= line @ np.linalg.lstsq(weighted @ line, weighted @ bends, rcond=None)[0]
    bends[:, 0] /= np.linalg.norm(weighted @ bends[:, 0]) + 1e-3
    return line, bends


def _predictive(basis: np.ndarray, mode: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The log-odds of the mean probability, as MacKay (1992) approximates it."""
    variances = np.sum(basis @ covariance * basis, axis=1).clip(max=_MOST_VARIANCE)
    return basis @ mode / np.sqrt(1 + np.pi / 8 * variances)


def _monotone(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The nearest that only rise; or that only fall, for a model that is worse than chance."""
    steps = np.arange(len(values)) - (len(values) - 1) / 2
    sign = -1 if np.cov(steps, values, aweights=weights, ddof=0)[0, 1] < -1e-9 else 1
    return sign * (NUMPY.isotonic(sign * values, weights) + _LEAST_RISE * steps)


def _extended(knots: np.ndarray, values: np.ndarray, is_certain: tuple[bool, bool]) -> Params:
    """Past the rows it goes on at half its mean slope, as far again, unless they were certain."""
    reach, rise = knots[-1] - knots[0], (values[-1] - values[0]) / 2
    kept = slice(int(is_certain[0]), len(knots) + 2 - int(is_certain[1]))
    return {
        "knots": np.r_[knots[0] - reach, knots, knots[-1] + reach][kept],
        "values": np.r_[values[0] - rise, values, values[-1] + rise][kept],
    }


METHODS = [
    Method(
        "spline",
        "a smooth curve of the log-odds",
        _fit,
        _apply,
        {
            "knots": Stored(("L",), lambda knots: len(knots) > 1 and np.diff(knots) > 0),
            "values": Stored(("L",)),
        },
        serves=lambda rows, classes: classes == 2,
        stands_alone=False,
    )
]

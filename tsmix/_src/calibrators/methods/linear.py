"""Methods that are linear in the log-probabilities: class biases, vector and matrix scaling.

With `x = log_softmax(logits / unit)`, the new logits are

    scale * x + bias + max(x, -30) * diagonal + max(x, -30) @ matrix

where each method has the first few terms. With all of them it is Dirichlet calibration (Kull et
al., arXiv 1910.12656). `unit` is the typical margin of the model's mistakes, so a fit depends
neither on the logits' scale nor on a shift of a row. `scale` is free. Each other term has a
Gaussian prior at zero, whose precision starts at twice the term's size and then follows the
evidence, so with few rows every method falls back on one temperature.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.calibrators.method import (
    Fit,
    Method,
    Stored,
    positive,
    share,
    status_of,
    tempered,
    without_zeros,
)
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import newton
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.formulas import label_gap, soft_labels
from tsmix._src.core.status import FitStatus
from tsmix._src.core.validity import first_status
from tsmix._src.temperature import solver

_AXES = {"scale": 0, "bias": 1, "diagonal": 1, "matrix": 2}
_FINITE_FLOOR = -1e9
_FEATURE_FLOOR = -30.0  # below this a log-probability says no more than "not this class"
_LEAST_LOG_PROB = -70.0  # a subnormal probability would be slow
# Under this mean NLL the rows are separated, and only a lack of steps kept the fit finite.
_SEPARATED_NLL = 1e-5
_DOUBT = 2.0  # the standard deviation of the log of a precision, before any evidence
_STEP_TOLERANCE = 1e-2  # of a Newton step's own solution


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    log_probs = tempered(xp, logits, params["unit"])
    return without_zeros(xp, _transform(xp, params, log_probs), params["smoothing"])


def _transform(xp: Arrays, params: Params, log_probs: Array) -> Array:
    logits = _terms(xp, params, *_features(xp, log_probs))
    return xp.where_any(log_probs == -math.inf, lambda: -math.inf, logits)


def _features(xp: Arrays, log_probs: Array) -> tuple[Array, Array]:
    return xp.clip(log_probs, min=_FINITE_FLOOR), xp.clip(log_probs, min=_FEATURE_FLOOR)


def _terms(xp: Arrays, params: Params, finite: Array, floored: Array) -> Array:
    logits = params["scale"] * finite + params["bias"][None, :]
    if "diagonal" in params:
        logits = logits + floored * params["diagonal"][None, :]
    if "matrix" in params:
        logits = logits + xp.matmul(floored, params["matrix"])
    return logits


def _fit(terms: tuple[str, ...], sample: Sample) -> Fit:
    xp, model, weights = sample.xp, _Model(terms, sample), sample.possible.weights
    usual = {
        x: xp.asarray(2 * size * (x != "scale"), sample.dtype) for x, size in model.sizes.items()
    }

    def fit_round(state: tuple, number: Array) -> tuple[tuple, Array]:
        """A rough fit under the usual precisions gives the evidence for those of the second."""
        (point, _, _), earlier = state
        precisions = xp.cond(
            number > 0, lambda: model.evident_precisions(point, earlier), lambda: earlier
        )
        tolerance = xp.where(number > 0, newton.exact(sample.dtype), newton.NEARBY)
        bends = model.curvature(point)
        return (model.minimise(point, weights, precisions, bends, tolerance), precisions), bends

    # A temperature is only where the search starts, so no derivative passes through it.
    status = solver.classify(sample.survey)
    temperature = solver.rough_temperature(*xp.stop_gradient((sample.possible, sample.survey)))
    scale = xp.where(status == FitStatus.CONVERGED, xp.stop_gradient(model.unit / temperature), 1)
    first = (model.point_of_scale(scale), np.False_, scale), usual
    ((point, converged, loss), precisions), bends = xp.scan(fit_round, first, 2, like=model.unit)
    unchanged = (status == FitStatus.AT_ZERO) | (loss < _SEPARATED_NLL)

    def params_at(point: Array) -> Params:
        identity = model.point_of_scale(xp.ones_like(scale))
        params = model.params(xp.where(unchanged, identity, point))
        return params | {"unit": xp.where(unchanged, 1, model.unit), "smoothing": sample.smoothing}

    def refit(kept: Array) -> Params:
        nearby, _, _ = model.minimise(point, weights * kept, precisions, bends[-1], newton.NEARBY)
        return params_at(nearby)

    status = first_status((unchanged, FitStatus.AT_ZERO), default=status_of(converged))
    return Fit(params_at(point), status, refit)


class _Model:
    """The NLL and its derivatives at a point, which is the terms in one vector.

    In a point the features are centred, so that they do not compete with the biases.
    """

    def __init__(self, terms: tuple[str, ...], sample: Sample) -> None:
        self.xp = xp = sample.xp
        self.sample, self.rows = sample, sample.possible
        self.unit = unit = solver.typical_gap(sample.survey)
        self.sizes = {name: sample.num_classes ** _AXES[name] for name in terms}
        units = xp.broadcast_to(unit, self.rows.weights.shape)[:, None]
        self.log_probs = xp.map_rows(functools.partial(tempered, xp), self.rows.scores, units)
        self.centre = xp.sum_rows(
            lambda shares, x: xp.matmul(shares, _features(xp, x)[1]),
            self.rows.weights / self.rows.weights.sum(),
            self.log_probs,
        )
        self._memory: dict = {}  # every fold's refit starts at the same point

    def point_of_scale(self, scale: Array) -> Array:
        rest = self.xp.zeros(sum(self.sizes.values()) - 1, scale.dtype)
        return self.xp.concat([scale[None], rest])

    def params(self, point: Array) -> Params:
        """For features that are not centred."""
        params = self._split(point)
        if "diagonal" in params:
            params["bias"] = params["bias"] - self.centre * params["diagonal"]
        if "matrix" in params:
            params["bias"] = params["bias"] - self.xp.matmul(self.centre, params["matrix"])
        return params

    def minimise(
        self, start: Array, weights: Array, precisions: Params, curvature: Array, tolerance: Array
    ) -> tuple:
        """A `Minimum`. It is differentiated implicitly: the gradient stays zero as rows move."""
        xp, total, eps = self.xp, weights.sum(), float(np.finfo(start.dtype).eps)
        each = {name: xp.full(size, precisions[name]) for name, size in self.sizes.items()}
        prior = self.sample.strength * self._join(each)

        def gradient(point: Array) -> Array:
            def of_block(weights: Array, log_probs: Array, labels: Array) -> Array:
                probs, _ = self._softmax(self.params(point), log_probs, labels)
                return self._slopes(weights, log_probs, probs, labels)

            sums = xp.sum_blocks(of_block, weights, self.log_probs, self.rows.labels)
            return (sums + prior * point) / total

        def expand(point: Array) -> tuple[Array, Callable]:
            def propose() -> tuple[Array, Array]:
                sums = xp.sum_blocks(self._slopes, weights, self.log_probs, probs, self.rows.labels)
                slopes, ridge = sums + prior * point, prior + eps * total
                step = newton.conjugate_gradients(
                    lambda x: self._bend(weights, probs, x) + ridge * x,
                    -slopes,
                    self._preconditioner(curvature, ridge),
                    _STEP_TOLERANCE,
                )
                return slopes / total, step

            probs, losses = xp.remembered(self._memory, self._predict, point)
            return ((weights * losses).sum() + (prior * point**2).sum() / 2) / total, propose

        def solve(hessian_times: Callable, target: Array) -> Array:
            return newton.conjugate_gradients(
                lambda x: hessian_times(x) + eps * x, target, lambda x: x, eps**1.5
            )

        return xp.root(
            gradient, lambda x: tuple(newton.minimise(expand, x, tolerance)), solve, start
        )

    def curvature(self, point: Array) -> Array:
        """Two rows: the Hessian's diagonal, and each entry's coupling with its class's bias."""
        xp = self.xp

        def of_block(weights: Array, log_probs: Array, probs: Array) -> Array:
            finite, floored = _features(xp, log_probs)
            centred, spread = floored - centre[None], probs * (1 - probs)
            deviations = finite - xp.row_dot(probs, finite)[:, None]
            scale = xp.matmul(weights, xp.row_dot(probs * deviations, deviations))
            squares = self._class_sums(weights, centred**2, spread) | {"scale": scale}
            couplings = self._class_sums(weights, centred, spread) | {"scale": 0 * scale}
            return xp.stack([self._join(squares), self._join(couplings)])

        probs, _ = xp.remembered(self._memory, self._predict, point)
        centre, *arrays = xp.stop_gradient((self.centre, self.rows.weights, self.log_probs))
        return xp.sum_blocks(of_block, *arrays, probs)

    def evident_precisions(self, point: Array, usual: Params) -> Params:
        """From a fit under the `usual` ones."""
        xp, terms = self.xp, self._split(point)

        def of_block(weights: Array, log_probs: Array, labels: Array, left_out: Array) -> list:
            probs, _ = self._softmax(self.params(point), log_probs, labels)
            spreads = probs * (1 - probs), left_out[:, None] * _residuals(xp, probs, labels) ** 2
            squares = (_features(xp, log_probs)[1] - self.centre[None]) ** 2
            return [self._class_sums(weights, squares, x) for x in spreads]

        arrays = self.log_probs, self.rows.labels, self.sample.left_out
        known, noise = xp.sum_blocks(of_block, self.rows.weights, *arrays)
        found = dict(usual)
        for name in known:
            slopes = terms[name] * (known[name] + self.sample.strength * usual[name])  # at 0
            found[name] = _evident_precision(xp, slopes**2 - noise[name], known[name], usual[name])
        return found

    def _predict(self, point: Array) -> tuple[Array, Array]:
        """Each row's probabilities, and its loss. They cannot be differentiated."""
        xp = self.xp
        of_block = functools.partial(self._softmax, xp.stop_gradient(self.params(point)))
        return xp.map_rows(of_block, *xp.stop_gradient((self.log_probs, self.rows.labels)))

    def _softmax(self, params: Params, log_probs: Array, labels: Array) -> tuple[Array, Array]:
        xp = self.xp
        gaps = xp.below_top(self.sample.among_seen(_transform(xp, params, log_probs)))
        masses = xp.exp(xp.maximum(gaps, _LEAST_LOG_PROB))
        norm = xp.row_sum(masses)
        return masses * (1 / norm), xp.log(norm[:, 0]) + label_gap(gaps, 0 * norm, labels)

    def _class_sums(self, weights: Array, features: Array, values: Array) -> Params:
        """For each entry of a term but the scale: over the rows, `values` times its feature."""
        xp = self.xp
        sums = {"bias": xp.matmul(weights, values)}
        if "matrix" in self.sizes:
            sums["matrix"] = xp.matmul(features.T, values * weights[:, None])
            sums["diagonal"] = sums["matrix"].diagonal()
        elif "diagonal" in self.sizes:
            sums["diagonal"] = xp.matmul(weights, values * features)
        return sums

    def _pull_back(self, weights: Array, finite: Array, floored: Array, slopes: Array) -> Array:
        """From slopes in a block's logits to slopes in the point."""
        scale = self.xp.matmul(weights, self.xp.row_dot(slopes, finite))
        sums = self._class_sums(weights, floored - self.centre[None], slopes)
        return self._join(sums | {"scale": scale})

    def _slopes(self, weights: Array, log_probs: Array, probs: Array, labels: Array) -> Array:
        residuals = _residuals(self.xp, probs, labels)
        return self._pull_back(weights, *_features(self.xp, log_probs), residuals)

    def _bend(self, weights: Array, probs: Array, direction: Array) -> Array:
        """The Hessian times a vector."""
        xp, params = self.xp, self.params(direction)
        if "matrix" in params:  # which can do the diagonal's work too
            params["matrix"] = params["matrix"] + xp.diag(params.pop("diagonal"))

        def of_block(weights: Array, log_probs: Array, probs: Array) -> Array:
            features = _features(xp, log_probs)
            moves = _terms(xp, params, *features)
            slopes = probs * (moves - xp.row_dot(probs, moves)[:, None])
            return self._pull_back(weights, *features, slopes)

        return xp.sum_blocks(of_block, weights, self.log_probs, probs)

    def _preconditioner(self, curvature: Array, ridge: Array) -> Callable[[Array], Array]:
        """All of a class's entries move its logit alike, as far as their features have a mean.

        So its block of the Hessian is taken as a diagonal plus one outer product, which Sherman
        and Morrison's formula inverts.
        """
        xp, size = self.xp, self.sample.num_classes
        squares, couplings = (x[1:].reshape(-1, size) for x in curvature)  # a column for each class
        # Short of the whole, so that rounding leaves some of the diagonal over.
        means = 0.999 * couplings / xp.sqrt(xp.maximum(squares[:1], 1e-30))
        diagonal = squares - means**2 + ridge[1:].reshape(-1, size)
        pulls = means / diagonal
        pushes = pulls / (1 + (means * pulls).sum(0, keepdims=True))

        def precondition(vector: Array) -> Array:
            entries = vector[1:].reshape(-1, size)
            solved = entries / diagonal - pushes * (pulls * entries).sum(0, keepdims=True)
            return xp.concat([vector[:1] / (curvature[0, :1] + ridge[:1]), solved.reshape(-1)])

        return precondition

    def _split(self, point: Array) -> Params:
        terms, start = {}, 0
        for name, size in self.sizes.items():
            shape = (self.sample.num_classes,) * _AXES[name]
            terms[name], start = point[start : start + size].reshape(shape), start + size
        return terms

    def _join(self, terms: Params) -> Array:
        return self.xp.concat([terms[name].reshape(-1) for name in self.sizes])


def _residuals(xp: Arrays, probs: Array, labels: Array) -> Array:
    return probs - soft_labels(labels, probs.shape[1], probs.dtype)


def _evident_precision(xp: Any, signal: Array, information: Array, usual: Array) -> Array:
    """The posterior mean, in logs, of a term's precision, with its entries taken as independent.

    `signal` is how far each entry's squared slope exceeds what single rows give it. A model's own
    idea of that noise is too low where its tails are too thin, which would pass for evidence.
    """
    signal, information = signal.reshape(1, -1), information.reshape(1, -1)
    offsets = xp.constant(np.linspace(-14, 8, 45), signal)
    precisions = usual * xp.exp(offsets)[:, None]
    evidence = (signal + information) / (information + precisions)
    evidence -= xp.log1p(information / precisions)
    chances = xp.softmax((evidence.sum(1) - (offsets / _DOUBT) ** 2) / 2)
    return usual * xp.exp((chances * offsets).sum())


def _method(name: str, label: str, terms: tuple[str, ...], rank: int, most: float) -> Method:
    arrays = {term: Stored(("K",) * _AXES[term]) for term in ("scale", *terms)}
    return Method(
        name,
        label,
        functools.partial(_fit, tuple(arrays)),
        _apply,
        {"unit": Stored(allows=positive), **arrays, "smoothing": Stored(allows=share)},
        rank,
        serves=lambda rows, classes: classes <= min(rows / 2, most),
    )


METHODS = [
    _method("temperature_bias", "temperature with class biases", ("bias",), 1, math.inf),
    _method("vector", "vector scaling", ("bias", "diagonal"), 3, math.inf),
    _method("matrix", "matrix scaling", ("bias", "diagonal", "matrix"), 5, 200),
]

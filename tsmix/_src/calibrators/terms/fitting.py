"""Fits the terms of features, members and groups, and gives each row's held-out sum of them."""

import dataclasses

import numpy as np

from tsmix._src.calibrators.folds import deal
from tsmix._src.calibrators.sample import Sample
from tsmix._src.calibrators.terms import inputs as terms
from tsmix._src.calibrators.terms.inputs import FLOOR, KNOTS, Extra, Inputs
from tsmix._src.calibrators.terms.regression import FREE, Regression, fit_together
from tsmix._src.core import newton
from tsmix._src.core.arrays import Params
from tsmix._src.core.formulas import soft_labels
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import split
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.status import FitStatus

_AMPLE_VALUES, _AMPLE_ROWS = 500_000, 3000  # for a few shared weights
_CLASSES_FOR_SCALES, _CLASSES_FOR_BIASES = 30, 200
_CHANCE = 5.0  # nats over all the rows, which useless features seldom gain
_SHRINKAGES, _OF_MANY = (0.03, 0.3, 3.0), (1.0,)  # as shares of the mean variance
_MANY = 768  # features, from which each solve costs as much as the rest of the fit
MAX_CLASSES, MAX_FEATURES = 2000, 8192


class Terms:
    """For admitted rows, and their `Sample`. `held_out` are the rows, with those sums as logits."""

    def __init__(self, rows: Predictions, sample: Sample) -> None:
        _require_sensible(rows)
        self._rows, self._sample, self._logits = rows, sample, rows.logits()
        self._weights = sample.possible.weights.astype(np.float32)
        self._labels = soft_labels(sample.possible.labels, rows.num_classes, np.float32)
        self._allowed = (sample.rows.scores > -np.inf) & (sample.seen | ~sample.seen.any())
        self._allowed |= ~self._allowed.any(1, keepdims=True)
        # A row of a table of counts would be in every fold, and is too many to be learned by heart.
        shares = [] if rows.counts else deal(rows)
        self._folds = [np.flatnonzero(share) for share in shares if share.any()]
        self.params: Params = {"unit": _unit(sample)}
        total = self._fit_shared()
        if rows.groups is not None:
            total = self._fit_groups(total)
        self.unseen = tuple(np.flatnonzero(~sample.seen).tolist())
        if self.unseen:
            self.params["seen"] = sample.seen
        self.params = {name: np.asarray(value, np.float32) for name, value in self.params.items()}
        logits = terms.finished(NUMPY, self.params, self._logits, total)
        plain = dataclasses.replace(rows, features=None, groups=None, members=None)
        self.held_out = dataclasses.replace(plain, scores=logits, kind="logits")

    @property
    def inputs(self) -> Inputs:
        rows, source = self._rows, self._rows.source
        return Inputs(
            0 if rows.features is None else rows.features.shape[1],
            () if rows.groups is None else tuple(self._groups),
            0 if rows.members is None else rows.members.shape[1],
            rows.member_axis,
            source.feature_columns if source and rows.features is not None else (),
            source.group_column if source and rows.groups is not None else None,
            source.member_files if source and rows.members is not None else (),
        )

    def _fit_shared(self) -> np.ndarray:
        rows, params, size = self._rows, self.params, self._rows.num_classes
        base = terms.floored(NUMPY, self._logits, params["unit"])
        most = max(_AMPLE_VALUES // size, _AMPLE_ROWS)
        some = np.sort(np.random.default_rng(0).permutation(len(base))[:most])
        columns, blocks, members = [base[some]], [FREE], members_of(rows)
        if members is not None:
            each = self._member_columns(members)[:, some]
            columns += [each.mean(0), *(each - each.mean(0))]
            blocks += [0, *[1] * len(each)]
        if rows.features is not None:
            predictors = _Predictors(
                rows.features, self._labels, np.exp(base), self._weights, self._folds
            )
            predicted = predictors.held_out(some)
            centred = predicted - np.einsum("jnk,nk->jn", predicted, np.exp(base[some]))[..., None]
            sizes = np.sqrt(np.einsum("jnk,nk->j", centred**2, np.exp(base[some])) / len(some))
            columns += list(centred / (sizes[:, None, None] + 1e-20))
            blocks += [2, 3] * (len(predicted) // 2)
        # Class biases are fitted so that they mislead no weight, and then left to the method.
        by_class = int(size <= _CLASSES_FOR_SCALES)
        given = self._labels[some], self._weights[some], self._allowed[some]
        regression = Regression(base[some], base[some], np.stack(columns), *given, by_class)
        blocks += [4] * (by_class * size)
        (point,), _ = fit_together([regression], np.array(blocks))
        point = _unless_by_chance(regression, point, np.isin(blocks, (2, 3)))

        weights = point[: len(columns)]
        params |= {"scale": np.float32(1 + weights[0]), "bias": np.zeros(size, np.float32)}
        if members is not None:
            own = weights[2 : 2 + len(each)]
            params["member_weights"] = np.float32(own - own.mean() + weights[1] / len(own))
        total = terms.shared_terms(NUMPY, params, self._logits, Extra(members=members))
        if rows.features is not None:
            shares = np.float32(weights[-len(sizes) :] / (sizes + 1e-20))
            *matrices, matrix = (np.tensordot(shares, x, 1) for x in predictors.matrices)
            *offsets, offset = (shares @ x for x in predictors.offsets)
            for fold, own, shift in zip(self._folds, matrices, offsets, strict=True):
                total[fold] += predictors.centred[fold] @ own + shift
            params |= {"feature_centre": predictors.centre, "feature_matrix": matrix}
            params["bias"] = offset
        return total

    def _member_columns(self, members: np.ndarray) -> np.ndarray:
        """`[M, N, K]`: each one's tempered log-probabilities, with a zero just below the least."""
        each, units, floors = [], [], []
        for logits in np.moveaxis(members, 1, 0):
            units.append(_unit(self._sample.with_logits(logits.astype(self._sample.dtype))))
            own = terms.floored(NUMPY, logits, units[-1])
            floors.append(max(own[logits > -np.inf].min() - 1, FLOOR))
            each.append(np.maximum(own, floors[-1]))
        self.params |= {"member_units": np.array(units), "member_floors": np.array(floors)}
        return np.stack(each)

    def _fit_groups(self, shared: np.ndarray) -> np.ndarray:
        rows, size = self._rows, self._rows.num_classes
        names = list(map(terms.group_name, rows.group_names))
        used = np.unique(np.array(names, object)[np.unique(rows.groups)])
        self._groups = list(used)
        codes = np.searchsorted(used, np.array(names, object))[rows.groups]
        members = split(codes, len(used))
        base = NUMPY.clip(NUMPY.log_softmax(shared), FLOOR)
        by_class = (size <= _CLASSES_FOR_BIASES) + (size <= _CLASSES_FOR_SCALES)
        curves = np.stack([np.maximum(base, knot) for knot in KNOTS])
        given = self._labels, self._weights, self._allowed
        whole = Regression(base, base, curves, *given, by_class)
        blocks = np.array([0, *[1] * (len(KNOTS) - 1), *np.repeat([2, 3][:by_class], size)])
        # What the groups have in common must not pass for a difference between them.
        (common,), _ = fit_together([whole], blocks)
        whole = whole._replace(start=whole.logits(common))
        points, prior = fit_together([whole.take(own) for own in members], blocks)

        table = common + np.vstack([points, np.zeros(len(blocks))])
        parts = np.hsplit(table, len(KNOTS) + size * np.arange(by_class))
        self.params |= dict(
            zip(("group_curves", "group_biases", "group_scales"), parts, strict=False)
        )
        fold_of = np.full(len(base), -1)
        for number, fold in enumerate(self._folds):
            fold_of[fold] = number
        total = np.empty_like(base)
        for own, point in zip(members, points, strict=True):
            for number in np.unique(fold_of[own]):
                held, kept = own[fold_of[own] == number], own[fold_of[own] != number]
                refit = point if number < 0 else np.zeros_like(point)
                if len(kept):
                    refit = whole.take(kept).fit(point, prior, newton.NEARBY)
                total[held] = whole.take(held).logits(refit)
        return total


class _Predictors:
    """Linear predictors of the classes from features, each fitted without one fold and with all.

    One is a linear discriminant. The other is a ridge regression of what the model leaves
    unexplained. Each comes at several shrinkages of the covariance. Held-out rows then weight them,
    and their weighted sum is one matrix.

    `matrices[f][j]` is `[D, K]`, and `offsets[f][j]` is `[K]`. The last f leaves out no fold.
    """

    def __init__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        probs: np.ndarray,
        weights: np.ndarray,
        folds: list[np.ndarray],
    ) -> None:
        self.centre, self._folds = (weights / weights.sum()) @ features, folds
        self.centred = centred = np.subtract(features, self.centre, dtype=np.float32)
        spread = np.abs(centred[:: 1 + len(centred) // 2000]).mean(0, dtype=float)
        # A unit that hardly ever fires is not blown up.
        scales = spread + 0.3 * np.median(spread[spread > 0]) if spread.any() else spread + 1
        sums = []
        for rows in folds:
            roots = np.sqrt(weights[rows])[:, None]
            inputs = centred[rows] * (1 / scales).astype(np.float32) * roots
            targets = np.hstack([labels[rows], labels[rows] - probs[rows]]) * roots
            sums.append([inputs.T @ inputs, inputs.T @ targets, weights[rows] @ labels[rows]])
        whole = [sum(parts) for parts in zip(*sums, strict=True)]
        without = [[total - part for total, part in zip(whole, own, strict=True)] for own in sums]
        fits = [_from_sums(*own) for own in (*without, whole)]
        matrices, self.offsets = zip(*fits, strict=True)
        self.matrices = [own / scales[:, None].astype(np.float32) for own in matrices]

    def held_out(self, some: np.ndarray) -> np.ndarray:
        """`[J, rows, K]`, each row by the predictors that were fitted without it."""
        count, _, size = self.matrices[0].shape
        found = np.zeros((count, len(some), size), np.float32)
        for fold, matrices, offsets in zip(self._folds, self.matrices, self.offsets, strict=False):
            places = np.flatnonzero(np.isin(some, fold))
            found[:, places] = self.centred[some[places]] @ matrices + offsets[:, None]
        return found


def _from_sums(
    gram: np.ndarray, products: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, ...]:
    from scipy import linalg  # which is slow to import

    counts, (sums, residuals) = counts.clip(0), np.hsplit(products, 2)
    means, total = sums / (counts + 1), counts.sum() + 1e-30
    within = (gram - (sums / np.maximum(counts, 1e-6)) @ sums.T) / total
    targets = np.hstack([means, residuals / (counts + 1)])
    variance = np.trace(gram) / total / len(gram) + 1e-12
    solutions = [targets / variance]  # the limit of a large shrinkage
    for shrinkage in _SHRINKAGES if len(gram) < _MANY else _OF_MANY:
        shrunk = within.copy()
        np.fill_diagonal(shrunk, within.diagonal() + shrinkage * variance)
        factor = linalg.cho_factor(shrunk.T, overwrite_a=True, check_finite=False)
        solutions.append(linalg.cho_solve(factor, targets, check_finite=False))
    matrices = np.stack([part for solution in solutions for part in np.hsplit(solution, 2)])
    offsets = np.zeros((len(matrices), len(counts)), np.float32)
    offsets[::2] = -np.sum(matrices[::2] * means, axis=1) / 2
    return matrices, offsets


def _unless_by_chance(regression: Regression, point: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Held-out predictors of noise point away from the labels, which negative weights would use."""
    without = np.where(own, 0, point)
    loss, derivatives = regression.expand(without)
    point_right = derivatives()[0][own].sum() < 0
    return point if point_right and regression.expand(point)[0] < loss - _CHANCE else without


def members_of(rows: Predictions) -> np.ndarray | None:
    """As float32 logits."""
    if rows.members is None:
        return None
    flat = Predictions(rows.members.reshape(-1, rows.num_classes), kind=rows.kind)
    return flat.logits().reshape(rows.members.shape)


def _unit(sample: Sample) -> np.float32:
    fit = sample.temperature
    return np.float32(fit.temperature if fit.status != FitStatus.AT_INFINITY else 1)


def _require_sensible(rows: Predictions) -> None:
    if rows.multilabel:
        raise ValueError(
            "features, groups and members are for one label a row, and not for `multilabel`"
        )
    if rows.num_classes > MAX_CLASSES:
        raise ValueError(f"features, groups and members are for up to {MAX_CLASSES:,} classes")
    if rows.features is None:
        return
    if rows.counts:
        raise ValueError("`features` need a row for each observation, and not a table of counts")
    if rows.features.shape[1] > MAX_FEATURES:
        raise ValueError(
            f"`features` has over {MAX_FEATURES:,} columns, the limit; pool them first"
        )

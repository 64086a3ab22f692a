"""A blend of other methods' probabilities, with shares that cross-validation finds.

This is stacking (Wolpert, 1992), in the form that maximises the held-out likelihood of a mixture.
A member is a chain of methods, such as `curve+vector`. Its share is stored as `curve+vector.share`,
and its arrays as `curve+vector.curve.slopes` and so on.

Where the rows are enough to know each class's rate, a last bias for each class, the `level`, brings
the mean forecast to that rate.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tsmix._src.calibrators import methods
from tsmix._src.calibrators.method import Chain, Fit, Method, Stored, positive, share, without_zeros
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import newton
from tsmix._src.core.arguments import require_choice
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.status import FitStatus

# Each with the numbers of classes that it is tried at. The first is the one to fall back on.
_MEMBERS = {
    ("temperature",): (2, math.inf),
    ("spline",): (2, 2),
    ("curve",): (3, math.inf),
    ("curve", "vector"): (31, math.inf),
    ("matrix", "curve"): (3, 30),
    ("curve", "overlap"): (3, math.inf),
    ("isotonic",): (2, 10),
}
_MIN_ROWS = 20
ENOUGH_HELD = 3500  # a few shares need no more held-out rows than this
# Members that the rows cannot tell apart are averaged, which does better than to pick one.
_PRIOR_ROWS = 0.5  # that speak for each member
# The spline is an average already, so the others must outdo it clearly.
_SPLINE_SHARE_OF_ROWS, _SPLINE_MOST_ROWS = 0.04, 20.0
_SMALL_SHARE, _SMALL_LOSS = 0.1, 1e-3
_EM_STEPS, _SETTLED = 200, 1e-4
# With so many rows for each class but one, a level that is not needed costs under 0.001 nats.
_ROWS_FOR_A_LEVEL, _LEVEL_PRIOR = 500, 0.1


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    stages: dict[Chain, Array] = {(): logits}  # members that begin alike share those fits
    for chain in _chains(params):
        for length, name in enumerate(chain, 1):
            if chain[:length] not in stages:
                own, before = _own(params, chain, name), stages[chain[: length - 1]]
                stages[chain[:length]] = methods.find_method(name).apply(xp, own, before)
    members = [
        xp.log_softmax(stages[chain]) + xp.log(params[_field(chain, "share")])
        for chain in _chains(params)
    ]
    blended = xp.log_sum_exp(members)
    blended = without_zeros(xp, blended, params["smoothing"])
    if "level" in params:
        blended = xp.log_softmax(blended + params["level"][None, :])
    return blended


def _fit(folds: Any, without: int | None) -> Fit:
    """With a fold left out, the other folds' held-out rows choose the shares."""
    sample = folds.sample_without(without)
    if np.count_nonzero(sample.seen) < 2:  # any change would move the class that was not seen
        one = np.ones((), sample.dtype)
        params = {"temperature.share": one, "temperature.temperature.temperature": one}
        return Fit(params | {"smoothing": sample.smoothing}, np.int32(FitStatus.CONVERGED))
    shares = _choose(folds, [fold for fold in folds.numbers if fold != without])
    params = {"smoothing": folds.sample.smoothing}
    for chain, value in shares.items():
        params[_field(chain, "share")] = np.asarray(value, sample.dtype)
        for length, name in enumerate(chain, 1):
            arrays = folds.fit(chain[:length], without).params
            params |= {_field(chain, name, key): array for key, array in arrays.items()}
    status = folds.fit(max(shares, key=shares.__getitem__)[:1], without).status
    are_enough = sample.total >= _ROWS_FOR_A_LEVEL * (sample.num_classes - 1)
    if status == FitStatus.CONVERGED and are_enough:
        params["level"] = _level(sample, params)
    return Fit(params, status)


def _choose(folds: Any, usable: list[int]) -> dict[Chain, float]:
    total, size = float(folds.sample.total), folds.sample.num_classes
    chains = [
        chain
        for chain, (fewest, most) in _MEMBERS.items()
        if fewest <= size <= most and all(methods.find_method(x).serves(total, size) for x in chain)
    ]
    if total < _MIN_ROWS or not usable:
        return {chains[0]: 1.0}
    held = np.cumsum([folds.held[fold].total for fold in usable])
    usable = usable[: np.searchsorted(held, ENOUGH_HELD) + 1]
    probs = np.stack(
        [np.concatenate([folds.at_labels(x, fold) for fold in usable]) for x in chains]
    )
    weights = np.concatenate([_entry_weights(folds.held[fold]) for fold in usable])
    for_spline = min(_SPLINE_SHARE_OF_ROWS * total, _SPLINE_MOST_ROWS)
    prior = np.array([for_spline if chain == ("spline",) else _PRIOR_ROWS for chain in chains])
    found = _pruned_shares(probs[:, weights > 0] + 1e-300, weights[weights > 0], prior)
    return {chains[member]: value for member, value in found.items()}


def _entry_weights(sample: Sample) -> np.ndarray:
    return (sample.entries[1] * sample.rows.weights[:, None]).astype(float).ravel()


def _pruned_shares(probs: np.ndarray, weights: np.ndarray, prior: np.ndarray) -> dict[int, float]:
    """Drops the least member for as long as it is small and is not missed."""
    members = [member for member, row in enumerate(probs) if np.isfinite(row).all()]
    shares, nll = _mixture(probs[members], weights, prior[members])
    while shares.min() < _SMALL_SHARE:
        rest = np.delete(members, shares.argmin()).tolist()
        fewer, reached = _mixture(probs[rest], weights, prior[rest])
        if reached > nll + _SMALL_LOSS:
            break
        members, shares = rest, fewer
    return dict(zip(members, shares, strict=True))


def _mixture(probs: np.ndarray, weights: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, float]:
    """The members' shares, by EM, and the mean NLL that they reach."""
    shares = np.full(len(probs), 1 / len(probs))
    for _ in range(_EM_STEPS):
        counts = shares * (probs @ (weights / (shares @ probs))) + prior
        shares, last = counts / counts.sum(), shares
        if abs(shares - last).max() < _SETTLED:
            break
    return shares, -np.average(np.log(shares @ probs), weights=weights)


def _level(sample: Sample, params: Params) -> np.ndarray:
    """The biases of greatest likelihood, with a weak prior that keeps them finite."""
    weights, total, counts = sample.rows.weights, sample.total, sample.class_weights

    def of_block(logits: np.ndarray) -> np.ndarray:
        return NUMPY.softmax(sample.among_seen(_apply(NUMPY, params, logits)))

    probs = NUMPY.map_rows(of_block, sample.rows.scores)
    if sample.rows.offered is not None:
        probs *= sample.rows.offered

    def expand(level: np.ndarray) -> tuple[Array, Callable]:
        factors = np.exp(level)
        norms = probs @ factors
        moved = probs * factors / norms[:, None]
        forecast = weights @ moved
        hessian = np.diag(forecast + _LEVEL_PRIOR) - (moved.T * weights) @ moved
        gradient = forecast - counts + _LEVEL_PRIOR * level
        change = weights @ np.log(norms) - counts @ level + _LEVEL_PRIOR * level @ level / 2
        # Only the change in the NLL is known, so 1 stands for the rest of it.
        return 1 + change / total, lambda: newton.dense_step(gradient / total, hessian / total)

    return newton.minimise(expand, np.zeros(sample.num_classes, sample.dtype)).point


def _field(chain: Chain, *parts: str) -> str:
    return ".".join(("+".join(chain), *parts))


def _chains(names: Collection[str]) -> list[Chain]:
    return [
        tuple(x.removesuffix(".share").split("+")) for x in sorted(names) if x.endswith(".share")
    ]


def _own(params: Params, chain: Chain, name: str) -> Params:
    prefix = _field(chain, name, "")
    return {key.removeprefix(prefix): x for key, x in params.items() if key.startswith(prefix)}


def _arrays(names: Collection[str]) -> dict[str, Stored]:
    arrays = {_field(chain, "share"): Stored(allows=positive) for chain in _chains(names)}
    if not arrays:
        raise ValueError("the blend has no member")
    for chain in _chains(names):
        for name in chain:
            require_choice("a member", name, methods.MEMBERS)
            prefix = _field(chain, name, "")
            for key, stored in methods.find_method(name).stored(()).items():
                # Each member's lengths are its own.
                shape = [x if x == "K" or isinstance(x, int) else prefix + x for x in stored.shape]
                arrays[prefix + key] = stored._replace(shape=tuple(shape))
    if "level" in names:
        arrays["level"] = Stored(("K",))
    return arrays | {"smoothing": Stored(allows=share)}


def _blend(params: Params) -> dict[str, float]:
    shares = {"+".join(chain): float(params[_field(chain, "share")]) for chain in _chains(params)}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


METHODS = [
    Method(
        "auto",
        "a cross-validated blend",
        _fit,
        _apply,
        _arrays,
        rank=math.inf,
        serves=lambda rows, classes: True,
        blend=_blend,
    )
]

"""Calibrators that are linear in the log-probabilities: class biases, vector and matrix scaling.

With `x = log_softmax(logits / unit)`, the new logits are

    scale * x + bias + max(x, -30) * diagonal + max(x, -30) @ matrix

where each method has the first few terms. `unit` is the typical margin of the model's mistakes, so
a fit depends neither on the logits' scale nor on a shift of a row. `scale` is free. Each other term
has a Gaussian prior at zero, whose precision starts at twice the term's size and then follows the
evidence, so with few rows every method falls back on one temperature.
"""

import functools
import math

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _tempered
from tsmix._src.calibrators.record import Method, Stored, from_fits, positive, share

AXES = {"scale": 0, "bias": 1, "diagonal": 1, "matrix": 2}
FINITE_FLOOR = -1e9
# Below this a log-probability says no more than "not this class".
_FEATURE_FLOOR = -30.0


def method(
    name: str, label: str, terms: tuple[str, ...], rank: float, max_classes: float = math.inf
) -> Method:
    arrays = {term: Stored(("K",) * AXES[term], since=1) for term in ("scale", *terms)}
    return Method(
        name,
        label,
        functools.partial(from_fits("linear"), tuple(arrays)),
        _apply,
        {"unit": Stored(allows=positive, since=1), **arrays, "smoothing": Stored(allows=share)},
        rank,
        serves=lambda rows, classes: classes <= min(rows / 2, max_classes),
    )


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    log_probs = _tempered.log_probs(xp, logits, params["unit"])
    logits = transform(xp, params, log_probs, floored(xp, log_probs))
    if "smoothing" not in params:  # format 1
        return logits
    return _tempered.without_zeros(xp, logits, params["smoothing"])


def floored(xp: Arrays, log_probs: Array) -> Array:
    return xp.clip(log_probs, min=_FEATURE_FLOOR)


def transform(xp: Arrays, params: Params, log_probs: Array, features: Array) -> Array:
    logits = params["scale"] * xp.clip(log_probs, min=FINITE_FLOOR) + params["bias"][None, :]
    return xp.where(log_probs == -math.inf, -math.inf, logits + class_terms(xp, params, features))


def class_terms(xp: Arrays, params: Params, features: Array) -> Array:
    terms = xp.zeros_like(features)
    if "diagonal" in params:
        terms = terms + features * params["diagonal"][None, :]
    if "matrix" in params:
        terms = terms + xp.matmul(features, params["matrix"])
    return terms

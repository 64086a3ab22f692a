"""Isotonic regression: a rising curve for each class.

Its knots are log-odds, which tell margins apart that float32 probabilities round to 1. Between
knots it is straight in the probability.
"""

import math

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _per_class
from tsmix._src.calibrators.record import Method, Stored, from_fits, share

_CERTAIN = 1e30  # stands for infinite log-odds, which JSON cannot hold
_SAME_KNOT = 2.0**-46  # probabilities of format 1 that are closer than this


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    in_odds = "unit" in params  # the knots of format 1 are probabilities
    points = log_odds(xp, logits) if in_odds else _per_class.probabilities(xp, logits)
    ends = _neighbours(xp, params["knots"], points)
    low, high = (_per_class.look_up(xp, params["knots"], end) for end in ends)
    first, last = (_per_class.look_up(xp, params["values"], end) for end in ends)
    points = xp.minimum(high, xp.maximum(low, points))
    if in_odds:
        # (p - p_low) / (p_high - p_low), in a form that is exact near 0 and near 1.
        zero = xp.zeros_like(params["unit"])
        way = xp.exp(xp.logaddexp(-high, zero) - xp.logaddexp(-points, zero))
        way = way * (xp.expm1(low - points) / xp.where(low < high, xp.expm1(low - high), 1.0))
    else:
        way = (points - low) / xp.where(high - low > _SAME_KNOT, high - low, 1.0)
    scores = xp.clip(first + way * (last - first), min=0.0)  # rounding can undershoot
    return _per_class.blend(xp, params, scores, logits)


def log_odds(xp: Arrays, logits: Array) -> Array:
    gaps = logits - xp.max(logits, axis=-1, keepdims=True)
    classes = xp.positions(logits.shape[-1], logits)
    first = classes[None, :] == xp.as_index(xp.argmax(gaps, axis=-1, keepdims=True))
    gaps = xp.clip(gaps, min=-_CERTAIN)
    behind = xp.where(first, -math.inf, gaps)
    second = xp.stop_gradient(xp.max(behind, axis=-1, keepdims=True))
    rest = xp.log(xp.sum(xp.exp(behind - second), axis=-1, keepdims=True)) + second
    others = xp.clip(xp.exp(rest) - xp.exp(gaps), min=0.0)
    return xp.where(first, -rest, gaps - xp.log1p(others))


def _neighbours(xp: Arrays, knots: Array, points: Array) -> tuple[Array, Array]:
    """The positions of the knots on each side. The standard's search takes one class at a time."""
    last = knots.shape[1] - 1
    steps = last.bit_length()

    def halve(step: int, passed: Array) -> Array:
        trial = xp.clip(passed + (2**steps >> (step + 1)), max=last)
        return xp.where(_per_class.look_up(xp, knots, trial - 1) <= points, trial, passed)

    passed = xp.loop(steps, halve, xp.as_index(knots[:, 0][None, :] <= points))
    above = xp.clip(passed, min=min(1, last), max=last)
    return xp.clip(above - 1, min=0), above


METHOD = Method(
    "isotonic",
    "isotonic regression",
    from_fits("isotonic"),
    _apply,
    {
        "knots": Stored(("K", "knots"), lambda knots: knots[:, 1:] >= knots[:, :-1], since=1),
        "values": Stored(("K", "knots"), share, since=1),
        **_per_class.BLEND_ARRAYS,
    },
    compact=from_fits("isotonic", "compact"),
    rank=6,
)

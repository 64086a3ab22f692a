"""One rising curve on the tempered log-probabilities, shared by all classes.

Networks get their small probabilities wrong in another way than their large ones, and one
temperature must split the difference. The curve is piecewise linear. The logarithms of its slopes
have a random-walk prior, so with few rows it is a straight line: a temperature.
"""

import itertools
from collections.abc import Iterator

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _tempered
from tsmix._src.calibrators.record import Method, Stored, from_fits, positive, share

KNOTS = (-16.0, -12.0, -8.0, -6.0, -4.0, -3.0, -2.0, -1.0, -0.5)


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    log_probs = _tempered.log_probs(xp, logits, params["unit"])
    bent = bend(xp, params["knots"], params["slopes"], log_probs)
    bent = _tempered.without_zeros(xp, bent, params["smoothing"])
    # Rounding must not tie a runner-up with the predicted class.
    top = xp.max(bent, axis=-1, keepdims=True)
    below = top - 2 * float(xp.finfo(top.dtype).eps) * (1 + xp.abs(top))
    behind = logits < xp.max(logits, axis=-1, keepdims=True)
    return xp.where(behind, xp.minimum(bent, below), top)


def pieces(xp: Arrays, knots: Array, log_probs: Array) -> Iterator[Array]:
    """How much of the way from 0 down to each log-probability lies in each piece."""
    ends = [*(knots[index] for index in range(len(KNOTS))), xp.zeros_like(knots[0])]
    yield xp.minimum(ends[0], log_probs) - ends[0]
    for low, high in itertools.pairwise(ends):
        yield xp.minimum(high, xp.maximum(low, log_probs)) - high


def bend(xp: Arrays, knots: Array, slopes: Array, log_probs: Array) -> Array:
    total = xp.zeros_like(log_probs)
    for index, piece in enumerate(pieces(xp, knots, log_probs)):
        total = total + slopes[index] * piece
    return total


METHOD = Method(
    "curve",
    "a shared curve",
    from_fits("curve"),
    _apply,
    {
        "unit": Stored(allows=positive),
        "knots": Stored((len(KNOTS),), lambda knots: knots < [*knots[1:], 0]),
        "slopes": Stored((len(KNOTS) + 1,), positive),
        "smoothing": Stored(allows=share),
    },
    serves=lambda rows, classes: True,
    rank=2,
)

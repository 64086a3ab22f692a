"""Tempered log-probabilities, from which the richer calibrators start, and their exact zeros.

No function of the logits' sizes can move a probability of zero. So a row with a zero gets a
`smoothing` share of the uniform prediction.
"""

import math

from tsmix._src.calibrators.arrays import Array, Arrays


def log_probs(xp: Arrays, logits: Array, unit: Array) -> Array:
    return xp.log_softmax(xp.temper(xp.below_top(logits), unit))


def with_uniform_share(xp: Arrays, logits: Array, share: Array) -> Array:
    uniform = xp.log(share / logits.shape[-1])
    return xp.logaddexp(xp.log1p(-share) + xp.log_softmax(logits), uniform)


def without_zeros(xp: Arrays, logits: Array, smoothing: Array) -> Array:
    exposed = xp.any(logits == -math.inf, axis=-1, keepdims=True) & (smoothing > 0)
    smoothed = with_uniform_share(xp, logits, xp.where(smoothing > 0, smoothing, 0.5))
    return xp.where(exposed, smoothed, logits)

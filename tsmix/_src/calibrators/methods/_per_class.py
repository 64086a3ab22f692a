"""What isotonic regression and histogram binning share: a free curve for each class.

The K curves' values are normalised to sum to 1. With few rows a class they are mostly noise, so
they get only the share `trust` of the prediction, which minimises a leave-one-out NLL; the rest is
a temperature's. A small `smoothing` share of the uniform prediction is then mixed in, since an
estimate of exactly 0 makes one new mistake cost an infinite NLL.
"""

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _tempered
from tsmix._src.calibrators.record import Stored, positive, share

# A file of format 1 has no temperature: its curves have all the trust.
BLEND_ARRAYS = {
    "smoothing": Stored(allows=share, since=1),
    "unit": Stored(allows=positive),
    "trust": Stored(allows=share),
}


def blend(xp: Arrays, params: Params, scores: Array, logits: Array) -> Array:
    """The calibrated logits, from the curves' values."""
    probs = normalised(xp, scores, probabilities(xp, logits))
    if "trust" in params:
        tempered = xp.exp(_tempered.log_probs(xp, logits, params["unit"]))
        probs = params["trust"] * probs + (1 - params["trust"]) * tempered
    smoothing = params["smoothing"]
    return xp.log((1 - smoothing) * probs + smoothing / logits.shape[-1])


def normalised(xp: Arrays, scores: Array, otherwise: Array) -> Array:
    total = xp.sum(scores, axis=-1, keepdims=True)
    return xp.where(total > 0, scores / xp.where(total > 0, total, 1.0), otherwise)


def probabilities(xp: Arrays, logits: Array) -> Array:
    """Rounded as the metrics' classwise forecasts are, so that a fitted row lands in its bin."""
    masses = xp.exp(xp.below_top(logits))
    return masses * (1 / xp.row_sum(masses))


def look_up(xp: Arrays, table: Array, index: Array) -> Array:
    """For `[N, K]` positions, each class's entry in its own row of a `[K, L]` table."""
    return xp.take_along_axis(table.T, index, axis=0)

"""Histogram binning: each class's frequency in equal-width bins of its probability."""

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _per_class
from tsmix._src.calibrators.record import Method, Stored, from_fits, share


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    count, probs = params["values"].shape[1], _per_class.probabilities(xp, logits)
    # A bin is (low, high], and the first includes 0. A bad row's NaN must not become an index.
    nearest = xp.as_index(xp.round(xp.where(probs > 0, probs, 0.0) * count))
    edges = xp.constant([edge / count for edge in range(count + 1)], probs)
    edge = xp.reshape(xp.take(edges, xp.reshape(nearest, (-1,))), (-1, logits.shape[1]))
    index = xp.clip(xp.where(probs > edge, nearest, nearest - 1), min=0, max=count - 1)
    return _per_class.blend(xp, params, _per_class.look_up(xp, params["values"], index), logits)


METHOD = Method(
    "histogram",
    "histogram binning",
    from_fits("histogram"),
    _apply,
    {"values": Stored(("K", "bins"), share, since=1), **_per_class.BLEND_ARRAYS},
    rank=7,
)

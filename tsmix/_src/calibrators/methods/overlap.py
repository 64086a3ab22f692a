"""Tempered probabilities, then a map that says which classes share their mass.

An interpolating network is sure of one class of an overlapping pair, and ranks the other with all
the rest. No function of the logits' sizes repairs that, but the labels show the partner. Class j
keeps a share of its probability, hands `shares[j]` to `partners[j]`, and spreads `spread[j]` over
all classes: a sparse form of the transition matrix of learning with noisy labels.
"""

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _tempered
from tsmix._src.calibrators.record import Method, Stored, from_fits, positive, share


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    probs = xp.exp(_tempered.log_probs(xp, logits, params["unit"])).T
    partners, shares, spread = params["partners"], params["shares"], params["spread"][:, None]
    kept = xp.clip(1 - xp.sum(shares, axis=1, keepdims=True) - spread, min=0.0)
    spilt, others = spread * probs, shares.shape[0] - 1
    mapped = kept * probs + (xp.sum(spilt, axis=0, keepdims=True) - spilt) / others

    def hand_on(column: int, mapped: Array) -> Array:
        return xp.add_at(mapped, partners[:, column], shares[:, column][:, None] * probs)

    mapped = xp.loop(shares.shape[1], hand_on, mapped)
    return xp.log(xp.clip(mapped.T, min=float(xp.finfo(mapped.dtype).smallest_normal)))


METHOD = Method(
    "overlap",
    "an overlap map",
    from_fits("overlap"),
    _apply,
    {
        "unit": Stored(allows=positive),
        "partners": Stored(("K", "partners"), holds_classes=True),
        "shares": Stored(("K", "partners"), lambda x: share(x) & share(x.sum(1, keepdims=True))),
        "spread": Stored(("K",), share),
    },
    compact=from_fits("overlap", "compact"),
    rank=4,
)

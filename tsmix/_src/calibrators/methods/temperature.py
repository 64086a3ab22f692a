"""Temperature scaling as a calibrator."""

import math

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.record import Method, Stored, from_fits, positive


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    temperature = params["temperature"]
    valid = (temperature > 0) & (temperature < math.inf)
    return xp.temper(logits, xp.nan_unless(valid, temperature))


METHOD = Method(
    "temperature",
    "temperature scaling",
    from_fits("temperature"),
    _apply,
    {"temperature": Stored(allows=positive, since=1)},
    rank=0,
    serves=lambda rows, classes: True,
    needs_support=True,
    has_prior=False,
)

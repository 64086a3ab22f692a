"""Temperature scaling as a calibrator."""

import dataclasses
import math

from tsmix._src.calibrators.method import Fit, Method, Stored, positive
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.temperature import solver


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    temperature = params["temperature"]
    valid = (temperature > 0) & (temperature < math.inf)
    return xp.temper(logits, xp.nan_unless(valid, temperature))


def _fit(sample: Sample) -> Fit:
    rows, temperature = sample.possible, sample.temperature.temperature

    def refit(kept: Array) -> Params:
        fewer = dataclasses.replace(rows, weights=rows.weights * kept)
        if not fewer.weights.any():  # no label that is left is possible, so nothing changes
            return {"temperature": sample.xp.ones_like(temperature)}
        return {"temperature": solver.solve(fewer, solver.survey_rows(fewer), temperature)[0]}

    return Fit({"temperature": temperature}, sample.temperature.status, refit)


METHODS = [
    Method(
        "temperature",
        "temperature scaling",
        _fit,
        _apply,
        {"temperature": Stored(allows=positive)},
        rank=0,
        serves=lambda rows, classes: True,
        is_plain=True,
    )
]

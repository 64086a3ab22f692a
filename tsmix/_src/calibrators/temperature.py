"""Temperature scaling as a calibrator."""

import jax

from tsmix._src.calibrators.record import Fit, Method, Params, Settings, Stored, positive
from tsmix._src.checks.examples import Examples
from tsmix._src.temperature import apply_temperature, fit_rows


def _fit(rows: Examples, settings: Settings) -> Fit:
    fit = fit_rows(rows)
    return {"temperature": fit.temperature}, fit.status


def _apply(params: Params, logits: jax.Array) -> jax.Array:
    return apply_temperature(logits, params["temperature"])


METHOD = Method(
    "temperature",
    "temperature scaling",
    _fit,
    _apply,
    {"temperature": Stored(allows=positive, since=1)},
    serves=lambda rows, classes: True,
    needs_support=True,
    has_prior=False,
)

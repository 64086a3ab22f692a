"""The compiled fit and apply of any method: one program each for a method and a shape."""

import jax
import jax.numpy as jnp

from tsmix._src import temperature_solver
from tsmix._src.calibrators.record import Fit, Method, Params, Settings
from tsmix._src.checks import arguments, validity
from tsmix._src.checks.examples import Examples
from tsmix._src.status import FitStatus, first_status

# Apart from the fits, so that one compiled fit serves rows with and without masks and weights.
weighted_rows = jax.jit(Examples.rows)


@jax.jit
def are_valid(rows: Examples, settings: Settings) -> jax.Array:
    strength = settings.regularization
    allowed = (strength == 0) | validity.is_positive(strength)
    return allowed & temperature_solver.survey_rows(rows).valid


@jax.jit(static_argnums=0)
def fit(method: Method, rows: Examples, settings: Settings) -> Fit:
    valid = are_valid(rows, settings)
    params, status = method.fit(rows, settings)
    for value in params.values():
        valid &= ~jnp.isnan(value).any()
    status = first_status((~valid, FitStatus.INVALID), default=status)
    return validity.poison(params, status != FitStatus.INVALID), status


@jax.jit(static_argnums=0)
def apply(method: Method, params: Params, logits: jax.Array) -> jax.Array:
    logits = arguments.widen(logits)
    params = {
        name: value.astype(logits.dtype) if arguments.is_floating(value) else value
        for name, value in params.items()
    }
    rows = logits.reshape(-1, logits.shape[-1])
    if "clip" in params:
        rows = jnp.maximum(jax.nn.log_softmax(rows), jnp.log(params["clip"]))
    calibrated = method.apply(params, rows).reshape(logits.shape)
    return validity.poison(calibrated, validity.valid_logits(logits))

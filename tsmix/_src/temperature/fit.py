"""Temperature scaling."""

import dataclasses
from typing import Any

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import array_function, arrays_of
from tsmix._src.core.faults import checked
from tsmix._src.core.formulas import cross_entropy, weighted_mean
from tsmix._src.core.intake import as_logits, prepare
from tsmix._src.core.padding import padded
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.pytrees import pytree
from tsmix._src.core.status import FitStatus
from tsmix._src.temperature import solver


@pytree
@dataclasses.dataclass(frozen=True)
class TemperatureFit:
    """The result of `fit_temperature`.

    Attributes:
      temperature: Finite and positive for any valid input.
      nll: The mean NLL of the fitted rows at that temperature.
      status: A `FitStatus` value.
    """

    temperature: Array
    nll: Array
    status: Array

    @property
    def converged(self) -> Array:
        """Whether a finite optimum was found."""
        return self.status == FitStatus.CONVERGED


def fit_temperature(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> TemperatureFit:
    """The temperature T that minimises the NLL of `softmax(logits / T)` (Eq. 2.3).

    With the true posterior as soft labels it is the oracle temperature of Eq. 2.4. There are no
    bounds: scaling the logits scales T. The result can be differentiated, implicitly, with respect
    to the logits, soft labels and weights.

    Where no finite optimum exists, `status` says so. At infinity, T is large enough for the NLL to
    be within 1e-6 of its limit. At zero (every row correct) and on a flat objective, T is 1.

    Args:
      logits: `[..., K]`, `Probabilities` or `Predictions`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative `[...]`; a weight of 2 counts as a repeated row.

    Returns:
      A `TemperatureFit`.

    Raises:
      ValueError: For a bad value, a true class of probability zero (`-inf`, or a mask such as
        -1e4), or no example. Under a trace the temperature is NaN, and the status `INVALID`.

    Example:
      >>> import tsmix
      >>> fit = tsmix.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> round(float(fit.temperature), 3), bool(fit.converged)  # 4 / ln 3
      (3.641, True)
    """
    examples = prepare(logits, labels, mask, weights)
    return checked(_fit_temperature(padded(examples)), examples, needs_support=True)


def apply_temperature(logits: ArrayLike, temperature: ArrayLike) -> Array:
    """Divides logits by a temperature.

    Args:
      logits: `[..., K]`.
      temperature: A scalar.

    Returns:
      The quotient, in float32 or wider.

    Raises:
      ValueError: If the temperature is not positive and finite. A traced one gives NaN instead.

    Example:
      >>> import tsmix
      >>> tsmix.apply_temperature([1.0, 3.0], 2.0).tolist()
      [0.5, 1.5]
    """
    return _apply_temperature(
        as_logits(logits), arguments.positive_scalar("temperature", temperature)
    )


@array_function()
def _fit_temperature(examples: Predictions) -> tuple[TemperatureFit, Array]:
    fit = fit_rows(examples.logit_rows())
    return fit, fit.status != FitStatus.INVALID


@array_function(like=lambda logits, _: logits)
def _apply_temperature(logits: Array, temperature: Array) -> Array:
    logits = arguments.widen(logits)
    temperature = validity.poison(temperature, validity.is_positive(temperature))
    return arrays_of(logits).temper(logits, temperature.astype(logits.dtype))


def fit_rows(rows: Any) -> TemperatureFit:
    """`rows` has `[N, K]` scores, labels and weights."""
    return arrays_of(rows.scores).with_derivative(_solve, _fit_rows_jvp)(rows)


def _solve(rows: Any) -> TemperatureFit:
    return TemperatureFit(*solver.solve(rows, solver.survey_with_masks(rows)))


def _fit_rows_jvp(primals: tuple, tangents: tuple) -> tuple[TemperatureFit, TemperatureFit]:
    """The slope of the NLL in log T stays zero as the data moves; that gives T's derivative."""
    import jax
    import jax.numpy as jnp

    fit = fit_rows(*primals)
    nll_and_slope = jax.value_and_grad(_tempered_nll)
    zero = jnp.zeros_like(fit.temperature)
    _, (d_nll, d_slope) = jax.jvp(
        lambda rows: nll_and_slope(zero, rows, fit.temperature), primals, tangents
    )
    curvature = jax.grad(jax.grad(_tempered_nll))(zero, primals[0], fit.temperature)
    response = jnp.where(
        fit.converged, -fit.temperature / jnp.where(fit.converged, curvature, 1), 0
    )
    no_tangent = jnp.zeros_like(fit.status, jax.dtypes.float0)
    return fit, TemperatureFit(response * d_slope, d_nll, no_tangent)


def _tempered_nll(log_factor: Array, rows: Predictions, temperature: Array) -> Array:
    xp = arrays_of(rows.scores)
    logits = xp.temper(xp.below_top(arguments.widen(rows.scores)), temperature)
    # Still probability zero, but its square in the second derivative does not overflow.
    logits = xp.where(logits < -1e15, -1e15, logits)
    losses = cross_entropy(xp.temper(logits, xp.exp(log_factor)), rows.labels)
    return weighted_mean(losses.astype(logits.dtype), rows.weights)

"""Temperature scaling."""

import dataclasses

import jax
import jax.numpy as jnp

from tsmix._src import temperature_solver
from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, as_scores, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.losses import cross_entropy
from tsmix._src.padding import padded
from tsmix._src.rowwise import weighted_mean
from tsmix._src.sharding import kernel
from tsmix._src.status import FitStatus


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TemperatureFit:
    """The result of `fit_temperature`.

    Attributes:
      temperature: Finite and positive for any valid input.
      nll: The mean NLL of the fitted rows at that temperature.
      status: A `FitStatus` value.
    """

    temperature: jax.Array
    nll: jax.Array
    status: jax.Array

    @property
    def converged(self) -> jax.Array:
        """Whether a finite optimum was found."""
        return self.status == FitStatus.CONVERGED


def fit_temperature(
    logits: ArrayLike,
    labels: ArrayLike,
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
      logits: `[..., K]`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative `[...]`; a weight of 2 counts as a repeated row.

    Returns:
      A `TemperatureFit`.

    Raises:
      ValueError: For a bad value, a true class of probability zero, or no example. Under a trace
        the temperature is NaN instead, and the status `INVALID`.

    Example:
      >>> import tsmix
      >>> fit = tsmix.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> round(float(fit.temperature), 3), bool(fit.converged)  # 4 / ln 3
      (3.641, True)
    """
    examples = prepare(logits, labels, mask, weights)
    return checked(_fit_temperature(padded(examples)), examples, needs_support=True)


def apply_temperature(logits: ArrayLike, temperature: jax.typing.ArrayLike) -> jax.Array:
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
        as_scores(logits)[1], arguments.positive_scalar("temperature", temperature)
    )


@kernel()
def _fit_temperature(examples: Examples) -> tuple[TemperatureFit, jax.Array]:
    fit = fit_rows(examples.rows())
    return fit, fit.status != FitStatus.INVALID


@kernel(like=lambda logits, _: logits)
def _apply_temperature(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    logits = arguments.widen(logits)
    temperature = validity.poison(temperature, validity.is_positive(temperature))
    return divide_logits(logits, temperature.astype(logits.dtype))


def divide_logits(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    """Keeps infinite and NaN entries, as in masked rows, out of the temperature's gradient."""
    fixed = jax.lax.stop_gradient(temperature)
    quotient = logits / fixed
    finite = jnp.isfinite(quotient)
    # Dividing first keeps the derivative of an entry near the float minimum from overflowing.
    ratio = jnp.exp(jnp.log(fixed) - jnp.log(temperature))
    return jnp.where(finite, jnp.where(finite, quotient, 0) * ratio, quotient)


@jax.custom_jvp
def fit_rows(rows: Examples) -> TemperatureFit:
    return TemperatureFit(*temperature_solver.solve(rows))


@fit_rows.defjvp
def _fit_rows_jvp(primals: tuple, tangents: tuple) -> tuple[TemperatureFit, TemperatureFit]:
    """The slope of the NLL in log T stays zero as the data moves; that gives T's derivative."""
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


def _tempered_nll(log_factor: jax.Array, rows: Examples, temperature: jax.Array) -> jax.Array:
    logits = arguments.widen(rows.scores)
    logits = divide_logits(
        logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)), temperature
    )
    # Still probability zero, but its square in the second derivative does not overflow.
    logits = jnp.where(logits < -1e15, -1e15, logits)
    losses = cross_entropy(divide_logits(logits, jnp.exp(log_factor)), rows.labels)
    return weighted_mean(losses.astype(logits.dtype), rows.weights)

"""The split of a loss into calibration and refinement (Berta et al., arXiv 2501.19195)."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.losses import cross_entropy
from tsmix._src.metrics.scores import row_brier
from tsmix._src.padding import padded
from tsmix._src.rowwise import map_rows, weighted_mean
from tsmix._src.sharding import kernel
from tsmix._src.status import FitStatus
from tsmix._src.temperature import divide_logits, fit_rows

_LOSSES = {"nll": cross_entropy, "brier": row_brier}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossDecomposition:
    """The result of `decompose_loss`.

    Attributes:
      total: The loss of the predictions as they are.
      calibration: The part that temperature scaling removes.
      refinement: The part that it leaves.
      status: The `FitStatus` of that temperature.
    """

    total: jax.Array
    calibration: jax.Array
    refinement: jax.Array
    status: jax.Array


def decompose_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    loss: Literal["nll", "brier"] = "nll",
) -> LossDecomposition:
    """Splits the NLL or Brier score into what the best temperature removes and what it leaves.

    The temperature minimises the NLL of these same rows, so the Brier score's calibration part
    can be slightly negative. If every row is correct, the refinement is the limit at T = 0.

    Args:
      logits, labels, mask, weights: As for `accuracy`.
      loss: `"nll"` or `"brier"`.

    Returns:
      A `LossDecomposition`.

    Raises:
      ValueError: For input that `fit_temperature` refuses, or an unknown `loss`.

    Example:
      >>> import tsmix
      >>> parts = tsmix.decompose_loss([[4.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> round(float(parts.calibration), 3), round(float(parts.refinement), 3)
      (0.456, 0.562)
    """
    arguments.require_choice("loss", loss, _LOSSES)
    examples = prepare(logits, labels, mask, weights)
    return checked(_decompose(padded(examples), loss), examples, needs_support=True)


@kernel(static_argnums=1)
def _decompose(examples: Examples, loss: str) -> tuple[LossDecomposition, jax.Array]:
    rows = examples.rows()
    fit = fit_rows(rows)
    # The temperature goes in as a column, so that map_rows can differentiate through it.
    temperatures = jnp.broadcast_to(fit.temperature, rows.weights.shape)
    at_zero = jnp.broadcast_to(fit.status == FitStatus.AT_ZERO, rows.weights.shape)

    def losses(
        logits: jax.Array, labels: jax.Array, temperature: jax.Array, at_zero: jax.Array
    ) -> list[jax.Array]:
        logits = arguments.widen(logits)
        logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        scaled = divide_logits(logits, temperature[:, None])
        scaled = jnp.where(at_zero[:, None] & (logits < 0), -jnp.inf, scaled)
        return [_LOSSES[loss](version, labels) for version in (logits, scaled)]

    per_row = map_rows(losses, rows.scores, rows.labels, temperatures, at_zero)
    total, refinement = (weighted_mean(values, rows.weights) for values in per_row)
    valid = fit.status != FitStatus.INVALID
    parts = LossDecomposition(total, total - refinement, refinement, fit.status)
    return validity.poison(parts, valid), valid

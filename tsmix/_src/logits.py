"""Logits from the other forms that predictions come in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, as_class_scores, blank_masked
from tsmix._src.checks.faults import checked
from tsmix._src.sharding import kernel


def logits_from_probs(probs: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Turns probabilities into logits. Nothing is clipped.

    Args:
      probs: `[..., K]`. Each row sums to 1 within 0.001.
      mask: Booleans `[...]`. A row where it is false may hold anything.

    Returns:
      Their logarithms `[..., K]`; a zero becomes `-inf`.

    Raises:
      ValueError: For a row that is not probabilities. Under a trace, that row is NaN.

    Example:
      >>> import tsmix
      >>> tsmix.logits_from_probs([1.0, 0.0]).tolist()
      [0.0, -inf]
    """
    values = as_class_scores("probs", probs)
    examples = Examples(values, None, arguments.as_mask(mask, values.shape[:-1]), None, "probs")
    return checked(_logits_from_probs(examples, _host_logits(values)), examples)


def unchecked_logs(probs: Any, mask: Any) -> jax.Array:
    """As `logits_from_probs`, with NaN for a bad row."""
    return _logits_from_probs(Examples(probs, None, mask, None, "probs"), _host_logits(probs))[0]


def _host_logits(probs: Any) -> np.ndarray | None:
    """XLA would read a probability below 1e-38 as zero."""
    if not isinstance(probs, np.ndarray):
        return None
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(probs, dtype=np.float64).astype(arguments.wide_dtype(probs))


def logits_from_binary(scores: ArrayLike) -> jax.Array:
    """Turns one score for each example into the logits of two classes.

    Args:
      scores: The log-odds `z` of class 1, `[...]`. They may be infinite.

    Returns:
      The logits `(0, z)`, `[..., 2]`.

    Raises:
      TypeError: If `scores` are not real numbers.

    Example:
      >>> import tsmix
      >>> tsmix.logits_from_binary([2.0, float("inf")]).tolist()
      [[0.0, 2.0], [-inf, 0.0]]
    """
    return _logits_from_binary(arguments.as_floats("scores", scores))


@kernel(like=lambda examples, _: examples.scores)
def _logits_from_probs(
    examples: Examples, host_logits: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    probs = blank_masked(examples.scores, examples.mask)
    valid = validity.on_simplex(probs)
    if host_logits is None:
        logs = jnp.log(arguments.widen(jnp.where(probs == 0, 1, probs)))
        logits = jnp.where(probs == 0, -jnp.inf, logs)
    else:
        logits = host_logits
    return validity.poison(logits, valid), valid.all()


@kernel(like=lambda scores: scores)
def _logits_from_binary(scores: jax.Array) -> jax.Array:
    scores = arguments.widen(scores)
    certain = jnp.isposinf(scores)
    first = jnp.where(certain, -jnp.inf, jnp.zeros_like(scores))
    return jnp.stack([first, jnp.where(certain, 0, scores)], axis=-1)

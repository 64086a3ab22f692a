"""Logits from the other forms that predictions come in."""

import numpy as np

from tsmix._src.checks import arguments, lookalikes, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, as_class_scores, blank_masked
from tsmix._src.checks.faults import checked
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import array_function, arrays_of


def logits_from_probs(probs: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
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
    return checked(_logits_from_probs(examples), examples)


def logits_from_binary(scores: ArrayLike) -> Array:
    """Turns one score for each example into the logits of two classes.

    Args:
      scores: The log-odds `z` of class 1, `[...]`. They may be infinite.

    Returns:
      The logits `(0, z)`, `[..., 2]`.

    Raises:
      ValueError: If ten or more scores all lie from 0 to 1, as a sigmoid's outputs do.
      TypeError: If `scores` are not real numbers.

    Example:
      >>> import tsmix
      >>> tsmix.logits_from_binary([2.0, float("inf")]).tolist()
      [[0.0, 2.0], [-inf, 0.0]]
    """
    scores = arguments.as_floats("scores", scores)
    lookalikes.refuse_sigmoids(
        "scores",
        scores[..., None],
        "for probabilities p, use logits_from_probs on the two columns (1 - p, p); "
        "if they are log-odds z, stack the two columns (0, z) yourself",
    )
    return _logits_from_binary(scores)


def log_of(probs: Array) -> Array:
    """With a finite gradient at zero."""
    xp = arrays_of(probs)
    return xp.where(probs == 0, -np.inf, xp.log(xp.where(probs == 0, 1, arguments.widen(probs))))


@array_function(like=lambda examples: examples.scores)
def _logits_from_probs(examples: Examples) -> tuple[Array, Array]:
    probs = blank_masked(examples.scores, examples.mask)
    valid = validity.on_simplex(probs)
    return validity.poison(log_of(probs), valid), valid.all()


@array_function(like=lambda scores: scores)
def _logits_from_binary(scores: Array) -> Array:
    xp, scores = arrays_of(scores), arguments.widen(scores)
    certain = scores == np.inf
    first = xp.where(certain, -np.inf, xp.zeros_like(scores))
    return xp.stack([first, xp.where(certain, 0, scores)], axis=-1)

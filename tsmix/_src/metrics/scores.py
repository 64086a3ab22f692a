"""Metrics that are a mean over examples: accuracy, NLL, Brier score and KL divergence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.losses import cross_entropy, soft_labels
from tsmix._src.metrics.forecasts import top_label_forecasts
from tsmix._src.padding import padded
from tsmix._src.rowwise import map_rows, row_sums, weighted_mean
from tsmix._src.sharding import kernel

# Maps logits and labels to one value per row, NaN where the logits are bad.
RowScore = Callable[[jax.Array, jax.Array], jax.Array]


def accuracy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The share of examples whose largest logit is the label's; the first class wins a tie.

    With soft labels, it is the mean label mass on the predicted class.

    Args:
      logits: `[..., K]`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative `[...]`; a weight of 2 counts as a repeated row.

    Returns:
      A scalar from 0 to 1.

    Raises:
      ValueError: If a shape or a value is bad, or no example is left. Under a trace, a bad value
        gives NaN instead.
      TypeError: If `labels` or `mask` is of the wrong type.

    Example:
      >>> import tsmix
      >>> float(tsmix.accuracy([[2.0, 0.0], [2.0, 0.0]], [0, 1]))
      0.5
    """
    return _score(row_accuracy, prepare(logits, labels, mask, weights))


def negative_log_likelihood(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The mean of `-sum_k y_k log p_k`.

    Args:
      logits, labels, mask, weights: As for `accuracy`.

    Returns:
      A scalar, in nats; infinite if a true class has probability zero.

    Raises:
      ValueError: If a shape or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> round(float(tsmix.negative_log_likelihood([[0.0, 0.0]], [1])), 4)
      0.6931
    """
    return _score(cross_entropy, prepare(logits, labels, mask, weights))


def brier_score(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The mean of `sum_k (p_k - [k = label])^2`.

    With soft labels, it is the expectation of that over a label drawn from them.

    Args:
      logits, labels, mask, weights: As for `accuracy`.

    Returns:
      A scalar from 0 to 2.

    Raises:
      ValueError: If a shape or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> float(tsmix.brier_score([[0.0, 0.0]], [1]))
      0.5
    """
    return _score(row_brier, prepare(logits, labels, mask, weights))


def kl_divergence(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The mean of `sum_k y_k log(y_k / p_k)`: the paper's expected KL, if `y` is the posterior.

    Args:
      logits, labels, mask, weights: As for `accuracy`.

    Returns:
      A scalar, in nats. With integer labels it equals the NLL.

    Raises:
      ValueError: If a shape or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> round(abs(float(tsmix.kl_divergence([[0.0, 0.0]], [[0.5, 0.5]]))), 6)
      0.0
    """
    return _score(row_kl, prepare(logits, labels, mask, weights))


def row_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    confidence, correct = top_label_forecasts("logits", logits, labels)
    return validity.poison(correct, ~jnp.isnan(confidence))


def row_brier(logits: jax.Array, labels: jax.Array) -> jax.Array:
    probs = jax.nn.softmax(arguments.widen(logits))
    targets = soft_labels(labels, logits.shape[-1], probs.dtype)
    return row_sums((probs - targets) ** 2 + targets * (1 - targets))[0]


def row_kl(logits: jax.Array, labels: jax.Array) -> jax.Array:
    losses = cross_entropy(logits, labels)
    if not arguments.is_floating(labels):
        return losses
    shares = labels.astype(losses.dtype)
    return losses + row_sums(shares * jnp.log(jnp.where(shares > 0, shares, 1)))[0]


def score_rows(score: RowScore, rows: Examples) -> tuple[jax.Array, jax.Array]:
    """Each row's score, and whether the row is valid."""
    values = map_rows(score, rows.scores, rows.labels)
    return values, ~jnp.isnan(values) & validity.valid_labels(rows.labels, rows.num_classes)


def _score(score: RowScore, examples: Examples) -> jax.Array:
    return checked(_mean_score(score, padded(examples)), examples)


@kernel(static_argnums=0)
def _mean_score(score: RowScore, examples: Examples) -> tuple[jax.Array, jax.Array]:
    rows = examples.rows()
    values, valid_rows = score_rows(score, rows)
    valid = validity.all_valid(validity.count_bad(valid_rows, rows.weights), rows.weights.sum())
    return validity.poison(weighted_mean(values, rows.weights), valid), valid

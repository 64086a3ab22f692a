"""The metrics that are a mean over examples, `evaluate`, and the split of a loss."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import array_function, arrays_of
from tsmix._src.core.faults import checked
from tsmix._src.core.formulas import weighted_mean
from tsmix._src.core.intake import EVERY_KIND, prepare
from tsmix._src.core.padding import padded
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.pytrees import pytree
from tsmix._src.core.status import FitStatus
from tsmix._src.metrics import table
from tsmix._src.metrics.bins import PARTITIONS, tally
from tsmix._src.metrics.forecasts import Forecasts, Mode, Softmax, map_forecasts, prepare_forecasts
from tsmix._src.temperature.fit import fit_rows


def accuracy(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """The share of examples whose largest logit is the label's; the first class wins a tie.

    With soft labels, it is the mean label mass on the predicted class. With `Confidences`, it is
    the mean outcome.

    Args:
      logits: `[..., K]`, `Probabilities` or `Predictions`; `-inf` means probability zero.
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
    return _score("accuracy", prepare(logits, labels, mask, weights, kinds=EVERY_KIND))


def negative_log_likelihood(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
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
    return _score("nll", prepare(logits, labels, mask, weights))


def brier_score(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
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
    return _score("brier", prepare(logits, labels, mask, weights))


def kl_divergence(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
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
    return _score("kl", prepare(logits, labels, mask, weights))


def evaluate(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> dict[str, Any]:
    """Every metric, as plain Python numbers that `json.dumps` takes.

    Args:
      logits, labels, mask, weights, num_bins: As for `expected_calibration_error`.
      mode: Likewise. It bears only on the calibration errors.

    Returns:
      `n`, the rows that `mask` keeps, and `accuracy`, `nll`, `brier`, `ece`, `adaptive_ce`,
      `average_ce`, `maximum_ce`, `smooth_ce` and `kl`, each as its own function gives it.
      `Confidences` leave `nll`, `brier` and `kl` as None. Their `accuracy` is the mean outcome,
      or None with `mode="positive_class"`, where an outcome does not say who was right.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.
      TypeError: Under `jax.jit` and its like; use `update_metrics` there.

    Example:
      >>> import tsmix
      >>> metrics = tsmix.evaluate([[0.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> metrics["n"], metrics["accuracy"], metrics["ece"]
      (4, 0.75, 0.25)
    """
    examples = prepare_forecasts(logits, labels, mask, weights, mode)
    arguments.require_int("num_bins", num_bins, 1)
    metrics = checked(_evaluate(padded(examples), num_bins, mode), examples)
    if not arguments.is_concrete(metrics):
        raise TypeError("evaluate gives Python numbers, so it cannot be traced; use update_metrics")
    found = {key: metrics[key].item() if key in metrics else None for key in table.KEYS}
    return found | ({"n": math.prod(examples.batch_shape)} if examples.mask is None else {})


@pytree
@dataclasses.dataclass(frozen=True)
class LossDecomposition:
    """The result of `decompose_loss`.

    Attributes:
      total: The loss of the predictions as they are.
      calibration: The part that temperature scaling removes.
      refinement: The part that it leaves.
      status: The `FitStatus` of that temperature.
    """

    total: Array
    calibration: Array
    refinement: Array
    status: Array


def decompose_loss(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    loss: Literal["nll", "brier"] = "nll",
) -> LossDecomposition:
    """Splits the NLL or Brier score into what the best temperature removes and what it leaves.

    The temperature minimises the NLL of these same rows, so the Brier score's calibration part
    can be slightly negative. If every row is correct, the refinement is the limit at T = 0.
    The split is that of Berta et al., arXiv 2501.19195.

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
    arguments.require_choice("loss", loss, ("nll", "brier"))
    examples = prepare(logits, labels, mask, weights)
    return checked(_decompose(padded(examples), loss), examples, needs_support=True)


def _score(key: str, examples: Predictions) -> Array:
    return checked(_mean_score(key, padded(examples)), examples)


@array_function(static_argnums=0)
def _mean_score(key: str, examples: Predictions) -> tuple[Array, Array]:
    rows = examples.rows()
    xp, values = arrays_of(rows.scores), _row_scores(rows, [key])[key]
    if rows.kind == "confidences":
        valid_rows = validity.in_unit_interval(rows.scores) & validity.in_unit_interval(values)
    else:
        valid_rows = ~xp.isnan(values) & validity.valid_labels(rows.labels, rows.num_classes)
    valid = validity.all_valid(validity.count_bad(valid_rows, rows.weights), rows.weights.sum())
    return validity.poison(weighted_mean(values, rows.weights), valid), valid


@array_function(static_argnums=(1, 2))
def _evaluate(examples: Predictions, num_bins: int, mode: Mode) -> tuple[dict[str, Array], Array]:
    def errors(forecasts: Forecasts) -> dict[str, Array]:
        tallies = {x: tally(forecasts, x, num_bins, forecasts.residual) for x in PARTITIONS}
        return table.calibration_errors(tallies)

    rows = examples.rows()
    by_class, valid = map_forecasts(errors, rows, mode)
    metrics = {key: table.ERRORS[key].over_classes(values) for key, values in by_class.items()}
    if rows.kind != "confidences" or mode == "top_label":
        scores = _row_scores(rows, list(table.SCORES))
        metrics |= {key: weighted_mean(values, rows.weights) for key, values in scores.items()}
    return metrics | ({} if examples.mask is None else {"n": examples.mask.sum()}), valid


def _row_scores(rows: Predictions, keys: list[str]) -> dict[str, Array]:
    if rows.kind == "confidences":
        return {"accuracy": arguments.widen(rows.labels)}

    def of_block(scores: Array, labels: Array) -> dict[str, Array]:
        return table.row_scores(Softmax(rows.kind, scores, labels), keys)

    return arrays_of(rows.scores).map_rows(of_block, rows.scores, rows.labels)


@array_function(static_argnums=1)
def _decompose(examples: Predictions, loss: str) -> tuple[LossDecomposition, Array]:
    rows = examples.logit_rows()
    xp, fit = arrays_of(rows.scores), fit_rows(rows)
    # The temperature goes in as a column, so that map_rows can differentiate through it.
    temperatures = xp.broadcast_to(fit.temperature, rows.weights.shape)
    at_zero = xp.broadcast_to(fit.status == FitStatus.AT_ZERO, rows.weights.shape)

    def losses(logits: Array, labels: Array, temperature: Array, at_zero: Array) -> list[Array]:
        logits = xp.below_top(arguments.widen(logits))
        scaled = xp.temper(logits, temperature[:, None])
        scaled = xp.where(at_zero[:, None] & (logits < 0), -np.inf, scaled)
        return [table.SCORES[loss].per_row(Softmax("logits", x, labels)) for x in (logits, scaled)]

    per_row = xp.map_rows(losses, rows.scores, rows.labels, temperatures, at_zero)
    total, refinement = (weighted_mean(values, rows.weights) for values in per_row)
    valid = fit.status != FitStatus.INVALID
    parts = LossDecomposition(total, total - refinement, refinement, fit.status)
    return validity.poison(parts, valid), valid

"""Every metric in one call."""

import math
from typing import Any

import jax

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, Predictions, blank_masked
from tsmix._src.checks.faults import checked
from tsmix._src.logits import unchecked_logs
from tsmix._src.metrics import table
from tsmix._src.metrics.bins import PARTITIONS, tally
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts, prepare_forecasts
from tsmix._src.padding import padded
from tsmix._src.rowwise import map_rows, weighted_mean
from tsmix._src.sharding import kernel


def evaluate(
    logits: Predictions,
    labels: ArrayLike,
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
    rows = padded(examples)
    logs = unchecked_logs(rows.scores, rows.mask) if rows.kind == "probs" else None
    metrics = checked(_evaluate(rows, logs, num_bins, mode), examples)
    if not all(map(arguments.is_concrete, metrics.values())):
        raise TypeError("evaluate gives Python numbers, so it cannot be traced; use update_metrics")
    found = {key: metrics[key].item() if key in metrics else None for key in table.KEYS}
    return found | ({"n": math.prod(examples.batch_shape)} if mask is None else {})


@kernel(static_argnums=(2, 3))
def _evaluate(
    examples: Examples, logs: jax.Array | None, num_bins: int, mode: Mode
) -> tuple[dict[str, jax.Array], jax.Array]:
    def errors(forecasts: Forecasts) -> dict[str, jax.Array]:
        tallies = {x: tally(forecasts, x, num_bins, forecasts.residual) for x in PARTITIONS}
        return table.calibration_errors(tallies)

    rows = examples.rows()
    by_class, valid = map_forecasts(errors, rows, mode)
    metrics = {key: table.ERRORS[key].over_classes(values) for key, values in by_class.items()}
    if rows.kind == "confidences":
        scores = {"accuracy": arguments.widen(rows.labels)} if mode == "top_label" else {}
    else:
        if logs is not None:
            logs = blank_masked(logs, examples.mask).reshape(-1, rows.num_classes)
        scores = map_rows(table.row_scores, rows.scores if logs is None else logs, rows.labels)
    metrics |= {key: weighted_mean(values, rows.weights) for key, values in scores.items()}
    return metrics | ({} if examples.mask is None else {"n": examples.mask.sum()}), valid

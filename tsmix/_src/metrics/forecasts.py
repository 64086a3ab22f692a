"""Reduces predictions to forecasts of yes-or-no events, which every calibration error scores."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp

from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, Kind, Predictions, prepare
from tsmix._src.losses import pick
from tsmix._src.rowwise import map_rows, row_argmax, row_sums

Mode: TypeAlias = Literal["top_label", "positive_class", "classwise"]


class Forecasts(NamedTuple):
    """One event per row. A typed probability keeps its dtype, which decides its bin."""

    confidence: jax.Array
    outcome: jax.Array
    weights: jax.Array

    @property
    def residual(self) -> jax.Array:
        return arguments.widen(self.confidence) - self.outcome


def prepare_forecasts(
    logits: Predictions,
    labels: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    mode: Mode,
) -> Examples:
    arguments.require_choice("mode", mode, get_args(Mode))
    examples = prepare(logits, labels, mask, weights, logits_only=False)
    if examples.kind == "confidences":
        if mode == "classwise":
            raise ValueError("mode='classwise' needs logits or Probabilities, not Confidences")
    elif mode == "positive_class" and examples.num_classes != 2:
        raise ValueError(
            f"mode='positive_class' needs 2 classes, not {examples.num_classes}; "
            "use 'top_label' or 'classwise'"
        )
    return examples


def map_forecasts(
    function: Callable[[Forecasts], Any], rows: Examples, mode: Mode
) -> tuple[Any, jax.Array]:
    """Applies `function` to the mode's forecasts; classwise, its results gain a class axis.

    Also tells whether the input is valid. If not, the results are NaN.
    """
    if rows.kind == "confidences":
        valid_rows = validity.in_unit_interval(rows.scores) & validity.in_unit_interval(rows.labels)
        outcome = rows.labels.astype(rows.weights.dtype)
        result = function(Forecasts(jnp.minimum(rows.scores, 1), outcome, rows.weights))
    else:
        if mode == "top_label":
            reduce = functools.partial(top_label_forecasts, rows.kind)
            confidence, outcome = map_rows(reduce, rows.scores, rows.labels)
            result = function(Forecasts(confidence, outcome, rows.weights))
        else:
            confidence, of_class = _class_forecasts(rows)
            if mode == "positive_class":
                result = function(of_class(1))
            else:
                classes = jnp.arange(rows.num_classes, dtype=jnp.int32)
                result = jax.lax.map(lambda k: function(of_class(k)), classes)
        valid_rows = ~jnp.isnan(confidence) & validity.valid_labels(rows.labels, rows.num_classes)
        if rows.kind == "probs":
            valid_rows &= validity.on_simplex(rows.scores)
    valid = validity.all_valid(rows, valid_rows)
    return validity.poison(result, valid), valid


def top_label_forecasts(
    kind: Kind, scores: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The largest probability, NaN for bad logits, and the label's mass on its class."""
    predicted = row_argmax(arguments.widen(scores))
    if arguments.is_floating(labels):
        correct = pick(labels, predicted)
    else:
        correct = labels.astype(predicted.dtype) == predicted
    confidence = jnp.minimum(scores.max(-1), 1) if kind == "probs" else 1 / _normaliser(scores)[1]
    return confidence, correct.astype(arguments.wide_dtype(scores))


def _normaliser(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = arguments.widen(logits)
    top = logits.max(-1)
    return top, row_sums(jnp.exp(logits - top[:, None]))[0]


def _class_forecasts(rows: Examples) -> tuple[jax.Array, Callable[[Any], Forecasts]]:
    """A value per row that is NaN for bad logits, and the forecasts of one class at a time."""
    if rows.kind == "logits":
        top, norm = map_rows(_normaliser, rows.scores)
    else:
        top = norm = rows.scores[:, 0]

    def of_class(k: Any) -> Forecasts:
        column = rows.scores[:, k]
        if rows.kind == "logits":
            column = jnp.exp(arguments.widen(column) - top) / norm
        soft = arguments.is_floating(rows.labels)
        outcome = rows.labels[:, k] if soft else rows.labels.astype(jnp.int32) == k
        return Forecasts(jnp.minimum(column, 1), outcome.astype(rows.weights.dtype), rows.weights)

    return norm, of_class

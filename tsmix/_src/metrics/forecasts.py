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
from tsmix._src.rowwise import FEW_COLUMNS, map_rows, row_maxima, row_sums, sum_rows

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
    function: Callable[[Forecasts], Any], rows: Examples, mode: Mode, *, additive: bool = False
) -> tuple[Any, jax.Array]:
    """Applies `function` to the mode's forecasts; classwise, its results gain a class axis.

    An `additive` function gives weighted sums, so it can take the rows a block at a time. Also
    tells whether the input is valid. If not, the results are NaN.
    """

    def of_block(weights: jax.Array, scores: jax.Array, labels: jax.Array) -> tuple:
        result, valid_rows = _apply(
            function, Examples(scores, labels, None, weights, rows.kind), mode
        )
        return result, validity.count_bad(valid_rows, weights), weights.sum()

    arrays = rows.weights, rows.scores, rows.labels
    in_blocks = additive and mode != "classwise"
    result, *tally = sum_rows(of_block, *arrays) if in_blocks else of_block(*arrays)
    valid = validity.all_valid(*tally)
    return validity.poison(result, valid), valid


def _apply(
    function: Callable[[Forecasts], Any], rows: Examples, mode: Mode
) -> tuple[Any, jax.Array]:
    if rows.kind == "confidences":
        valid = validity.in_unit_interval(rows.scores) & validity.in_unit_interval(rows.labels)
        outcome = rows.labels.astype(rows.weights.dtype)
        return function(Forecasts(jnp.minimum(rows.scores, 1), outcome, rows.weights)), valid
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
    valid = ~jnp.isnan(confidence) & validity.valid_labels(rows.labels, rows.num_classes)
    return result, (valid & validity.on_simplex(rows.scores) if rows.kind == "probs" else valid)


def top_label_forecasts(
    kind: Kind, scores: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The largest probability, NaN for bad logits, and the label's mass on its class."""
    wide = arguments.widen(scores)
    if arguments.is_floating(labels):
        _, norm = _normaliser(wide)
        correct = pick(labels, wide.argmax(-1))
    else:
        norm, correct = _normaliser_and_hit(wide, labels.astype(jnp.int32))
    confidence = jnp.minimum(scores.max(-1), 1) if kind == "probs" else 1 / norm
    return confidence, correct.astype(wide.dtype)


def _normaliser_and_hit(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the label is the first largest class, without an argmax, which XLA does slowly."""
    classes, label = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1), labels[:, None]
    if logits.shape[1] > FEW_COLUMNS:  # each reduction is then a pass of its own
        top, earlier = row_maxima(logits, jnp.where(classes < label, logits, -jnp.inf))
        (norm,) = row_sums(jnp.exp(logits - top[:, None]))
        return norm, (pick(logits, labels) == top) & (earlier < top)
    maxima = row_maxima(logits, jnp.where(classes == label, logits, -jnp.inf))
    top, own = (column[:, None] for column in maxima)
    beats = jnp.where(classes < label, logits >= own, logits > own)
    norm, rivals = row_sums(jnp.exp(logits - top), beats.astype(logits.dtype))
    return norm, rivals == 0


def class_probabilities(logits: jax.Array) -> jax.Array:
    """The softmax of `[N, K]` logits, rounded as the classwise forecasts are."""
    top, norm = _normaliser(logits)
    return jnp.exp(arguments.widen(logits) - top[:, None]) * (1 / norm)[:, None]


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
            column = jnp.exp(arguments.widen(column) - top) * (1 / norm)
        soft = arguments.is_floating(rows.labels)
        outcome = rows.labels[:, k] if soft else rows.labels.astype(jnp.int32) == k
        return Forecasts(jnp.minimum(column, 1), outcome.astype(rows.weights.dtype), rows.weights)

    return norm, of_class

"""Each row's scores, and its forecasts of yes-or-no events, which the calibration errors judge."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.core.formulas import label_gap
from tsmix._src.core.intake import EVERY_KIND, prepare
from tsmix._src.core.predictions import Kind, Predictions, Scores, checked_logs

Mode: TypeAlias = Literal["top_label", "positive_class", "classwise"]


class Forecasts(NamedTuple):
    """One event per row. A typed probability keeps its dtype, which decides its bin."""

    confidence: Array
    outcome: Array
    weights: Array

    @property
    def residual(self) -> Array:
        return arguments.widen(self.confidence) - self.outcome


class Softmax:
    """A block of rows, with all that follows from one softmax. Each part is computed if it is used.

    A score is NaN for a row of bad scores. The labels are the caller's to check.
    """

    def __init__(self, kind: Kind, scores: Array, labels: Array, dtype: Any = None) -> None:
        self.kind, self.scores, self.labels = kind, scores, labels
        self.xp = arrays_of(scores, labels)
        self.dtype = dtype or arguments.wide_dtype(scores)
        self.is_soft = arguments.is_floating(labels)

    @cached_property
    def logits(self) -> Array:
        if self.kind == "logits":
            return self.xp.astype(self.scores, self.dtype)
        return checked_logs(self.scores, self.dtype)

    @cached_property
    def top(self) -> Array:
        return self.xp.row_maxima(self.logits)[0]

    @cached_property
    def masses(self) -> Array:
        return self.xp.exp(self.logits - self.top[:, None])

    @cached_property
    def norm(self) -> Array:
        return self.xp.row_sums(self.masses)[0]

    @cached_property
    def top_label(self) -> tuple[Array, Array]:
        """The largest probability, and the label's mass on its class; the first wins a tie."""
        xp = self.xp
        if self.is_soft:
            correct = xp.pick(self.labels, self.logits.argmax(-1))
        else:
            self.norm, correct = xp.sum_and_hit(self.masses, self.logits, self.labels)
        confidence = 1 / self.norm
        if self.kind == "probs":  # as typed, with no round trip through logits
            confidence = validity.poison(xp.minimum(self.scores.max(-1), 1), ~xp.isnan(self.norm))
        return confidence, xp.astype(correct, self.dtype)

    @cached_property
    def accuracy(self) -> Array:
        confidence, correct = self.top_label
        return validity.poison(correct, ~self.xp.isnan(confidence))

    @cached_property
    def nll(self) -> Array:
        log_norm = self.xp.log(self.norm)
        if self.is_soft:
            log_norm = log_norm * self.xp.row_sums(self.xp.astype(self.labels, self.dtype))[0]
        return log_norm + label_gap(self.logits, self.top[:, None], self.labels)

    @cached_property
    def kl(self) -> Array:
        if not self.is_soft:
            return self.nll
        xp, shares = self.xp, self.xp.astype(self.labels, self.dtype)
        return self.nll + xp.row_dot(shares, xp.log(xp.where(shares > 0, shares, 1)))

    @cached_property
    def brier(self) -> Array:
        xp = self.xp
        if self.is_soft:
            probs, targets = self.masses / self.norm[:, None], xp.astype(self.labels, self.dtype)
            return xp.row_sums((probs - targets) ** 2 + targets * (1 - targets))[0]
        others = xp.without_column(self.masses, self.labels)
        return xp.row_dot(others, others) / self.norm**2 + xp.expm1(-self.nll) ** 2

    def of_class(self, column: Any) -> tuple[Array, Array]:
        """That class's probability, and the label's mass on it."""
        xp, forecast = self.xp, self.scores[:, column]
        if self.kind == "logits":
            forecast = xp.exp(xp.astype(forecast, self.dtype) - self.top) * (1 / self.norm)
        outcome = self.labels[:, column] if self.is_soft else xp.as_index(self.labels) == column
        return xp.minimum(forecast, 1), xp.astype(outcome, self.dtype)


def prepare_forecasts(
    logits: Scores,
    labels: ArrayLike | None,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    mode: Mode,
) -> Predictions:
    arguments.require_choice("mode", mode, get_args(Mode))
    examples = prepare(logits, labels, mask, weights, kinds=EVERY_KIND)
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
    function: Callable[[Forecasts], Any], rows: Predictions, mode: Mode, *, additive: bool = False
) -> tuple[Any, Array]:
    """Applies `function` to the mode's forecasts; classwise, its results gain a class axis.

    An `additive` function gives weighted sums, so it can take the rows a block at a time. Also
    tells whether the input is valid. If not, the results are NaN.
    """
    xp = arrays_of(rows.scores)

    def of_block(weights: Array, scores: Array, labels: Array) -> tuple:
        block = Predictions(scores, labels, weights=weights, kind=rows.kind)
        result, valid_rows = _apply(function, block, mode)
        return result, validity.count_bad(valid_rows, weights), weights.sum()

    arrays = rows.weights, rows.scores, rows.labels
    in_blocks = additive and mode != "classwise"
    result, *tally = xp.sum_rows(of_block, *arrays) if in_blocks else of_block(*arrays)
    valid = validity.all_valid(*tally)
    return validity.poison(result, valid), valid


def by_class(rows: Predictions, dtype: Any = None) -> Softmax:
    """For `of_class` on all the rows, with no softmax as large as their scores."""

    def normaliser(scores: Array, labels: Array) -> tuple[Array, Array]:
        block = Softmax(rows.kind, scores, labels, dtype)
        return block.top, block.norm

    whole = Softmax(rows.kind, rows.scores, rows.labels, dtype)
    whole.top, whole.norm = whole.xp.map_rows(normaliser, rows.scores, rows.labels)
    return whole


def _apply(
    function: Callable[[Forecasts], Any], rows: Predictions, mode: Mode
) -> tuple[Any, Array]:
    xp, weights = arrays_of(rows.scores), rows.weights
    if rows.kind == "confidences":
        valid = validity.in_unit_interval(rows.scores) & validity.in_unit_interval(rows.labels)
        outcome = xp.astype(rows.labels, weights.dtype)
        return function(Forecasts(xp.minimum(rows.scores, 1), outcome, weights)), valid
    valid = validity.valid_labels(rows.labels, rows.num_classes)
    if mode == "top_label":
        confidence, outcome = xp.map_rows(
            lambda *block: Softmax(rows.kind, *block).top_label, rows.scores, rows.labels
        )
        return function(Forecasts(confidence, outcome, weights)), valid & ~xp.isnan(confidence)
    whole = by_class(rows)

    def of_class(column: Any) -> Any:
        return function(Forecasts(*whole.of_class(column), weights))

    result = of_class(1) if mode == "positive_class" else xp.map(of_class, rows.num_classes)
    return result, valid & ~xp.isnan(whole.norm)

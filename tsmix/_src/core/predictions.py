"""The one type for predictions, and the two wrappers that say what an array of scores holds."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.pytrees import STATIC, pytree, tree_map

Kind: TypeAlias = Literal["logits", "probs", "confidences"]
_LARGEST_LOGIT = 1e30


@pytree
@dataclasses.dataclass(frozen=True)
class Probabilities:
    """Class probabilities, to give a metric, a fit or an analysis in place of logits.

    They are binned as they stand, with no round trip through logits.

    Attributes:
      values: `[..., K]`; each row sums to 1 within 0.001 (0.004 in float16, 0.035 in bfloat16).

    Example:
      >>> import tsmix
      >>> probs = tsmix.Probabilities([[0.3, 0.7], [0.7, 0.3]])
      >>> tsmix.reliability_bins(probs, [1, 1], num_bins=10).count.tolist()[6:8]
      [2.0, 0.0]
    """

    values: Any


@pytree
@dataclasses.dataclass(frozen=True)
class Confidences:
    """Forecasts of events, to give `evaluate` or a calibration error in place of logits.

    The labels are then the outcomes `[...]`: 1 where the event happened, 0 where it did not.
    For top-label rows the event is "the prediction is right".

    Attributes:
      values: Probabilities `[...]`.

    Example:
      >>> import tsmix
      >>> ece = tsmix.expected_calibration_error(tsmix.Confidences([0.75, 0.75]), [True, False])
      >>> float(ece)
      0.25
    """

    values: Any


@pytree
@dataclasses.dataclass(frozen=True)
class Predictions:
    """A model's scores, with all that is known of their rows. `read_predictions` gives one.

    Every metric, fit and analysis takes it in place of `logits`, and then needs no `labels`.

    Attributes:
      scores: `[N, K]`; or `[N]` for confidences.
      labels: Integers `[N]` or soft labels `[N, K]`; for confidences, outcomes `[N]`.
      mask: Booleans `[N]`; false leaves a row out.
      weights: Non-negative `[N]`.
      cases: Each row's case, such as its patient, as a number.
      groups: Each row's place in `group_names`.
      members: An ensemble's scores `[N, M, K]`. `scores` then stand for their mean probabilities.
      offered: Booleans `[N, K]`; false for an option that a row does not have. Its score must be a
        probability of zero, and no calibrator raises it.
      features: Embeddings `[N, D]`, for a calibrator.
      kind: `"logits"`, `"probs"`, or `"confidences"` for rows that have only their top label.
      multilabel: Whether each column is a yes-or-no forecast of its own, with its own outcome in
        `labels`. Logits are then log-odds.
      counts: Whether each weight is the number of observations that its row stands for.
      classes: The names of the columns, if they have any.
      positive_class: The column that is the event, if one was named.
      group_names: The names of the groups.
      member_axis: Where the members were among the axes of a caller's logits.
      source: How the file was read, if they come from one.

    Example:
      >>> import numpy as np, tsmix
      >>> rows = tsmix.Predictions(np.float32([[2, 0], [2, 0]]), np.array([0, 1]))
      >>> float(tsmix.accuracy(rows))
      0.5
    """

    scores: Any
    labels: Any = None
    mask: Any = None
    weights: Any = None
    cases: Any = None
    groups: Any = None
    members: Any = None
    offered: Any = None
    features: Any = None
    kind: Kind = dataclasses.field(default="logits", metadata=STATIC)
    multilabel: bool = dataclasses.field(default=False, metadata=STATIC)
    counts: bool = dataclasses.field(default=False, metadata=STATIC)
    classes: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)
    positive_class: int | None = dataclasses.field(default=None, metadata=STATIC)
    group_names: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    member_axis: int = dataclasses.field(default=0, metadata=STATIC)
    source: Any = dataclasses.field(default=None, metadata=STATIC, repr=False, compare=False)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.scores.shape if self.kind == "confidences" else self.scores.shape[:-1]

    @property
    def num_classes(self) -> int:
        return self.scores.shape[-1]

    @property
    def class_names(self) -> tuple[str, ...]:
        """`classes`, or else the columns' numbers."""
        return self.classes or tuple(map(str, range(self.num_classes)))

    def take(self, rows: Any) -> "Predictions":
        """Some of the rows, by their numbers or by a slice."""
        return tree_map(lambda leaf: leaf[rows], self)

    def flat(self) -> "Predictions":
        """The examples along one axis. An empty batch becomes one masked row."""
        rank, count = len(self.batch_shape), math.prod(self.batch_shape)
        flat = tree_map(lambda leaf: leaf.reshape(count, *leaf.shape[rank:]), self)
        if count:
            return flat
        xp = arrays_of(self.scores)
        flat = tree_map(lambda leaf: xp.zeros((1, *leaf.shape[1:]), leaf.dtype), flat)
        return dataclasses.replace(flat, mask=xp.zeros(1, bool))

    def rows(self) -> "Predictions":
        """As `flat`, with weights in place of the mask. A masked row is valid and weighs 0."""
        flat = self.flat()
        xp, dtype = arrays_of(self.scores), arguments.wide_dtype(self.scores)
        weights = xp.ones(flat.scores.shape[0], dtype) if flat.weights is None else flat.weights
        weights = xp.astype(weights, dtype)
        return dataclasses.replace(
            flat,
            scores=blank_masked(flat.scores, flat.mask),
            labels=blank_masked(flat.labels, flat.mask),
            mask=None,
            weights=weights if flat.mask is None else xp.where(flat.mask, weights, 0),
        )

    def logit_rows(self) -> "Predictions":
        """As `rows`, with probabilities made logits. A row that is no probabilities is NaN."""
        rows = self.rows()
        if self.kind != "probs":
            return rows
        return dataclasses.replace(rows, scores=checked_logs(rows.scores), kind="logits")

    def logits(self, dtype: Any = np.float32) -> np.ndarray:
        """On the host: the scores as logits, or with `multilabel` as log-odds.

        Logits that are made narrower first lose their row's largest, so that nothing that matters
        is rounded away.
        """

        def of_block(scores: np.ndarray) -> np.ndarray:
            logits = scores.astype(np.promote_types(arguments.wide_dtype(scores), dtype))
            if self.kind == "probs":
                logits = np.log(logits) - (np.log1p(-logits) if self.multilabel else 0)
            elif logits.dtype != dtype:
                shifted = logits if self.multilabel else NUMPY.below_top(logits)
                bounded = NUMPY.clip(shifted, -_LARGEST_LOGIT, _LARGEST_LOGIT)
                logits = NUMPY.where_any(np.isinf(logits), lambda: scores, bounded)
            return logits.astype(dtype, copy=False)

        if self.kind == "logits" and self.scores.dtype == dtype:
            return self.scores
        with np.errstate(all="ignore"):
            return NUMPY.map_rows(of_block, self.scores)

    def questions(self) -> Iterator["Predictions"]:
        """On the host: these rows; or with `multilabel`, each label's as two classes."""
        if not self.multilabel:
            yield self
            return
        two = dataclasses.replace(self, multilabel=False, classes=None, positive_class=None)
        for column, outcomes in zip(self.scores.T, self.labels.T, strict=True):
            pairs = two_classes(column) if self.kind == "logits" else np.c_[1 - column, column]
            yield dataclasses.replace(two, scores=pairs, labels=two_class_labels(outcomes))


Scores: TypeAlias = ArrayLike | Probabilities | Confidences | Predictions


def checked_logs(probs: Array, dtype: Any = None) -> Array:
    """NaN for a row that is not probabilities."""
    values = probs if dtype is None else probs.astype(dtype)
    xp, zero = arrays_of(probs), values == 0
    logs = xp.log(xp.where_any(zero, lambda: 1, arguments.widen(values)))  # a finite gradient at 0
    return validity.poison(xp.where_any(zero, lambda: -np.inf, logs), validity.on_simplex(probs))


def blank_masked(array: Array, mask: Array | None) -> Array:
    """Gives masked rows a value that is valid as logits, probabilities and labels alike."""
    if mask is None or array is None:
        return array
    xp = arrays_of(array, mask)
    if array.ndim == mask.ndim:
        return xp.where(mask, array, xp.zeros((), array.dtype))
    first_class = (xp.arange(array.shape[-1]) == 0).astype(array.dtype)
    return xp.where(mask[..., None], array, xp.broadcast_to(first_class, array.shape))


def two_classes(log_odds: np.ndarray) -> np.ndarray:
    """The logits `[..., 2]` of no and yes. An infinite log-odds becomes a probability of zero."""
    return np.stack([np.minimum(-log_odds, 0), np.minimum(log_odds, 0)], axis=-1)


def two_class_labels(outcomes: np.ndarray) -> np.ndarray:
    if np.all((outcomes == 0) | (outcomes == 1)):
        return outcomes.astype(np.int32)
    return np.stack([1 - outcomes, outcomes], axis=-1)

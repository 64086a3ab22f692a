"""Predictions with their labels, mask and weights: what every fit and metric takes."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

from tsmix._src.checks import arguments, lookalikes
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of, on_host
from tsmix._src.core.pytrees import STATIC, pytree, tree_map


@pytree
@dataclasses.dataclass(frozen=True)
class Probabilities:
    """Class probabilities, to give `evaluate` or a calibration error in place of logits.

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


Predictions: TypeAlias = ArrayLike | Probabilities | Confidences
Kind: TypeAlias = Literal["logits", "probs", "confidences"]


@pytree
@dataclasses.dataclass(frozen=True)
class Examples:
    """Arguments of checked shapes and dtypes. Their values are checked by the kernels."""

    scores: Any
    labels: Any
    mask: Any
    weights: Any
    kind: Kind = dataclasses.field(metadata=STATIC)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.scores.shape if self.kind == "confidences" else self.scores.shape[:-1]

    @property
    def num_classes(self) -> int:
        return self.scores.shape[-1]

    @property
    def predictions(self) -> Predictions:
        if self.kind == "logits":
            return self.scores
        return (Probabilities if self.kind == "probs" else Confidences)(self.scores)

    def flat(self) -> "Examples":
        """The examples along one axis. An empty batch becomes one masked row."""
        rank, count = len(self.batch_shape), math.prod(self.batch_shape)
        flat = tree_map(lambda leaf: leaf.reshape(count, *leaf.shape[rank:]), self)
        if count:
            return flat
        xp = arrays_of(self.scores)
        flat = tree_map(lambda leaf: xp.zeros((1, *leaf.shape[1:]), leaf.dtype), flat)
        return dataclasses.replace(flat, mask=xp.zeros(1, bool))

    def rows(self) -> "Examples":
        """As `flat`, with weights in place of the mask. A masked row is valid and weighs 0."""
        flat = self.flat()
        xp, dtype = arrays_of(self.scores), arguments.wide_dtype(self.scores)
        weights = xp.ones(flat.scores.shape[0], dtype) if flat.weights is None else flat.weights
        weights = xp.astype(weights, dtype)
        if flat.mask is None:
            return dataclasses.replace(flat, weights=weights)
        return Examples(
            blank_masked(flat.scores, flat.mask),
            blank_masked(flat.labels, flat.mask),
            None,
            xp.where(flat.mask, weights, 0),
            self.kind,
        )


def prepare(
    logits: Predictions,
    labels: ArrayLike | None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    logits_only: bool = True,
    labelled: bool = True,
) -> Examples:
    """Converts the arguments, and checks their shapes and dtypes."""
    kind, scores = _as_scores(logits, logits_only)
    shape = scores.shape if kind == "confidences" else scores.shape[:-1]
    if labelled and kind == "confidences":
        labels = arguments.as_floats("outcomes", labels)
        arguments.require_shape("outcomes", labels, shape)
    elif labelled:
        labels = as_labels(labels, scores.shape, kind)
    if weights is not None:
        weights = arguments.as_floats("weights", weights)
        arguments.require_shape("weights", weights, shape)
    mask = arguments.as_mask(mask, shape)
    if kind == "logits" and on_host(scores, mask):  # else `checked` does, once it waits
        lookalikes.refuse_probabilities(scores, mask)
    return Examples(scores, labels, mask, weights, kind)


def as_logits(logits: ArrayLike) -> Any:
    """Logits that come without labels."""
    _, scores = _as_scores(logits, logits_only=True)
    lookalikes.refuse_probabilities(scores)
    return scores


def _as_scores(predictions: Predictions, logits_only: bool) -> tuple[Kind, Any]:
    if not isinstance(predictions, Probabilities | Confidences):
        return "logits", as_class_scores("logits", predictions)
    if logits_only:
        raise TypeError(
            f"logits must be an array here, not {type(predictions).__name__}; "
            "convert probabilities with logits_from_probs"
        )
    if isinstance(predictions, Probabilities):
        return "probs", as_class_scores("probs", predictions.values)
    return "confidences", arguments.as_floats("confidences", predictions.values)


def as_class_scores(name: str, value: Any) -> Any:
    scores = arguments.as_floats(name, value)
    if scores.ndim == 0 or scores.shape[-1] < 2:
        found = "a single column" if scores.shape[-1:] == (1,) else "no class axis"
        raise ValueError(
            f"{name} must have shape [..., K] with K >= 2, but {scores.shape} has {found}; "
            + _binary_remedy(name)
        )
    return scores


def as_labels(value: Any, scores_shape: tuple[int, ...], scores_name: str) -> Any:
    """Integer labels of the batch's shape, or floating soft labels of the scores' shape."""
    labels = arguments.as_array("labels", value)
    if labels.shape == scores_shape[:-1]:
        if labels.size == 0:
            return labels.astype("int32")
        if arguments.is_floating(labels):
            raise TypeError(
                f"labels of shape {labels.shape} must be integers, not {labels.dtype}; "
                f"cast them, or give soft labels of shape {scores_shape}"
            )
        return arguments.as_indices(labels)
    # One score and one integer per example is a binary problem, not a single one-hot row.
    looks_binary = labels.ndim == len(scores_shape) == 1 and not arguments.is_floating(labels)
    if labels.shape == scores_shape and not looks_binary:
        return arguments.as_floats("labels", labels)
    channels_first = len(scores_shape) > 2 and labels.shape == (scores_shape[0], *scores_shape[2:])
    raise ValueError(
        f"labels of shape {labels.shape} do not fit {scores_name} {scores_shape}: "
        f"give integers of shape {scores_shape[:-1]} or soft labels of shape {scores_shape}"
        + (f"; {_binary_remedy(scores_name)}" if looks_binary else "")
        + ("; for classes on axis 1, use tsmix.as_rows" if channels_first else "")
    )


def blank_masked(array: Array, mask: Array | None) -> Array:
    """Gives masked rows a value that is valid as logits, probabilities and labels alike."""
    if mask is None:
        return array
    xp = arrays_of(array, mask)
    if array.ndim == mask.ndim:
        return xp.where(mask, array, xp.zeros((), array.dtype))
    first_class = (xp.arange(array.shape[-1]) == 0).astype(array.dtype)
    return xp.where(mask[..., None], array, xp.broadcast_to(first_class, array.shape))


def _binary_remedy(name: str) -> str:
    if name == "logits":
        return (
            "for one log-odds per example, use logits_from_binary; for one probability p, "
            "such as a sigmoid's output, use logits_from_probs on the two columns (1 - p, p)"
        )
    return "for one probability per example, use Confidences or stack (1 - p, p)"

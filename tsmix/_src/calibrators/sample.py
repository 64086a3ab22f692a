"""The rows that a method is fitted to, and what several methods want to know of them."""

import dataclasses
from functools import cached_property

import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import STATIC, pytree
from tsmix._src.temperature import solver
from tsmix._src.temperature.fit import TemperatureFit

_MAX_ENTRIES = 8
_GOLDEN_RATIO = 0.6180339887


@pytree
@dataclasses.dataclass(frozen=True)
class Settings:
    regularization: Array = 1.0
    num_bins: int = dataclasses.field(default=15, metadata=STATIC)


class Sample:
    """Valid `[N, K]` logits, with labels and weights.

    The weights sum to the number of independent observations that the rows are worth, which is
    what a prior is set against. `left_out` is the weight that goes when a row's observation is
    left out: its own, that of its case, or one of its count.
    """

    def __init__(self, rows: Predictions, left_out: Array, settings: Settings) -> None:
        self.rows, self.left_out, self.settings = rows, left_out, settings
        self.xp, self.dtype = arrays_of(rows.scores), rows.scores.dtype
        self.num_classes, self.total = rows.num_classes, rows.weights.sum()
        self.strength = self.xp.asarray(settings.regularization).astype(self.dtype)[()]
        self.class_weights = self._class_weights()
        # Of the other classes the rows say nothing, so no fit moves them.
        self.seen = self.class_weights > 0

    def with_logits(self, logits: Array) -> "Sample":
        return Sample(dataclasses.replace(self.rows, scores=logits), self.left_out, self.settings)

    def part(self, kept: np.ndarray) -> "Sample":
        """On the host: with that share of each row's weight, less the rows that keep none."""
        rows = dataclasses.replace(self.rows, weights=self.rows.weights * kept)
        chosen = np.flatnonzero(kept)
        return Sample(rows.take(chosen), self.left_out[chosen], self.settings)

    def among_seen(self, log_probs: Array, floor: float = -np.inf) -> Array:
        """A likelihood of the seen classes alone gives no reason to lower the others."""
        return self.xp.where_any(~self.seen[None], lambda: floor, log_probs)

    @cached_property
    def entries(self) -> tuple[Array, Array]:
        """The labels as `[N, L]` classes, and their shares.

        A soft label over many classes keeps its largest ones. The rest goes to one of the others,
        drawn in proportion, so that sums over the rows stay unbiased.
        """
        xp, labels = self.xp, self.rows.labels
        if not arguments.is_floating(labels):
            return xp.as_index(labels)[:, None], xp.ones_like(self.rows.weights)[:, None]
        labels, columns = xp.astype(labels, self.dtype), xp.positions(self.num_classes, labels)
        if self.num_classes <= _MAX_ENTRIES:
            return xp.broadcast_to(columns[None], labels.shape), labels
        shares, classes = xp.top_k(labels, _MAX_ENTRIES - 1)
        for rank in range(_MAX_ENTRIES - 1):
            labels = xp.without_column(labels, classes[:, rank])
        reached = labels.cumsum(1)
        draws = xp.constant(np.arange(1, len(labels) + 1) * _GOLDEN_RATIO % 1, labels)[:, None]
        drawn = xp.as_index(xp.argmax(reached > draws * reached[:, -1:], axis=1, keepdims=True))
        return xp.hstack([xp.as_index(classes), drawn]), xp.hstack([shares, reached[:, -1:]])

    @property
    def possible(self) -> Predictions:
        """The rows, less the labels of probability zero.

        No function of the logits' sizes can move a zero. So a fit leaves out the labels that fall
        on one, and counts them, which gives the `smoothing` that a row with a zero gets.
        """
        return self._without_impossible[0]

    @property
    def smoothing(self) -> Array:
        return self._without_impossible[1]

    @cached_property
    def survey(self) -> solver.Survey:
        return solver.survey_rows(self.possible)

    @cached_property
    def temperature(self) -> TemperatureFit:
        """That of the possible rows."""
        return TemperatureFit(*solver.solve(self.possible, self.survey))

    def _class_weights(self) -> Array:
        labels, weights = self.rows.labels, self.rows.weights
        if arguments.is_floating(labels):
            return self.xp.matmul(weights, self.xp.astype(labels, self.dtype))
        return self.xp.segment_sum(weights, self.xp.as_index(labels), self.num_classes)

    @cached_property
    def _without_impossible(self) -> tuple[Predictions, Array]:
        xp, rows, prior = self.xp, self.rows, self.strength
        labels, kept, has_zero = xp.map_rows(_possible_labels, rows.scores, rows.labels)
        weights, exposed = rows.weights * kept, (rows.weights * has_zero).sum()
        # The prior is one more such label among all the rows.
        lost = (rows.weights - weights).sum() + prior * (exposed + 1) / (self.total + 1)
        smoothing = xp.minimum(lost / xp.where(exposed + prior > 0, exposed + prior, 1), 1)
        # If no label is possible, every row counts as right, and a fit changes nothing.
        weights = xp.where(weights.sum() > 0, weights, rows.weights)
        return dataclasses.replace(rows, labels=labels, weights=weights), smoothing


def _possible_labels(logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Labels that are possible; the share of each that was; and whether its row has a zero."""
    xp, dtype, zero = arrays_of(logits), logits.dtype, logits == -np.inf
    has_zero = xp.astype(zero.any(-1), dtype)
    if not arguments.is_floating(labels):
        lost = xp.pick(zero, labels)
        labels = xp.where_any(lost, lambda: xp.as_index(logits.argmax(-1)), xp.as_index(labels))
        return labels, xp.astype(~lost, dtype), has_zero
    labels = xp.astype(labels, dtype)
    left = xp.where_any(zero, lambda: 0, labels)
    mass = left.sum(-1, keepdims=True)
    scaled = left / xp.where(mass > 0, mass, 1)
    top = xp.where_any(mass == 0, lambda: xp.one_hot(logits.argmax(-1), len(zero.T), dtype), scaled)
    return top, mass[:, 0] / labels.sum(-1), has_zero

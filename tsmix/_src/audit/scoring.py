"""The one pass over the predictions, in float64, a block of rows at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from tsmix._src.audit.rows import Rows
from tsmix._src.core.numpy_arrays import row_blocks
from tsmix._src.float64 import float64_on_cpu
from tsmix._src.metrics import table
from tsmix._src.metrics.forecasts import top_label_forecasts
from tsmix._src.metrics.moments import row_moments
from tsmix._src.padding import map_blocks


class Forecast(NamedTuple):
    """Each row's probability of something, and whether it happened."""

    confidence: np.ndarray
    outcome: np.ndarray
    weights: np.ndarray | None

    def take(self, index: np.ndarray) -> "Forecast":
        return Forecast._make(None if x is None else x[index] for x in self)


@dataclasses.dataclass(frozen=True)
class Scored:
    sums: dict[str, np.ndarray]  # by score: the fields of its `Moments`, `[group, field]`
    top: Forecast  # of the predicted class
    event: Forecast | None
    soft: bool

    def of_group(self, group: int, members: np.ndarray) -> "Scored":
        sums = {key: values[group, None] for key, values in self.sums.items()}
        event = None if self.event is None else self.event.take(members)
        return Scored(sums, self.top.take(members), event, self.soft)

    def forecast(self, mode: str) -> Forecast:
        return self.top if mode == "top_label" or self.event is None else self.event


def score(
    rows: Rows,
    event: int | None,
    groups: np.ndarray | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Scored:
    """`groups` numbers each row's group from 0."""
    count, soft = len(rows.scores), rows.labels.dtype.kind == "f"
    weights = None if rows.weights is None else rows.weights / rows.weights.max()
    forecasts = [
        Forecast(
            np.empty(count, float if rows.kind == "logits" else rows.scores.dtype),
            np.empty(count, float if soft else bool),
            weights,
        )
        for _ in range(1 if event is None else 2)
    ]
    size = 1 if groups is None else groups.max() + 1
    sums: dict[str, np.ndarray] = {}
    for block, scores, pairs in score_blocks(rows, event):
        for whole, pair in zip(forecasts, pairs, strict=True):
            whole.confidence[block], whole.outcome[block] = pair
        shares = np.ones(len(pair[0])) if weights is None else weights[block]
        members = [slice(None)] if groups is None else split(groups[block], size)
        for key, values in scores.items():
            with np.errstate(over="ignore", invalid="ignore"):  # a loss may be infinite
                moments = np.array([row_moments(values[x], shares[x]) for x in members])
            sums[key] = sums.get(key, 0) + moments
        if on_progress is not None:
            on_progress(min(1, block.stop / count))
    return Scored(sums, forecasts[0], None if event is None else forecasts[1], rows.labels.ndim > 1)


def split(groups: np.ndarray, size: int) -> list[np.ndarray]:
    """Each group's rows."""
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups, None, size).cumsum())[
        :-1
    ]


def score_blocks(rows: Rows, event: int | None) -> Iterator[tuple[slice, dict, list]]:
    """Each row's scores; and its confidence and outcome for the top class, then for the event."""
    for block in row_blocks(rows.scores):
        labels, typed = rows.labels[block], rows.scores[block]
        if rows.kind == "top_label":
            yield block, {"accuracy": labels}, [(typed[:, 1], labels)]
            continue
        with float64_on_cpu():
            scores, pairs = map_blocks(
                lambda *rows: _score_block(*rows, event), rows.logits(block), labels
            )
        if rows.kind == "probs":  # as typed, with no round trip through logits
            stated = typed.max(axis=1), typed[:, event or 0]
            pairs = [(np.minimum(x, 1), pair[1]) for x, pair in zip(stated, pairs, strict=False)]
        yield block, scores, pairs


@jax.jit
def _score_block(logits: jax.Array, labels: jax.Array, event: int | None) -> tuple[dict, list]:
    pairs = [top_label_forecasts("logits", logits, labels)]
    if event is not None:
        happened = labels == event if labels.ndim == 1 else labels[:, event]
        pairs.append((jax.nn.softmax(logits)[:, event], happened))
    return table.row_scores(logits, labels), pairs

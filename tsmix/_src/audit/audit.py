"""Every figure that `tsmix evaluate` gives: for all rows, an event, each label and each group."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tsmix._src.audit import gate
from tsmix._src.audit.figures import Figures, Measured, over_labels
from tsmix._src.audit.groups import Groups, as_groups, group_figures, require_few
from tsmix._src.audit.rows import Rows, class_names, find_event, host_rows
from tsmix._src.audit.scoring import Scored, score
from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Predictions

EventMode = Literal["top_label", "positive_class"]


@dataclasses.dataclass(frozen=True)
class Scope:
    """What is asked of the rows."""

    classes: Sequence[str]
    event: int | None
    mode: str
    num_bins: int
    groups: Groups | None = None

    @classmethod
    def of(
        cls,
        rows: Rows,
        classes: Sequence[object] | None,
        mode: str,
        positive_class: int | None,
        num_bins: int,
        groups: Groups | None = None,
    ) -> "Scope":
        event = find_event(rows, mode, positive_class)
        if groups is not None:
            require_few(groups)
        names = class_names(classes, rows.scores.shape[1])
        mode = "positive_class" if rows.multilabel else mode
        return cls(names, event, mode, arguments.require_int("num_bins", num_bins, 1), groups)


def audit(
    logits: Predictions,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    groups: Any = None,
    multilabel: bool = False,
    positive_class: int | None = None,
    classes: Sequence[object] | None = None,
    fail_above: Mapping[str, float] | None = None,
    num_bins: int = 15,
    mode: EventMode = "top_label",
    seed: int = 0,
) -> dict[str, Any]:
    """The metrics with their 95% intervals: for all rows, an event, each label and each group.

    This is `tsmix evaluate --json`. It runs on the host, in float64. To the intervals a row is one
    observation, whatever its weight.

    Args:
      logits, labels, mask, weights, num_bins: As for `evaluate`. Rows of weight 0 are left out.
      groups: Each row's group `[...]`, as text or numbers.
      multilabel: Whether each column is a yes-or-no forecast of its own. `logits` are then
        log-odds `[..., L]`, and `labels` are 0 or 1 in the same shape.
      positive_class: The class that is the event; by default, the second of two.
      classes: Names for the classes or labels.
      fail_above: Limits by metric key, such as `{"ece": 0.03, "event.ece": 0.01}`.
      mode: Whether the calibration errors under the metric keys are the top label's or the event's.
      seed: For `ece_if_calibrated`.

    Returns:
      The metric keys, `intervals`, and `ece_if_calibrated`, which chance exceeds 1 time in 20.
      With an event, `event` has its `rate`, `mean_forecast`, `ece`, `adaptive_ce` and `bins`.
      `labels` and `groups` map each name to such figures. Groups come worst first, and say whether
      they are `too_small` to judge or `miscalibrated`. `failures` lists the figures over a limit.

    Raises:
      ValueError: If a shape, an option or a value is bad, or no example is left.

    Example:
      >>> import tsmix
      >>> forecasts = tsmix.Probabilities([[0.92, 0.08]] * 200)
      >>> found = tsmix.audit(forecasts, [1] * 2 + [0] * 198, fail_above={"event.ece": 0.03})
      >>> round(found["event"]["rate"], 3), found["failures"][0]["key"]
      (0.01, 'event.ece')
    """
    gate.require_limits(fail_above or {})
    rows, kept = host_rows(logits, labels, mask, weights, multilabel)
    scope = Scope.of(
        rows, classes, mode, positive_class, num_bins, kept_groups(groups, labels, rows, kept)
    )
    found = measure(rows, scope, arguments.require_int("seed", seed, 0))
    return found if fail_above is None else found | {"failures": gate.failures(found, fail_above)}


def kept_groups(groups: Any, labels: Any, rows: Rows, kept: np.ndarray) -> Groups | None:
    if groups is None:
        return None
    shape = arguments.as_array("labels", labels).shape
    return as_groups(groups, shape[:-1] if rows.labels.ndim > 1 else shape).take(kept)


def measure(
    rows: Rows,
    scope: Scope,
    seed: int | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Figures:
    """Without a seed there are no intervals, and no groups."""
    return summarise(score_questions(rows, scope, on_progress), scope, rows.multilabel, seed)


def score_questions(
    rows: Rows, scope: Scope, on_progress: Callable[[float], None] | None = None
) -> list[Scored]:
    codes = None if scope.groups is None else scope.groups.codes
    on_progress = None if rows.multilabel else on_progress
    return [score(question, scope.event, codes, on_progress) for question in rows.questions()]


def summarise(questions: list[Scored], scope: Scope, multilabel: bool, seed: int | None) -> Figures:
    measured = (Measured(x, scope.mode, scope.num_bins) for x in questions)
    if multilabel:
        each = [label.figures(seed) for label in measured]
        found = over_labels(each) | {"labels": dict(zip(scope.classes, each, strict=True))}
    else:
        found = (whole := next(measured)).figures(seed)
        if scope.event is not None:
            found["event"] |= {"class": scope.classes[scope.event], "bins": whole.event_bins()}
    if scope.groups is not None and seed is not None:
        found["groups"] = group_figures(questions, scope.groups, scope.mode, scope.num_bins, seed)
    return found

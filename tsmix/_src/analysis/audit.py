"""Every figure that `tsmix evaluate` gives: for all rows, an event, each label and each group."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from tsmix._src.core import arguments, intake
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.observations import split
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.metrics.figures import Figures, Measured, ScoredRows, combined, score_rows
from tsmix._src.metrics.forecasts import Mode
from tsmix._src.metrics.table import ERRORS, METRICS

EventMode = Literal["top_label", "positive_class"]
MIN_GROUP_ROWS = 100
_FALSE_ALARM = 0.05
_NORMAL_ROWS = 10  # with fewer, the interval of a mean says little
_LIMITED = (*(key for key in METRICS if key != "accuracy"), *(f"event.{key}" for key in ERRORS))


class AuditOptions(NamedTuple):
    event: int | None  # the class whose own forecasts are scored
    mode: str
    num_bins: int

    @classmethod
    def of(
        cls, rows: Predictions, mode: str, num_bins: int, modes: Any = EventMode
    ) -> "AuditOptions":
        arguments.require_choice("mode", mode, get_args(modes))
        num_bins, event = arguments.require_int("num_bins", num_bins, 1), rows.positive_class
        if rows.multilabel:
            return cls(1, "positive_class", num_bins)
        if rows.kind == "confidences" and mode != "top_label":
            raise ValueError("an event needs its class's probability, which top-label rows lack")
        if event is None and rows.kind != "confidences" and rows.num_classes == 2:
            event = 1
        if event is None and mode == "positive_class":
            raise ValueError(
                '`mode="positive_class"` needs the predictions for exactly two classes, '
                "or the event's class in `positive_class`"
            )
        return cls(event, mode, num_bins)


def audit(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cases: Any = None,
    counts: bool = False,
    groups: Any = None,
    multilabel: bool = False,
    positive_class: int | None = None,
    classes: Sequence[object] | None = None,
    fail_above: Mapping[str, float] | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
    seed: int | None = 0,
) -> dict[str, Any]:
    """The metrics with their 95% intervals: for all rows, an event, each label and each group.

    This is `tsmix evaluate --json`. It runs on the host, in float64. To the intervals a row is one
    observation, whatever its weight, unless `cases` or `counts` say otherwise.

    Args:
      logits, labels, mask, weights, num_bins: As for `evaluate`. Rows of weight 0 are left out.
      cases, counts: As for `fit_calibrator`.
      groups: Each row's group `[...]`, as text or numbers.
      multilabel: Whether each column is a yes-or-no forecast of its own. `logits` are then
        log-odds `[..., L]`, and `labels` are 0 or 1 in the same shape.
      positive_class: The class that is the event; by default, the second of two.
      classes: Names for the classes or labels.
      fail_above: Limits by metric key, such as `{"ece": 0.03, "event.ece": 0.01}`. With two
        classes, a limit on a calibration error holds for the event too.
      mode: Whose calibration errors stand under the metric keys: the top label's, the event's
        (`"positive_class"`), or the mean of every class's (`"classwise"`).
      seed: For `ece_if_calibrated`. None leaves out that, the intervals and the groups.

    Returns:
      The metric keys, `intervals`, and `ece_if_calibrated`, which chance exceeds 1 time in 20.
      With an event, `event` has its `rate`, `mean_forecast`, calibration errors and `bins`.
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
    _require_limits(fail_above or {})
    rows = intake.admit(
        logits,
        labels,
        mask=mask,
        weights=weights,
        cases=cases,
        counts=counts,
        groups=groups,
        multilabel=multilabel,
        positive_class=positive_class,
        classes=classes,
    )
    options = AuditOptions.of(rows, mode, num_bins, Mode)
    if fail_above and rows.source is not None:
        _require_enough_rows(rows)
    if seed is not None or fail_above:
        seed = arguments.require_int("seed", seed, 0)
    found = summarise(rows, score_questions(rows, options), options, seed)
    if fail_above is not None:
        found["failures"] = _failures(found, _for_the_event_too(fail_above, rows, options))
    return found


def score_questions(
    rows: Predictions, options: AuditOptions, dtype: Any = np.float64
) -> list[ScoredRows]:
    classwise = options.mode == "classwise"
    return [score_rows(x, options.event, classwise, dtype) for x in rows.questions()]


def summarise(
    rows: Predictions, questions: list[ScoredRows], options: AuditOptions, seed: int | None = None
) -> Figures:
    """`rows` give the names and the groups. Without a seed there are no intervals or groups."""
    measured = [Measured(x, options.mode, options.num_bins) for x in questions]
    each = [question.figures(seed) for question in measured]
    found = combined(each)
    if rows.multilabel:
        found["labels"] = dict(zip(rows.class_names, each, strict=True))
    elif options.event is not None and measured[0].event is not None:
        found["event"] |= {
            "class": rows.class_names[options.event],
            "bins": measured[0].event.diagram(),
        }
    if rows.groups is not None and seed is not None:
        found["groups"] = _group_figures(rows, questions, options, seed)
    return found


def judged(figures: Figures) -> Figures:
    """The event's figures where there is one: a top-label ECE hides a rare event's errors."""
    return figures.get("event", figures)


def rows_by_group(rows: Predictions) -> dict[str, np.ndarray]:
    """Each group that has a row, and the numbers of its rows."""
    members = zip(rows.group_names, split(rows.groups, len(rows.group_names)), strict=True)
    return {name: chosen for name, chosen in members if len(chosen)}


def _group_figures(
    rows: Predictions, questions: list[ScoredRows], options: AuditOptions, seed: int
) -> dict[str, Figures]:
    """The worst first: those called out, then the others by their ECE, then the small ones."""
    groups, found = rows_by_group(rows), {}
    # Any of the groups may look bad by chance, so they share the false alarms (Bonferroni).
    level = 1 - 2 * _FALSE_ALARM / (len(groups) + 1)
    for name, chosen in groups.items():
        parts = [Measured(x.take(chosen), options.mode, options.num_bins) for x in questions]
        small = parts[0].rows < MIN_GROUP_ROWS - 1e-6
        bad = not small and np.mean([part.excess_error(level) for part in parts]) > 0
        figures = combined([part.figures(seed) for part in parts])
        found[name] = figures | {"too_small": small, "miscalibrated": bool(bad)}

    def rank(name: str) -> tuple:
        figures = found[name]
        return figures["too_small"], not figures["miscalibrated"], -judged(figures)["ece"]

    return {name: found[name] for name in sorted(found, key=rank)}


def _require_limits(limits: Mapping[str, float]) -> None:
    for key, limit in limits.items():
        if key not in _LIMITED:
            raise ValueError(f"`fail_above` takes {', '.join(_LIMITED)}; not {key!r}")
        if not 0 <= limit < math.inf:
            raise ValueError(f"`fail_above` needs a limit from 0 up for {key}, not {limit}")


def _require_enough_rows(rows: Predictions) -> None:
    """Ignored labels may well be most of a file, as padding is. Missing cells may not."""
    left, total = len(rows.scores), len(rows.source.kept)
    if rows.source.dropped_missing > left or left < min(MIN_GROUP_ROWS, total / 2):
        raise ValueError(
            f"`fail_above` cannot judge a model by the {left:,} rows that are left of "
            f"{total:,}; mend the others, or take them out of the file"
        )


def _for_the_event_too(
    limits: Mapping[str, float], rows: Predictions, options: AuditOptions
) -> dict[str, float]:
    """With two classes, a model can be far off on the event and still be right on its top label."""
    if options.event is None or options.mode == "positive_class" or rows.num_classes > 2:
        return dict(limits)
    found = dict(limits)
    for key in filter(ERRORS.__contains__, limits):
        found[f"event.{key}"] = min(limits[key], limits.get(f"event.{key}", math.inf))
    return found


def _failures(figures: Figures, limits: Mapping[str, float]) -> list[Figures]:
    """Over all rows, then in each label, and in each group."""
    parts = [({"group": None, "label": None}, figures)]
    parts += [({"group": None, "label": x}, part) for x, part in figures.get("labels", {}).items()]
    parts += [({"group": x, "label": None}, part) for x, part in figures.get("groups", {}).items()]
    found = []
    for key, limit in limits.items():
        name = key.removeprefix("event.")
        if _holder(figures, key).get(name) is None:
            raise ValueError(f"`fail_above` names {key}, which these predictions cannot give")
        for where, part in parts:
            holder = _holder(part, key)
            value = surely = holder[name]
            if part.get("too_small"):  # chance inflates its figures, so its interval must be clear
                has_rows = name in ERRORS or part["n"] >= _NORMAL_ROWS
                surely = holder.get("intervals", {}).get(name, [0])[0] if has_rows else 0
            if not surely <= limit:
                found.append({"key": key, "value": value, "limit": limit} | where)
    return found


def _holder(figures: Figures, key: str) -> Figures:
    return figures.get("event", {}) if key.startswith("event.") else figures

"""What `tsmix evaluate` says."""

from collections.abc import Mapping

import numpy as np
import scipy

from tsmix._src.audit.audit import Scope
from tsmix._src.audit.figures import LEVEL, Figures
from tsmix._src.audit.rows import Rows
from tsmix._src.audit.words import percent
from tsmix._src.console.tables import Part, Table
from tsmix._src.metrics.table import ERRORS, METRICS
from tsmix._src.report import parts
from tsmix._src.report.output import figure, mode_name

_STRIP = 45


def evaluation_report(found: Figures, rows: Rows, scope: Scope) -> list[Part]:
    report: list[Part] = [_metric_table(found, rows, scope)]
    if rows.kind == "top_label":
        report.append(
            "Top-label rows cannot give the NLL or the Brier score, which need every class's "
            "probability. Alone, a low ECE does not show that a model is of use."
        )
    if found["ece_if_calibrated"] is not None:
        report.append(
            f"On this many rows, a perfectly calibrated model would show an ECE of up to "
            f"{found['ece_if_calibrated']:.4f} by chance, 19 times in 20. The calibration errors' "
            "intervals allow for such noise: they are for the errors that endless rows would show."
        )
    if found["intervals"] and rows.weights is not None:
        report.append(
            "The intervals take each row as one observation, whatever its weight. "
            "If the weights are counts of merged rows, they are wider than need be."
        )
    if event := found.get("event"):
        report += parts.event_parts(event["class"], {"": found})
        report.append(
            f"The model forecasts {percent(event['mean_forecast'])} on average, for an event that "
            f"happens {percent(event['rate'])} of the time. --positive-class names another class."
        )
        report.append(event_strips(event["bins"]))
    if "labels" in found:
        report += parts.label_parts(found)
    if "groups" in found:
        report += parts.group_parts(found)
    return report


def event_strips(bins: list[Figures]) -> Table:
    """The event's reliability diagram, in text."""
    keys = "low", "high", "rate", "mean_forecast"
    values = np.array([[x[key] for key in keys] for x in bins])
    resolved = values[(values > 1e-6) & (values < 1 - 1e-6)]
    span = (resolved.min(), resolved.max()) if resolved.size else (1e-6, 1 - 1e-6)
    places = np.interp(
        scipy.special.logit(values), scipy.special.logit(span), (0, _STRIP - 1)
    ).round()
    rows = []
    for one, (low, high, rate, forecast) in zip(bins, places.astype(int), strict=True):
        strip = ["-" if low <= x <= high else " " for x in range(_STRIP)]
        strip[rate], strip[forecast] = "o", "*" if rate == forecast else "x"
        rows.append([percent(one["mean_forecast"]), percent(one["rate"]), f"|{''.join(strip)}|"])
    axis = percent(span[0]) + percent(span[1]).rjust(_STRIP + 2 - len(percent(span[0])))
    title = "Equal-mass bins on a log-odds axis: x forecast, o observed, * both, - its 95% interval"
    return Table(title, ("Forecast", "Observed", axis), rows)


def gate_note(found: Figures, limits: Mapping[str, float], mode: str) -> str:
    count = len(found["failures"])
    note = f"Over a limit: {count:,} figure{'s' * (count > 1)}." if count else "Every limit is met."
    if small := sum(x["too_small"] for x in found.get("groups", {}).values()):
        note += f" Groups that are too small to judge are not held to them: {small:,}."
    if (
        "event" in found
        and mode == "top_label"
        and limits.keys() & ERRORS
        and "event.ece" not in limits
    ):
        note += " A top-label error can hide an event's; limit event.ece as well."
    return note


def failure_line(failure: Figures) -> str:
    where = "".join(f" in {x} {failure[x]!r}" for x in ("group", "label") if failure[x] is not None)
    return f"failed: {failure['key']} is {failure['value']:.5g}{where}, above {failure['limit']:g}"


def _metric_table(found: Figures, rows: Rows, scope: Scope) -> Table:
    soft = rows.labels.ndim > 1 and not rows.multilabel
    mode = "positive-class" if rows.multilabel else mode_name(found, scope.mode)
    lines = [
        (
            metric.label,
            figure(found[key]),
            " to ".join(map(figure, found["intervals"].get(key, ()))),
            f"{mode}, " * (key in ERRORS) + metric.definition.format(bins=scope.num_bins),
        )
        for key, metric in sorted(METRICS.items(), key=lambda item: item[0] in ERRORS)
        if soft or key != "kl"
    ]
    title = "Metrics" + ", as means over the labels; the maximum is the worst" * rows.multilabel
    return Table(title, ("", "Value", f"{LEVEL:.0%} interval", "Definition"), lines)

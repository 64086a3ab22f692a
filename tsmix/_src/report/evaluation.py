"""What `tsmix evaluate` says."""

import numpy as np

from tsmix._src.analysis.audit import judged
from tsmix._src.console.tables import Part, Table
from tsmix._src.core.predictions import Predictions
from tsmix._src.metrics.figures import Figures
from tsmix._src.metrics.intervals import LEVEL
from tsmix._src.metrics.table import ERRORS, METRICS
from tsmix._src.report import parts
from tsmix._src.report.words import counted, figure, percent

_STRIP = 45


def evaluation_report(found: Figures, rows: Predictions, mode: str, num_bins: int) -> list[Part]:
    errors = found
    if rows.kind != "confidences" and rows.num_classes == 2 and mode == "top_label":
        errors, mode = judged(found), "positive_class"  # with two classes, show the event's
    report: list[Part] = [_metric_table(found, errors, rows, mode, num_bins)]
    if rows.kind == "confidences":
        report.append(
            "Top-label rows cannot give the NLL or the Brier score, which need every class's "
            "probability. Alone, a low ECE does not show that a model is of use."
        )
    by_chance = errors.get("ece_if_calibrated")
    if by_chance is not None:
        report.append(
            f"On this many rows, a perfectly calibrated model would show an ECE of up to "
            f"{by_chance:.4f} by chance, 19 times in 20. The calibration errors' "
            "intervals allow for such noise: they are for the errors that endless rows would show."
        )
    if "event" in found:
        event = found["event"]
        report += parts.event_parts(event["class"], {"": found})
        report.append(
            f"The model forecasts {percent(event['mean_forecast'])} on average, for an event that "
            f"happens {percent(event['rate'])} of the time. --positive-class names another class."
        )
        report.append(_event_strips(event["bins"]))
    if "labels" in found:
        report += parts.label_parts(found)
    if "groups" in found:
        report += parts.group_parts(found)
    return report


def _event_strips(bins: list[Figures]) -> Table:
    """The event's reliability diagram, in text."""
    keys = "low", "high", "rate", "mean_forecast"
    values = np.array([[x[key] for key in keys] for x in bins])
    resolved = values[(values > 1e-6) & (values < 1 - 1e-6)]
    span = (resolved.min(), resolved.max()) if resolved.size else (1e-6, 1 - 1e-6)
    places = np.interp(_log_odds(values), _log_odds(np.array(span)), (0, _STRIP - 1)).round()
    rows = []
    for one, (low, high, rate, forecast) in zip(bins, places.astype(int), strict=True):
        strip = ["-" if low <= x <= high else " " for x in range(_STRIP)]
        strip[rate], strip[forecast] = "o", "*" if rate == forecast else "x"
        rows.append([percent(one["mean_forecast"]), percent(one["rate"]), f"|{''.join(strip)}|"])
    axis = percent(span[0]) + percent(span[1]).rjust(_STRIP + 2 - len(percent(span[0])))
    title = "Equal-mass bins on a log-odds axis: x forecast, o observed, * both, - its 95% interval"
    return Table(title, ("Forecast", "Observed", axis), rows)


def _log_odds(probs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probs) - np.log1p(-probs)


def gate_note(found: Figures) -> str:
    count = len(found["failures"])
    note = f"Over a limit: {counted(count, 'figure')}." if count else "Every limit is met."
    small = sum(group["too_small"] for group in found.get("groups", {}).values())
    if small:
        note += f" Groups too small to judge ({small:,}) fail only if their whole interval is over."
    return note


def failure_line(failure: Figures) -> str:
    where = "".join(f" in {x} {failure[x]!r}" for x in ("group", "label") if failure[x] is not None)
    return f"failed: {failure['key']} is {failure['value']:.5g}{where}, above {failure['limit']:g}"


def _metric_table(
    found: Figures, errors: Figures, rows: Predictions, mode: str, num_bins: int
) -> Table:
    def line(key: str) -> tuple[str, ...]:
        figures, definition = found, METRICS[key].definition.format(bins=num_bins)
        if key in ERRORS:
            figures, definition = errors, f"{mode.replace('_', '-')}, {definition}"
        ends = " to ".join(map(figure, figures.get("intervals", {}).get(key, ())))
        return METRICS[key].label, figure(figures[key]), ends, definition

    soft = rows.labels.ndim > 1 and not rows.multilabel
    lines = [line(key) for key in sorted(METRICS, key=ERRORS.__contains__) if soft or key != "kl"]
    title = "Metrics"
    if rows.multilabel:
        title += ", as means over the labels; the maximum is the worst"
    return Table(title, ("", "Value", f"{LEVEL:.0%} interval", "Definition"), lines)

"""The tables that several commands share: an event, the labels, the groups and a threshold."""

from collections.abc import Mapping

from tsmix._src.analysis.audit import MIN_GROUP_ROWS, judged
from tsmix._src.console.tables import Part, Table
from tsmix._src.metrics.figures import TOLERANCE, Figures
from tsmix._src.metrics.table import METRICS
from tsmix._src.report.words import figure, percent, short

MOST_ROWS = 40


def before_and_after(
    title: str, before: Figures, after: Figures, mode: str, num_bins: int
) -> list[Part]:
    keys, models = ("accuracy", "nll", "brier"), {"Before": before, "After": after}
    rows = [
        [name, *(figure(figures[key]) for key in keys), figure(judged(figures)["ece"])]
        for name, figures in models.items()
    ]
    ece = f"ECE, {judged_mode(before, mode)}, {num_bins} bins"
    report: list[Part] = [Table(title, ("", *(METRICS[key].label for key in keys), ece), rows)]
    if "event" in before:
        report += event_parts(before["event"]["class"], models)
    return report + (label_parts(before, after) if "labels" in before else [])


def judged_mode(figures: Figures, mode: str) -> str:
    """Whose calibration errors `judged` gives."""
    if "labels" in figures:
        return "mean of labels"
    return "positive-class" if "event" in figures else mode.replace("_", "-")


def event_parts(name: str, models: Mapping[str, Figures]) -> list[Part]:
    rows = [
        [title, figure(x["mean_forecast"]), _with_ends(x, "rate", 4), _with_ends(x, "ece", 4)]
        for title, x in ((title, figures["event"]) for title, figures in models.items())
    ]
    header = "", "Mean forecast", "Rate", "Positive-class ECE"
    return [Table(f"The event: class {short(name)}", header, rows)]


def label_parts(before: Figures, after: Figures | None = None) -> list[Part]:
    labels = sorted(before["labels"].items(), key=lambda item: -item[1]["ece"])

    def line(name: str, figures: Figures) -> list[str]:
        rates = [percent(figures["event"][key]) for key in ("rate", "mean_forecast")]
        cells = [short(name), *rates, figure(figures["nll"]), _with_ends(figures, "ece")]
        if after:
            cells += [figure(after["labels"][name]["nll"]), figure(after["labels"][name]["ece"], 3)]
        return cells

    header = ["Label", "Rate", "Forecast", "NLL", "ECE"]
    header += ["NLL after", "ECE after"] if after else []
    table = Table("Each label, worst first", header, [line(*x) for x in labels[:MOST_ROWS]])
    return [table, *rest_note(MOST_ROWS, len(labels), "labels")]


def group_parts(before: Figures, after: Figures | None = None) -> list[Part]:
    groups = (after or before)["groups"]
    is_event = "event" in next(iter(groups.values()))
    ece = "Event's ECE" if is_event else "ECE"

    def line(name: str, figures: Figures) -> list[str]:
        first = _with_ends(figures, "accuracy")
        if after:
            first = figure(judged(before["groups"][name])["ece"], 3)
        elif is_event:
            first = " for ".join(percent(figures["event"][x]) for x in ("mean_forecast", "rate"))
        middle = _with_ends(figures, "nll"), _with_ends(judged(figures), "ece")
        return [short(name), f"{figures['n']:,}", first, *middle, group_status(figures)]

    header = ["Group", "Rows", "Forecast for rate" if is_event else "Accuracy", "NLL", ece, ""]
    if after:
        header[2:5] = f"{ece} before", "NLL after", f"{ece} after"
    lines = [line(*x) for x in list(groups.items())[:MOST_ROWS]]
    return [
        Table("Each group, worst first", header, lines),
        *rest_note(MOST_ROWS, len(groups), "groups"),
        f"A group is miscalibrated if its ECE is shown to exceed {TOLERANCE}, or a quarter of a "
        f"rare outcome's rate, allowing for the {len(groups):,} looked at. "
        f"Under {MIN_GROUP_ROWS} rows it is too small to judge. The intervals are at 95%.",
    ]


def group_status(figures: Figures) -> str:
    if figures["too_small"]:
        return "too small"
    return "miscalibrated" if figures["miscalibrated"] else ""


def decision_parts(changes: Figures, is_event: bool) -> list[Part]:
    threshold, before, after = changes["threshold"], changes["before"], changes["after"]
    if is_event:
        title = "who is flagged"
        keys = {"share": "Flagged", "precision": "Precision", "recall": "Recall"}
        old, new = percent(before["recall"]), percent(after["recall"])
        change = f"stays at {old}" if old == new else f"goes from {old} to {new}"
        said = f"At a threshold of {threshold:g}, recall {change}."
    else:
        title = "which predictions are sure"
        keys = {"share": "At least so sure", "precision": "Right"}
        said = (
            f"The share of predictions that are at least {threshold:g} sure is "
            f"{percent(before['share'])} before, and {percent(after['share'])} after."
        )
    rows = [
        [name, f"{threshold:.3g}", *(percent(figures[key]) for key in keys)]
        for name, figures in (("Raw", before), ("Calibrated", after))
    ]
    table = Table(f"Calibrating changes {title}", ["", "Threshold", *keys.values()], rows)
    return [table, f"{said} {_advice(threshold, is_event)}"]


def _advice(threshold: float, is_event: bool) -> str:
    """A calibrated probability needs no tuned threshold: the costs give it."""
    advice = "Once calibrated, choose a threshold from your costs, or give tsmix fit --costs."
    if not 0 < threshold < 1:
        return advice
    if is_event and threshold == 0.5:
        price = "a missed event costs as much as a false alarm"
    elif is_event:
        price = f"a missed event costs {(1 - threshold) / threshold:.3g} times a false alarm"
    else:
        price = f"a wrong answer costs {1 / (1 - threshold):.3g} times an abstention"
    return f"{advice} This one is right if {price}."


def _with_ends(figures: Figures, key: str, digits: int = 3) -> str:
    value, ends = figure(figures[key], digits), figures.get("intervals", {}).get(key)
    return f"{value} ({figure(ends[0], digits)}-{figure(ends[1], digits)})" if ends else value


def rest_note(most: int, count: int, things: str) -> list[Part]:
    if count <= most:
        return []
    return [f"These are {most} of {count:,} {things}; the JSON has them all."]

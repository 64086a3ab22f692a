"""The tables that several commands share: an event, the labels, the groups and a threshold."""

from collections.abc import Mapping

from tsmix._src.audit.audit import Scope
from tsmix._src.audit.figures import TOLERANCE, Figures
from tsmix._src.audit.groups import MIN_ROWS, judged
from tsmix._src.audit.words import percent
from tsmix._src.console.tables import Part, Table
from tsmix._src.metrics.table import METRICS
from tsmix._src.report.output import figure, mode_name

MOST_ROWS = 40


def before_and_after(title: str, before: Figures, after: Figures, scope: Scope) -> list[Part]:
    keys, models = ("accuracy", "nll", "brier", "ece"), {"Before": before, "After": after}
    rows = [[name, *(figure(figures[key]) for key in keys)] for name, figures in models.items()]
    *labels, ece = (METRICS[key].label for key in keys)
    ece += f", {mode_name(before, scope.mode)}, {scope.num_bins} bins"
    report: list[Part] = [Table(title, ("", *labels, ece), rows)]
    if "event" in before:
        report += event_parts(before["event"]["class"], models)
    return report + (label_parts(before, after) if "labels" in before else [])


def event_parts(name: str, models: Mapping[str, Figures]) -> list[Part]:
    rows = [
        [title, figure(x["mean_forecast"]), _with_ends(x, "rate", 4), _with_ends(x, "ece", 4)]
        for title, x in ((title, figures["event"]) for title, figures in models.items())
    ]
    header = "", "Mean forecast", "Rate", "Positive-class ECE"
    return [Table(f"The event: class {short(name)}", header, rows)]


def label_parts(before: Figures, after: Figures | None = None) -> list[Part]:
    labels = sorted(before["labels"].items(), key=lambda item: -item[1]["ece"])
    rows = [
        [
            short(name),
            *(percent(x["event"][key]) for key in ("rate", "mean_forecast")),
            figure(x["nll"]),
            _with_ends(x, "ece"),
            *(
                [figure(after["labels"][name]["nll"]), figure(after["labels"][name]["ece"], 3)]
                if after
                else []
            ),
        ]
        for name, x in labels[:MOST_ROWS]
    ]
    header = ["Label", "Rate", "Forecast", "NLL", "ECE", *["NLL after", "ECE after"] * bool(after)]
    return [Table("Each label, worst first", header, rows), *_rest(len(labels), "labels")]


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
    return [
        Table(
            "Each group, worst first", header, [line(*x) for x in list(groups.items())[:MOST_ROWS]]
        ),
        *_rest(len(groups), "groups"),
        f"A group is miscalibrated if its ECE is shown to exceed {TOLERANCE}, or a quarter of a "
        f"rare outcome's rate, allowing for the {len(groups):,} looked at. Under {MIN_ROWS} rows "
        "it is too small to judge. The intervals are at 95%.",
    ]


def group_status(figures: Figures) -> str:
    return "too small" if figures["too_small"] else "miscalibrated" * figures["miscalibrated"]


def decision_parts(changes: Figures, is_event: bool) -> list[Part]:
    threshold, same = changes["threshold"], changes["same_share"]
    before, after = changes["before"], changes["after"]
    cases = [("Raw", threshold, before), ("Calibrated", threshold, after)]
    if is_event:
        title, keys = (
            "who is flagged",
            {"share": "Flagged", "precision": "Precision", "recall": "Recall"},
        )
        old, new = percent(before["recall"]), percent(after["recall"])
        said = f"At a threshold of {threshold:g}, recall " + (
            f"stays at {old}." if old == new else f"goes from {old} to {new}."
        )
    else:
        title, keys = (
            "which predictions are sure",
            {"share": "At least so sure", "precision": "Right"},
        )
        said = (
            f"The share of predictions that are at least {threshold:g} sure is "
            f"{percent(before['share'])} before, and {percent(after['share'])} after."
        )
    if same is not None and percent(before["share"]) != percent(after["share"]):
        cases.append(("Calibrated", same["threshold"], same))
        said += f" To take as many as before, move the threshold to {same['threshold']:.3g}."
    rows = [[name, f"{at:.3g}", *(percent(x[key]) for key in keys)] for name, at, x in cases]
    return [Table(f"Calibrating changes {title}", ["", "Threshold", *keys.values()], rows), said]


def short(name: str) -> str:
    """Long names often differ only at their ends."""
    return name if len(name) <= 40 else f"{name[:20]}...{name[-17:]}"


def _with_ends(figures: Figures, key: str, digits: int = 3) -> str:
    ends = "-".join(figure(x, digits) for x in figures.get("intervals", {}).get(key, ()))
    return figure(figures[key], digits) + f" ({ends})" * bool(ends)


def _rest(count: int, things: str) -> list[Part]:
    return [f"These are {MOST_ROWS} of {count:,} {things}; the JSON has them all."] * (
        count > MOST_ROWS
    )

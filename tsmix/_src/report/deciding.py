"""What is said of decisions: what a fit's rules buy, and what a diagnosed model is good for."""

from collections.abc import Mapping

from tsmix._src.console.tables import Part, Table
from tsmix._src.decisions.abstention import CONFIDENCE
from tsmix._src.metrics.figures import Figures
from tsmix._src.report.words import figure, percent, short

_MOST_CLASSES, _MOST_ACTIONS = 12, 6
_SHARES_SHOWN = 0.5, 0.8, 0.9, 1.0


def rule_parts(found: Figures, event: str | None, multilabel: bool) -> list[Part]:
    """For the `rules` of `try_calibrator`."""
    report: list[Part] = [f"What the rules buy, on {found['held_out_rows']:,} held-out rows:"]
    if found["sets"]:
        report += _sets(found["sets"], multilabel)
    if found["answers"]:
        report.append(_answers(found["answers"]))
    if found["costs"]:
        report.append(_costs(found["costs"], event))
    if found["sets"] or found["answers"]:
        report.append(
            "Those rows set the thresholds, and the others fitted the calibrator. Every promise "
            "assumes that new rows are like these."
        )
    return report


def _sets(sets: Figures, multilabel: bool) -> list[Part]:
    kind = "label" if multilabel else "class"
    held = "of the labels that apply" if multilabel else "of the true classes"
    within = f", within each {kind}" if sets["per_class"] else ""
    empty = "no label is likely enough"
    if not multilabel:
        empty = "no class is likely enough. It counts as a miss, so treat that row as unknown"
    return [
        f"Sets hold at least {100 * sets['level']:g}% {held} on average{within}. Their mean size "
        f"is {sets['mean_size']:.2f}. The worst {kind}, {short(sets['worst_class'])}, is covered "
        f"in {percent(sets['worst_coverage'])} of its {sets['worst_rows']:,} rows.",
        f"{percent(sets['empty'])} of the sets are empty. An empty set means that {empty}.",
    ]


def _answers(answers: Figures) -> str:
    return (
        f"With {CONFIDENCE:.0%} confidence, at most {100 * answers['max_error']:g}% of the answers "
        f"are wrong. It abstains under a confidence of {answers['min_confidence']:.4g}. "
        f"That answers {percent(answers['share'])} of the rows, and "
        f"{percent(answers['error'])} of those wrongly."
    )


def _costs(costs: Figures, event: str | None) -> str:
    commonest = sorted(costs["shares"].items(), key=lambda item: -item[1])[:_MOST_ACTIONS]
    shares = ", ".join(f"'{short(name)}' in {percent(share)}" for name, share in commonest if share)
    said = (
        f"The cost a row goes from {costs['before']:.4g} with the raw probabilities to "
        f"{costs['after']:.4g}. The action is {shares}."
    )
    if "thresholds" not in costs or event is None:
        return said
    names, starts = list(costs["thresholds"]), list(costs["thresholds"].values())
    if len(names) == 1:
        return f"{said} At these costs, '{short(names[0])}' is best at any probability."
    steps = [
        f"'{short(name)}' up to {end:.4g}" for name, end in zip(names, starts[1:], strict=False)
    ]
    return (
        f"{said} The threshold is on the calibrated probability of class {short(event)}: "
        f"{', '.join(steps)}, and '{short(names[-1])}' above that."
    )


def use_parts(uses: Mapping[str, Figures], is_binary: bool) -> list[Part]:
    columns = [_use_cells(figures, is_binary) for figures in uses.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return [
        Table("Abstaining, and sets of classes", ["", *map(str.capitalize, uses)], rows),
        "To answer only the surest rows with a promise, give tsmix fit --max-error. For sets, "
        "give it --coverage.",
    ]


def _use_cells(figures: Figures, is_binary: bool) -> dict[str, str]:
    curve = figures["risk_coverage"]
    errors = dict(zip(curve["answered"], curve["error"], strict=True))
    cells = {f"Wrong, of the surest {x:.0%}": percent(errors[x]) for x in _SHARES_SHOWN}
    for coverage, size in figures["set_sizes"].items():
        cells[f"Mean size of a {float(coverage):.0%} set"] = figure(size, 2)
    if "auc" in figures:
        whose = "" if is_binary else "The event's "
        cells[f"{whose}AUC"] = figure(figures["auc"])
        cells[f"{whose}average precision".capitalize()] = figure(figures["average_precision"])
    return cells


def class_parts(classes: Mapping[str, Figures], is_calibrated: bool) -> list[Part]:
    keys = "rate", "mean_forecast", "recall", "precision"
    worst = sorted(classes, key=lambda name: classes[name]["recall"])[:_MOST_CLASSES]
    rows = [[short(name), *(percent(classes[name][key]) for key in keys)] for name in worst]
    title = f"Each class{' after calibration' if is_calibrated else ''}, the lowest recall first"
    report: list[Part] = [Table(title, ("Class", "Rate", "Forecast", "Recall", "Precision"), rows)]
    if len(worst) < len(classes):
        report.append(f"These are {len(worst)} of {len(classes):,} classes; the JSON has them all.")
    return report

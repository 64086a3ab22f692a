"""`monitor`, and what it says."""

from collections.abc import Mapping, Sequence
from typing import Any

from tsmix._src.analysis.monitor import find_shift
from tsmix._src.calibrators.calibrator import Calibrator, gathered_for
from tsmix._src.calibrators.rates import summary_of
from tsmix._src.console.tables import Part, Table
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.predictions import Scores
from tsmix._src.metrics.figures import Figures
from tsmix._src.report.words import listing, percent, short

BLIND_SPOT = (
    "Without labels, no method can see a change in the truth behind unchanged scores. Label a few "
    "new rows now and then."
)
_OUTCOMES = {
    "accuracy": "Accuracy",
    "answered": "Answered",
    "error": "Wrong answers",
    "coverage": "Coverage",
    "cost": "Cost a row",
}
_MOST_CLASSES = 12


def monitor(
    calibrator: Calibrator,
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    classes: Sequence[object] | None = None,
    features: Any = None,
    groups: Any = None,
    by: Any = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    cases: Any = None,
) -> dict[str, Any]:
    """Says whether new rows still look like a calibrator's fitting rows. It needs no labels.

    This is `tsmix monitor --json`. It runs on the host, and of many rows takes an ample sample.

    Args:
      calibrator: From `fit_calibrator`, `load_calibrator` or `adapt`.
      logits, classes, features, groups: The raw model's, of new rows, as for `apply_calibrator`.
      labels: If some rows have them; the others have -1, or a soft label of zeros.
      by: Each row's period, such as its month. `groups` will do, unless the calibrator has its own.
      mask, weights, cases: As for `fit_calibrator`.

    Returns:
      The `verdict`: `"unchanged"`, `"rates_moved"` or `"scores_moved"`; and `summary`, in words.
      `rates`, their 95% `intervals` and the `fitted_rates` are by class name. `expected` has the
      `accuracy`, and for the calibrator's rules the share `answered`, their `error`, the `coverage`
      and the `cost`. `actual` has the same on the labelled rows. `groups` maps each period to such
      figures, and the verdict is then the worst. `labels_needed` is for a new fit.

    Raises:
      ValueError: For a bad value, or if the calibrator has no summary of its fitting rows.

    Example:
      >>> import tsmix
      >>> calibrator = tsmix.fit_calibrator([[9.0, 0.0], [0.0, 9.0]] * 500, [0, 1] * 500)
      >>> found = tsmix.monitor(calibrator, [[9.0, 0.0]] * 900 + [[0.0, 9.0]] * 100)
      >>> found["verdict"], round(found["rates"]["1"], 2)
      ('rates_moved', 0.1)
    """
    summary_of(calibrator)
    known = {"labels": labels, "classes": classes, "mask": mask, "weights": weights, "cases": cases}
    if by is None and not (calibrator.inputs and calibrator.inputs.groups):
        by, groups = groups, None
    given = gathered_for(calibrator, logits, features=features, groups=groups, **known)
    found = find_shift(calibrator, given, by)
    found["watched"] = _watched(found, calibrator.positive_class)
    return found | {"summary": _summary(found)}


def monitor_report(found: Figures) -> list[Part]:
    return [f"Verdict: {found['verdict']}. {found['summary']}", *monitor_parts(found)]


def monitor_parts(found: Figures) -> list[Part]:
    report = [*_rates(found), _outcomes(found)]
    if "groups" in found:
        report.append(_periods(found))
    if found["verdict"] == "scores_moved":
        report.append(
            "Where the scores have moved, the rates and the expected figures may be far off."
        )
    return [*report, BLIND_SPOT]


def saving_note(out: str, is_saved: bool) -> str:
    if is_saved:
        return f"Saved a calibrator for the new rates to {out}."
    return f"Nothing was written to {out}, since only moved rates can be adapted to."


def _watched(found: Figures, event: int | None) -> str:
    """The event, or else the class whose rate moved most."""
    if event is not None or len(found["rates"]) == 2:
        return list(found["rates"])[1 if event is None else event]
    periods = [found, *found.get("groups", {}).values()]
    return max(found["rates"], key=lambda x: max(_move(found, period, x) for period in periods))


def _move(found: Figures, period: Figures, name: str) -> float:
    return abs(period["rates"][name] ** 0.5 - found["fitted_rates"][name] ** 0.5)


def _summary(found: Figures) -> str:
    verdict, name = found["verdict"], found["watched"]
    if verdict == "unchanged":
        return "The scores look as they did, or differ too little to matter."
    moved = {x: y for x, y in found.get("groups", {}).items() if y["verdict"] == verdict}
    when = f" in {listing(list(moved))}" if moved else ""
    if verdict == "scores_moved":
        return (
            f"The scores have moved{when}, and other class rates do not explain it. Label about "
            f"{found['labels_needed']:,} new rows, and fit again."
        )
    furthest = max(moved, key=lambda period: _move(found, moved[period], name), default="")
    before, after = found["fitted_rates"][name], moved.get(furthest, found)["rates"][name]
    where = f" in {listing([furthest])}" if len(moved) > 1 else ""
    return (
        f"The class rates have moved{when}. That of class {short(name)} went from "
        f"{percent(before)} to about {percent(after)}{where}. "
        "An adapted calibrator mends that, with no labels."
    )


def _rates(found: Figures) -> list[Part]:
    names, actual = list(found["rates"]), found["actual"]
    shown = names
    if len(names) > _MOST_CLASSES:
        shown = sorted(names, key=lambda name: -_move(found, found, name))[:_MOST_CLASSES]
    rows = []
    for name in shown:
        rows.append([short(name), percent(found["fitted_rates"][name]), _rate(found, name)])
        rows[-1] += [percent(actual["rates"][name])] if actual else []
    header = ["Class", "Calibrated for", "Estimated (95% interval)"]
    header += ["Labelled"] if actual else []
    report: list[Part] = [Table(f"Class rates in {found['n']:,} new rows", header, rows)]
    if len(shown) < len(names):
        report.append(f"These {len(shown)} of {len(names):,} classes moved most; the JSON has all.")
    return report


def _rate(figures: Figures, name: str) -> str:
    low, high = map(percent, figures["intervals"][name])
    return f"{percent(figures['rates'][name])} ({low} to {high})"


def _outcomes(found: Figures) -> Table:
    columns: dict[str, Mapping] = {"Expected": found["expected"]}
    if found["actual"]:
        columns[f"On {found['actual']['n']:,} labelled rows"] = found["actual"]
    rows = [
        [title, *(_outcome(figures, key) for figures in columns.values())]
        for key, title in _OUTCOMES.items()
        if found["expected"][key] is not None
    ]
    return Table("With the calibrator as it is", ["", *columns], rows)


def _outcome(figures: Mapping | None, key: str) -> str:
    if figures is None or figures[key] is None:
        return ""
    return f"{figures[key]:.4g}" if key == "cost" else percent(figures[key])


def _periods(found: Figures) -> Table:
    name, key = found["watched"], "accuracy" if found["expected"]["cost"] is None else "cost"
    header = ["", "Rows", "Verdict", f"Rate of {short(name)}", _OUTCOMES[key]]
    rows = []
    for title, period in found["groups"].items():
        actual, cells = period["actual"], [short(title), f"{period['n']:,}", period["verdict"]]
        rows.append([*cells, _rate(period, name), _outcome(period["expected"], key)])
        if found["actual"]:
            rows[-1] += [percent(actual["rates"][name]) if actual else "", _outcome(actual, key)]
    header += ["Real rate", "Real"] if found["actual"] else []
    return Table("Each period, with the figures to expect", header, rows)

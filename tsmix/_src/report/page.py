"""A diagnosis, or the result of `monitor`, to keep: as text, as JSON, or as one HTML page.

On the page, pictures with users' names are bars of HTML, so that the names stay text.
"""

import base64
import contextlib
import io
import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tsmix import __version__
from tsmix._src.analysis.audit import judged
from tsmix._src.analysis.confusions import Confusion
from tsmix._src.analysis.diagnose import Diagnosis
from tsmix._src.analysis.held_out import BASELINE, RAW, RICHER
from tsmix._src.console.command import printable
from tsmix._src.console.tables import markdown, print_report
from tsmix._src.core.arguments import require_choice
from tsmix._src.core.storage import strict_json, write_text
from tsmix._src.report.diagnosis import candidate_name, diagnosis_facts, diagnosis_report, sections
from tsmix._src.report.monitoring import monitor_parts, monitor_report
from tsmix._src.report.parts import MOST_ROWS, group_status
from tsmix._src.report.words import percent, short

_HEADLINES = {
    "calibrated": "The model is calibrated as it is",
    "temperature_suffices": "Temperature scaling is enough",
    "needs_richer_calibrator": "Temperature scaling is not enough",
    "uninformative": "These predictions are no better than class frequencies",
    "too_few_rows": "There are too few rows to tell",
    "unchanged": "Nothing has moved",
    "rates_moved": "The class rates have moved",
    "scores_moved": "The scores have moved",
}


class _Bar(NamedTuple):
    name: str
    length: float
    mark: float | None
    said: str
    kind: str = ""


def format_report(
    diagnosis: Diagnosis | dict[str, Any], style: Literal["text", "markdown", "json"] = "text"
) -> str:
    """A diagnosis as `tsmix diagnose` prints it.

    Args:
      diagnosis: From `diagnose`, or from `monitor`.
      style: `"text"` or `"markdown"` for the sentences and tables, or `"json"` for one object.

    Returns:
      The text.

    Raises:
      TypeError: If `diagnosis` is something else.

    Example:
      >>> import json, tsmix
      >>> diagnosis = tsmix.diagnose([[2.0, 0.0], [0.0, 1.0]], [0, 0])
      >>> json.loads(tsmix.format_report(diagnosis, "json"))["verdict"]
      'too_few_rows'
    """
    require_choice("style", style, ("text", "markdown", "json"))
    if isinstance(diagnosis, dict) and "rates" in diagnosis:
        report, facts = monitor_report(diagnosis), diagnosis
    else:
        result = _as_diagnosis(diagnosis)
        report = diagnosis_report(result, _python_steps(result))
        facts = (result.before or {}) | diagnosis_facts(result)
    if style == "json":
        return strict_json({"format": 1, **facts})
    if style == "markdown":
        return markdown(report)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print_report(report)
    return text.getvalue()


def save_report(
    path: str | os.PathLike[str],
    diagnosis: Diagnosis | dict[str, Any],
    *,
    title: str = "a model",
    steps: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Writes a diagnosis as one HTML page, as `tsmix diagnose --html` does.

    Args:
      path: The file to write. It is replaced atomically.
      diagnosis: From `diagnose`, or from `monitor`.
      title: What the page calls the model.
      steps: The lines that fit and apply the recommended calibrator; by default, Python's.
      notes: Paragraphs for the end of the page.

    Raises:
      TypeError: If `diagnosis` is something else.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> diagnosis = tsmix.diagnose([[2.0, 0.0], [0.0, 1.0]], [0, 0])
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     path = pathlib.Path(folder, "report.html")
      ...     tsmix.save_report(path, diagnosis)
      ...     "too few rows" in path.read_text("utf-8")
      True
    """
    import jinja2  # as matplotlib, it is slow to import

    if isinstance(diagnosis, dict) and "rates" in diagnosis:
        fields = _monitor_page(diagnosis, notes)
    else:
        fields = _diagnosis_page(_as_diagnosis(diagnosis), steps, notes)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    fields |= {"title": title, "headline": _HEADLINES[fields["verdict"]], "version": __version__}
    write_text(path, templates.get_template("page.html").render(fields))


def _as_diagnosis(diagnosis: Any) -> Diagnosis:
    if not isinstance(diagnosis, Diagnosis):
        raise TypeError(f"diagnosis must come from diagnose, not be a {type(diagnosis).__name__}")
    return diagnosis


def _diagnosis_page(result: Diagnosis, steps: Sequence[str] | None, notes: Sequence[str]) -> dict:
    steps, parts = _python_steps(result) if steps is None else steps, []
    pictures_after = {"event": _event, "uses": _risk_coverage, "groups": _groups}
    pictures_after["decisions" if result.decisions else "candidates"] = _reliability
    for name, section in sections(result, steps, notes).items():
        parts += _overlaps(result) if name == "mistakes" else []
        parts += section
        parts += pictures_after[name](result) if name in pictures_after else []
    return {
        "summary": result.summary,
        "verdict": result.verdict,
        "reason": result.reason,
        "parts": parts,
    }


def _monitor_page(found: dict[str, Any], notes: Sequence[str]) -> dict:
    from tsmix._src.report import plots

    name, periods = found["watched"], found.get("groups") or {"All rows": found}
    named = {printable(short(title)): period for title, period in periods.items()}
    figure = plots.rates_figure(named, name, found["fitted_rates"][name])
    picture = {"images": {f"The rate of class {short(name)}": _as_source(figure)}, "wide": True}
    return {
        "summary": f"{found['n']:,} new rows, against the calibrator's own",
        "verdict": found["verdict"],
        "reason": found["summary"],
        "parts": [picture, *monitor_parts(found), *notes],
    }


def _python_steps(diagnosis: Diagnosis) -> list[str]:
    several = ", multilabel=True" if "labels" in (diagnosis.before or {}) else ""
    return [
        f'calibrator = tsmix.fit_calibrator(logits, labels, method="{diagnosis.method}"{several})',
        "calibrated = tsmix.apply_calibrator(calibrator, new_logits)",
    ]


def _reliability(result: Diagnosis) -> list[Any]:
    from tsmix._src.report import plots

    richer = min(
        (x for x in RICHER if x in result.candidates), key=lambda x: result.candidates[x].nll
    )
    images = {}
    for name in RAW, BASELINE, next((x for x in RICHER if x == result.method), richer):
        title = candidate_name(name) + (" (recommended)" if name == result.method else "")
        figure = plots.reliability_figure(result.candidates[name].bins, result.mode)
        images[title] = _as_source(figure)
    return [{"heading": "Confidence and reliability"}, {"images": images}]


def _risk_coverage(result: Diagnosis) -> list[Any]:
    from tsmix._src.report import plots

    curves = {name.capitalize(): x["risk_coverage"] for name, x in (result.uses or {}).items()}
    return [{"images": {"Risk and coverage": _as_source(plots.risk_coverage_figure(curves))}}]


def _event(result: Diagnosis) -> list[Any]:
    from tsmix._src.report import plots

    models = {RAW: result.before} | ({result.method: result.after} if result.method else {})
    bins = {name: figures["event"]["bins"] for name, figures in models.items() if figures}
    span = plots.span_of([x for part in bins.values() for x in part])
    images = {candidate_name(x): _as_source(plots.event_figure(bins[x], span)) for x in bins}
    return [
        {"images": images},
        "Each dot is an equal share of the rows, on log-odds axes. Below the dashed line, the "
        "event is rarer than forecast. At a triangle it never or always happened.",
    ]


def _overlaps(result: Diagnosis) -> list[Any]:
    pairs = result.overlap_confusions
    if not pairs:
        return []
    scale = max(x.observed for pair in pairs for x in pair)

    def bar(x: Confusion) -> _Bar:
        name = f"{short(result.classes[x.predicted])} → {short(result.classes[x.actual])}"
        said = f"{percent(x.observed)}, not {percent(x.forecast)}"
        return _Bar(name, x.observed / scale, x.forecast / scale, said)

    note = (
        "Of the rows predicted as the first class, the bar is the share that belong to the second. "
        "The black mark is what one temperature forecasts."
    )
    if len(pairs) < len(result.overlaps):
        note = f"These are the clearest {len(pairs)} of {len(result.overlaps):,} pairs. {note}"
    return [
        {"heading": "Classes that overlap"},
        *({"bars": list(map(bar, x))} for x in pairs),
        note,
    ]


def _groups(result: Diagnosis) -> list[Any]:
    assert result.before is not None
    before, shown = result.before["groups"], (result.after or result.before)["groups"]
    names = [name for name, x in shown.items() if not x["too_small"]][:MOST_ROWS]
    if not names:
        return []
    errors = {x: (judged(shown[x])["ece"], judged(before[x])["ece"]) for x in names}
    scale = max(map(max, errors.values())) or 1
    bars = [
        _Bar(
            short(x),
            now / scale,
            old / scale if result.after else None,
            f"{now:.3f}",
            group_status(shown[x]),
        )
        for x, (now, old) in errors.items()
    ]
    marks = " after calibration, and the black mark its ECE before" if result.after else ""
    return [{"bars": bars}, f"A bar is a group's ECE{marks}. Red groups are miscalibrated."]


def _as_source(figure: Any) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of a period's name that the font lacks
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"

"""The page's pictures. Those with users' names are bars of HTML, so that the names stay text."""

import base64
import io
from collections.abc import Iterable

from matplotlib.figure import Figure

from tsmix._src.audit.groups import judged
from tsmix._src.audit.words import percent
from tsmix._src.console.tables import html_text
from tsmix._src.diagnosis.confusions import Confusion
from tsmix._src.diagnosis.held_out import BASELINE, RAW, RICHER
from tsmix._src.diagnosis.result import Diagnosis
from tsmix._src.plots.diagrams import confidence_histogram, reliability_diagram
from tsmix._src.plots.event import draw_event, span_of
from tsmix._src.report.diagnosis import candidate_name
from tsmix._src.report.parts import MOST_ROWS, group_status, short


def reliability(result: Diagnosis) -> str:
    richer = min(
        (x for x in RICHER if x in result.candidates), key=lambda x: result.candidates[x].nll
    )
    panels = {}
    for name in RAW, BASELINE, next((x for x in RICHER if x == result.method), richer):
        figure = Figure(figsize=(3.4, 4.8), layout="constrained")
        above, below = figure.subplots(2, height_ratios=(2, 3))
        bins = result.candidates[name].bins
        confidence_histogram(bins, ax=above, mode=result.mode)  # type: ignore[arg-type]
        reliability_diagram(bins, ax=below, mode=result.mode)  # type: ignore[arg-type]
        if result.mode == "positive_class":
            above.set_xlabel("Forecast")
            below.set(xlabel="Forecast", ylabel="Observed (95% interval)")
        panels[candidate_name(name) + " (recommended)" * (name == result.method)] = figure
    return "<h2>Confidence and reliability</h2>" + _panels(panels)


def event(result: Diagnosis) -> str:
    models = {RAW: result.before} | ({result.method: result.after} if result.method else {})
    bins = {name: figures["event"]["bins"] for name, figures in models.items() if figures}
    span, panels = span_of([x for part in bins.values() for x in part]), {}
    for name, part in bins.items():
        panels[candidate_name(name)] = figure = Figure(figsize=(4, 3.8), layout="constrained")
        draw_event(part, figure.subplots(), span)
    return _panels(panels) + (
        "<p>Each dot is an equal share of the rows, on log-odds axes. Below the dashed line, the "
        "event is rarer than forecast. At a triangle it never or always happened.</p>"
    )


def overlaps(result: Diagnosis) -> str:
    pairs = result.overlap_confusions
    if not pairs:
        return ""
    scale = max(x.observed for pair in pairs for x in pair)

    def line(x: Confusion) -> str:
        name = f"{short(result.classes[x.predicted])} → {short(result.classes[x.actual])}"
        said = f"{percent(x.observed)}, not {percent(x.forecast)}"
        return _bar(name, x.observed / scale, x.forecast / scale, said)

    shown = f"These are the clearest {len(pairs)} of {len(result.overlaps):,} pairs. "
    return (
        "<h2>Classes that overlap</h2>"
        + "".join(_bars(map(line, pair)) for pair in pairs)
        + f"<p>{shown * (len(pairs) < len(result.overlaps))}Of the rows predicted as the first "
        "class, the bar is the share that belong to the second. The black mark is what one "
        "temperature forecasts.</p>"
    )


def groups(result: Diagnosis) -> str:
    assert result.before is not None
    before, shown = result.before["groups"], (result.after or result.before)["groups"]
    names = [name for name, x in shown.items() if not x["too_small"]][:MOST_ROWS]
    if not names:
        return ""
    errors = {x: (judged(shown[x])["ece"], judged(before[x])["ece"]) for x in names}
    scale = max(map(max, errors.values())) or 1
    lines = (
        _bar(
            short(x),
            now / scale,
            old / scale if result.after else None,
            f"{now:.3f}",
            group_status(shown[x]),
        )
        for x, (now, old) in errors.items()
    )
    marks = " after calibration, and the black mark its ECE before" * bool(result.after)
    return _bars(lines) + f"<p>A bar is a group's ECE{marks}. Red groups are miscalibrated.</p>"


def _bars(lines: Iterable[str]) -> str:
    return f'<div class="bars">{"".join(lines)}</div>\n'


def _bar(name: str, length: float, mark: float | None, said: str, kind: str = "") -> str:
    tick = "" if mark is None else f'<b style="left:{mark:.1%}"></b>'
    track = f'<i class="{kind}" style="width:{length:.1%}"></i>{tick}'
    return f"<span>{html_text(name)}</span><div>{track}</div><span>{said}</span>"


def _panels(figures: dict[str, Figure]) -> str:
    def panel(title: str, figure: Figure) -> str:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
        source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        image = f'<img alt="Reliability diagram: {title}" src="{source}">'
        return f"<figure><figcaption>{title}</figcaption>{image}</figure>"

    return f'<div class="panels">{"".join(panel(*x) for x in figures.items())}</div>\n'

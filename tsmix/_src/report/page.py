"""A diagnosis as one HTML page that needs no other file."""

import base64
import html
import io
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from tsmix import __version__
from tsmix._src.console.command import printable
from tsmix._src.console.tables import Report, html_part
from tsmix._src.diagnosis.diagnose import Diagnosis
from tsmix._src.diagnosis.held_out import BASELINE, RAW, RICHER, label
from tsmix._src.plots.colours import BLUE, RED
from tsmix._src.plots.diagrams import confidence_histogram, reliability_diagram

_HEADLINES = {
    "calibrated": "The model is calibrated as it is",
    "temperature_suffices": "Temperature scaling is enough",
    "needs_richer_calibrator": "Temperature scaling is not enough",
    "uninformative": "These predictions are no better than class frequencies",
    "too_few_rows": "There are too few rows to tell",
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Calibration of {title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: white; margin: 0 }}
main {{ max-width: 58rem; margin: auto; padding: 1.5rem 1rem; overflow-wrap: anywhere }}
header {{ border-left: 5px solid #2166ac; background: #f1f5fa; padding: .1rem 1.2rem }}
h1 {{ font-size: 1.6rem; margin: 0 }}
h2 {{ font-size: 1.15rem; margin: 2rem 0 .6rem }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ padding: .3rem .6rem; text-align: right; white-space: nowrap }}
tr {{ border-bottom: 1px solid #ddd }}
tr > :first-child {{ text-align: left }}
img {{ max-width: 100% }}
footer {{ color: #555; font-size: .85rem }}
</style>
<main>
<header>
<p>Calibration of {title}</p>
<h1>{headline}</h1>
<p>Verdict: <code>{verdict}</code>. {reason}</p>
</header>
{body}
<footer>Made by tsmix {version}.</footer>
</main>
</html>
"""


def diagnosis_page(title: str, result: Diagnosis, classes: Sequence[str], report: Report) -> str:
    parts = list(map(html_part, report))
    if result.candidates:
        # As SVG text, a class's name is drawn by the browser, in whatever script it is.
        with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            parts.insert(
                2, _image(_diagrams(result), "Confidence and reliability, on held-out rows")
            )
            parts.insert(5, _image(_mistakes(result, classes), "Forecast and observed mistakes"))
    return _PAGE.format(
        title=html.escape(printable(title)),
        headline=_HEADLINES[result.verdict],
        verdict=result.verdict,
        reason=html.escape(result.reason),
        body="\n".join(parts),
        version=__version__,
    )


def _diagrams(result: Diagnosis) -> Figure:
    richer = min(set(RICHER) & set(result.candidates), key=lambda x: result.candidates[x].nll)
    names = RAW, BASELINE, next((x for x in RICHER if x == result.method), richer)
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    for name, (above, below) in zip(
        names, figure.subplots(2, 3, height_ratios=(2, 3)).T, strict=True
    ):
        found = result.candidates[name]
        confidence_histogram(found.bins, ax=above)
        reliability_diagram(found.bins, ax=below)
        scores = f"NLL {found.nll:.3f}, Brier {found.brier:.3f}, ECE {found.ece:.3f}"
        above.set_title(f"{label(name).capitalize()}\n{scores}", size="medium")
    return figure


def _mistakes(result: Diagnosis, classes: Sequence[str]) -> Figure:
    pairs = result.confusions[::-1]
    figure = Figure(figsize=(10, 1.3 + 0.3 * len(pairs)), layout="constrained")
    ax, rows = figure.subplots(), range(len(pairs))
    ends = [[float(end) + pair.forecast for end in (pair.gap.low, pair.gap.high)] for pair in pairs]
    ax.hlines(rows, *zip(*ends, strict=True), color=BLUE, alpha=0.6)
    ax.plot([pair.observed for pair in pairs], rows, "o", color=BLUE, label="Observed")
    ax.plot([pair.forecast for pair in pairs], rows, "x", color=RED, label="Forecast")
    names = [
        f"{classes[x.predicted][:24]} predicted, {classes[x.actual][:24]} actual" for x in pairs
    ]
    ax.set_yticks(rows, list(map(printable, names)), parse_math=False)
    ax.set(xlabel="Share of the rows predicted as the first class", ylim=(-0.6, len(pairs) - 0.4))
    ax.set_xlim(left=0)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _image(figure: Figure, title: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<h2>{title}</h2>\n<img alt="{title}" src="data:image/svg+xml;base64,{encoded}">'

"""A diagnosis as one HTML page that needs no other file."""

import os
from collections.abc import Sequence

from tsmix import __version__
from tsmix._src.atomic import write_text
from tsmix._src.console.tables import html_part, html_text
from tsmix._src.diagnosis.result import Diagnosis
from tsmix._src.report.diagnosis import HEADLINES, sections

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Calibration of {title}</title>
<style>{style}</style>
<main>
<h1>{summary}</h1>
<header>
<h2>{headline}</h2>
<p>Verdict: <code>{verdict}</code>. {reason}</p>
</header>
{body}
<footer>Calibration of {title}. Made by tsmix {version}.</footer>
</main>
</html>
"""
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: white; margin: 0 }
main { max-width: 58rem; margin: auto; padding: 1.5rem 1rem; overflow-wrap: anywhere }
header { border-left: 5px solid #2166ac; background: #f1f5fa; padding: .1rem 1rem }
h1 { font-size: clamp(1.3rem, 4vw, 1.7rem); line-height: 1.25; margin: 0 0 1.2rem }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem }
header h2 { margin: .8rem 0 0 }
pre { background: #f4f4f4; padding: .5rem .8rem; margin: .4rem 0; white-space: pre-wrap;
  user-select: all }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: right; white-space: nowrap; unicode-bidi: isolate }
tr { border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left; white-space: normal; overflow-wrap: normal }
.marked { background: #e3eefa; font-weight: 600 }
.panels { display: flex; flex-wrap: wrap; justify-content: center; gap: .8rem; margin-top: 1rem }
figure { flex: 1 1 16rem; max-width: 26rem; margin: 0; text-align: center; font-weight: 600 }
img { width: 100% }
.bars { display: grid; grid-template-columns: 30% 1fr 8.5rem; gap: .15rem .7rem;
  align-items: center; margin: .8rem 0; font-size: .9rem; line-height: 1.25 }
.bars > span:nth-child(3n + 1) { text-align: right }
.bars div { position: relative; height: .9rem; background: #f1f1f1 }
.bars i { position: absolute; height: 100%; background: #6fa3d2 }
.bars .miscalibrated { background: #d6604d }
.bars b { position: absolute; top: -.1rem; height: 1.1rem; width: 3px; margin-left: -1px;
  background: black }
footer { color: #555; font-size: .85rem }
@media (max-width: 40rem) {
  table { font-size: .8rem }
  th, td { padding: .3rem }
  .bars { grid-template-columns: 32% 1fr 5.8rem; font-size: .75rem; column-gap: .4rem }
}
"""


def save_report(
    path: str | os.PathLike[str], diagnosis: Diagnosis, *, title: str = "a model"
) -> None:
    """Writes a diagnosis as one HTML page, as `tsmix diagnose --html` does.

    Args:
      path: The file to write. It is replaced atomically.
      diagnosis: From `diagnose`.
      title: What the page calls the model.

    Raises:
      TypeError: If `diagnosis` is something else.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> diagnosis = tsmix.diagnose([[2.0, 0.0], [0.0, 1.0]], [0, 0])
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     tsmix.save_report(path := pathlib.Path(folder, "report.html"), diagnosis)
      ...     "too few rows" in path.read_text("utf-8")
      True
    """
    if not isinstance(diagnosis, Diagnosis):
        raise TypeError(f"diagnosis must come from diagnose, not be a {type(diagnosis).__name__}")
    several = ", multilabel=True" * ("labels" in (diagnosis.before or {}))
    steps = [
        f'calibrator = tsmix.fit_calibrator(logits, labels, method="{diagnosis.method}"{several})',
        "calibrated = tsmix.apply_calibrator(calibrator, new_logits)",
    ]
    write_text(path, diagnosis_page(title, diagnosis, steps))


def diagnosis_page(
    title: str, result: Diagnosis, steps: Sequence[str], notes: Sequence[str] = ()
) -> str:
    from tsmix._src.report import pictures  # matplotlib is slow to import

    before = {"mistakes": pictures.overlaps}
    after = {"event": pictures.event, "groups": pictures.groups}
    body = []
    for name, report in sections(result, steps, notes).items():
        body += [before[name](result)] if name in before else []
        body += map(html_part, report)
        body += [after[name](result)] if name in after else []
        if name == ("decisions" if result.decisions else "candidates"):
            body.append(pictures.reliability(result))
    return _PAGE.format(
        title=html_text(title),
        style=_STYLE,
        summary=html_text(result.summary),
        headline=HEADLINES[result.verdict],
        verdict=result.verdict,
        reason=html_text(result.reason),
        body="\n".join(body),
        version=__version__,
    )

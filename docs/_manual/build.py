"""Finds the manual's files that differ from the results, and rewrites them."""

import functools
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from docs._manual.figures import label_noise_figure, table_2_figure
from docs._manual.scores import DATASETS, FITTED_RUN, LONG_RUN, Results
from docs._manual.tables import tables
from experiments._calibrators_report import comparison_outputs
from experiments._gap import gap_outputs
from experiments._study.folder import read_results
from experiments._study.outputs import DPI
from experiments._study.results import study_outputs
from experiments._theory_report import theory_outputs
from tsmix._src.console.tables import Report, markdown
from tsmix._src.core.storage import replacing, write_text

# What makes the tables and figures of docs/results/NAME, by the "experiment" in its config.
_OUTPUTS = {
    "gaussian": study_outputs,
    "benchmarks": study_outputs,
    "overlap": study_outputs,
    "logit_gap": gap_outputs,
    "theory": theory_outputs,
    "calibrators": comparison_outputs,
}
_NEEDED = (
    *DATASETS,
    FITTED_RUN,
    LONG_RUN,
    "gaussian",
    "gaussian-mlp",
    "cifar10-mlp",
    "cifar10-cutmix",
    "overlap",
    "overlap-crowded",
    "theory",
    "calibrators",
    "calibrators-own-models",
    "calibrators-two-classes",
    "cifar10-features",
)
_PLACE = re.compile(r"(?s)<!-- table: ([\w-]+) -->\n.*?<!-- end -->")
# Pixels change with matplotlib's version, so a figure instead records what it was drawn from.
_DIGEST = "results-sha256"
_COLOURS = 128

Stale = Iterator[tuple[Path, Callable[[], None]]]


def read_all_results(root: Path) -> Results:
    folder = root / "docs" / "results"
    names = {*_NEEDED, *(path.parent.name for path in folder.glob("*/results.json"))}
    return {name: read_results(folder / name) for name in sorted(names)}


def update(root: Path, *, check: bool, redraw: bool) -> None:
    stale = dict(_stale_files(root, redraw=redraw and not check))
    if check and stale:
        raise ValueError(
            f"out of date: {', '.join(map(str, stale))}; run python -m experiments.manual"
        )
    for path, rewrite in stale.items():
        rewrite()
        print(path)


def _stale_files(root: Path, *, redraw: bool) -> Stale:
    """Each file that does not agree with the results, with a function that rewrites it."""
    results = read_all_results(root)
    folder = root / "docs" / "results"
    reports = tables(results)
    texts = {page: _filled(page, reports) for page in (root / "README.md", *root.glob("docs/*.md"))}
    # The digests are of the files as they are stored, so a new default redraws nothing.
    stored = {name: json.loads((folder / name / "results.json").read_bytes()) for name in results}
    figures: dict[Path, tuple[Callable[[], Figure], Any]] = {
        folder / "table-2.png": (lambda: table_2_figure(results), stored["gaussian"]),
        folder / "label-noise.png": (
            lambda: label_noise_figure(results),
            [stored[name] for name in DATASETS],
        ),
    }
    for name, own in results.items():
        outputs = _OUTPUTS[own["config"]["experiment"]](own)
        pictures = "".join(f"\n![{Path(stem).name}]({stem}.png)\n" for stem in outputs.drawings)
        page = f"# Results: {name}\n\n{markdown(outputs.report)}{pictures}"
        texts[folder / name / "table.md"] = page
        for stem, draw in outputs.drawings.items():
            figures[folder / name / f"{stem}.png"] = draw, stored[name]

    strays = sorted(set(folder.rglob("*.png")) - set(figures))
    if strays:
        raise ValueError(f"{strays[0]} does not follow from any results.json; remove it")
    for path, text in texts.items():
        if not path.exists() or path.read_text("utf-8") != text:
            yield path, functools.partial(write_text, path, text)
    for path, (draw, source) in figures.items():
        digest = hashlib.sha256(json.dumps(source, sort_keys=True).encode()).hexdigest()
        if redraw or _saved_digest(path) != digest:
            yield path, functools.partial(_save, path, draw, digest)


def _filled(page: Path, reports: Mapping[str, Report]) -> str:
    def fill(place: re.Match[str]) -> str:
        if place[1] not in reports:
            raise ValueError(f"{page} asks for the table {place[1]!r}; there are {list(reports)}")
        return f"<!-- table: {place[1]} -->\n\n{markdown(reports[place[1]])}\n<!-- end -->"

    text = page.read_text("utf-8")
    # With an end missing, the text up to the next table's end would be replaced.
    if len(_PLACE.findall(text)) != text.count("<!-- table: "):
        raise ValueError(f"{page} has a table's place without its <!-- end -->")
    return _PLACE.sub(fill, text)


def _saved_digest(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return image.info.get(_DIGEST)
    except OSError:
        return None


def _save(path: Path, draw: Callable[[], Figure], digest: str) -> None:
    """With a palette, which takes a third of the room."""
    buffer = io.BytesIO()
    info = PngImagePlugin.PngInfo()
    draw().savefig(buffer, format="png", dpi=DPI)
    info.add_text(_DIGEST, digest)
    path.parent.mkdir(exist_ok=True)
    with Image.open(buffer) as image, replacing(path) as file:
        small = image.convert("RGB").quantize(_COLOURS, Image.Quantize.MAXCOVERAGE)
        small.save(file, format="png", pnginfo=info, optimize=True)

"""Reports on one study or on several, with a column for each setting in which they differ."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments._study import folder, results
from experiments._study.folder import Results
from experiments._study.outputs import Outputs, add_legend_beside, method_colours, new_figure
from experiments._study.protocols import ACE, PROTOCOLS, Row
from experiments._study.summary import REFERENCES, Condition, Line, conditions, lines, method_label
from tsmix._src.console.tables import Part, Table

# What the rows tell already, or what follows from other settings.
_UNSHOWN = {"seeds", "methods", "calibrators", "preset", "experiment", "mu", "noise", "classes"}
_UNSHOWN |= {"overlap", "dataset", "official", "data", "tfds", "available_size", "dim"}
_UNSHOWN |= {"erm_max_epochs", "calibration_size", "test_size"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One folder's rows of one condition."""

    folder: str
    settings: dict[str, str]
    condition: Condition
    rows: list[Row]


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Only `out` is written to. If it is the one study, its results.json is brought up to date."""
    paths = list({path.resolve(): path for path in paths}.values())
    in_place = [path.resolve() for path in paths] == [out.resolve()]
    studies = {str(path): folder.read_results(path) for path in paths}
    for name, study in studies.items():
        if study["config"].get("experiment") not in folder.STUDIES:
            raise ValueError(f"{name} is not from experiments.gaussian, benchmarks or overlap")
    if not in_place and (out / "results.json").exists():
        raise ValueError(f"{out} is a study's own folder; choose another --out")
    with folder.writable(out, wait=True) if in_place else contextlib.nullcontext():
        for path in paths:
            if (path / "runs").exists():  # a results.json that was copied alone is taken as it is
                studies[str(path)] = results.with_diagrams(path, results.gathered(path))
        if len(studies) > 1:
            entries = _entries(studies)
            outputs = _outputs(studies, entries)
            rows = _rows(entries)
        else:
            (study,) = studies.values()
            outputs = results.study_outputs(study)
            rows = study["rows"]
            if in_place:
                folder.write_results(out, study)
        out.mkdir(parents=True, exist_ok=True)
        outputs.write_for_papers(out, rows)
    outputs.show(out, "table.md, tables.tex, rows.csv and the figures, as PNG and PDF,")


def _entries(studies: Mapping[str, Results]) -> list[Entry]:
    values = collections.defaultdict(set)
    for study in studies.values():
        for key, value in study["config"].items():
            if key not in _UNSHOWN:
                values[key].add(_text(value))
    varied = [key for key, texts in values.items() if len(texts) > 1]
    entries = []
    for name, study in studies.items():
        settings = {key: _text(study["config"].get(key, "")) for key in varied}
        for condition in conditions(study["config"]):
            rows = condition.select(study["rows"])
            if rows:
                entries.append(Entry(name, settings, condition, rows))
    if not entries:
        raise ValueError("no run has finished in any of these folders")
    owners = collections.defaultdict(set)
    for entry, line in _lines(entries, "standard"):
        owners[_place(entry), line.method].add(entry.folder)
    if max(map(len, owners.values())) > 1:  # they differ in something else, such as code
        return [dataclasses.replace(x, settings={"folder": x.folder} | x.settings) for x in entries]
    return entries


def _rows(entries: Sequence[Entry]) -> list[Row]:
    """A setting that a row has too, as it has its `epochs`, gets a column of its own."""
    taken = {key for entry in entries for row in entry.rows for key in row}
    rows = []
    for entry in entries:
        settings = {
            f"config.{key}" if key in taken else key: x for key, x in entry.settings.items()
        }
        rows += [{"folder": entry.folder} | settings | row for row in entry.rows]
    return rows


def _outputs(studies: Mapping[str, Results], entries: Sequence[Entry]) -> Outputs:
    tables = [_table(entries, protocol) for protocol in PROTOCOLS]
    report: list[Part] = [table for table in tables if table.rows]
    report.append("Cells are the mean ± standard deviation over seeds. TS is temperature scaling.")
    for name, study in studies.items():
        caption = f"{name}: {results.caption_of(study['config'])}"
        report.append(" ".join([caption, *results.missing_note(study)]))
    return Outputs(report, {"figures/sweep": functools.partial(_draw, entries)})


def _lines(entries: Sequence[Entry], protocol: str) -> Iterator[tuple[Entry, Line]]:
    for entry in entries:
        trained = [row for row in entry.rows if row["method"] not in REFERENCES]
        yield from ((entry, line) for line in lines(trained, protocol))


def _table(entries: Sequence[Entry], protocol: str) -> Table:
    settings = [key.replace("_", " ").capitalize() for key in entries[0].settings]
    header = ["Data", *settings, "Method", "Seeds", "Accuracy", "NLL", "ECE", "ACE"]
    body = []
    for entry, line in _lines(entries, protocol):
        option = method_label(line.method, line.calibrator), str(len(line.rows))
        scores = map(line.cell, ("accuracy", "nll", "ece", ACE[protocol]))
        body.append([entry.condition.label, *entry.settings.values(), *option, *scores])
    if len({entry.condition.label for entry in entries}) > 1:
        return Table(f"The sweep, {protocol} protocol", header, body)
    title = f"{entries[0].condition.label}, {protocol} protocol"
    return Table(title, header[1:], [cells[1:] for cells in body])


def _draw(entries: Sequence[Entry]) -> Figure:
    scaled = [(_place(x), line) for x, line in _lines(entries, "standard") if line.scaled]
    places = list(dict.fromkeys(place for place, _ in scaled))
    colours = method_colours(line.method for _, line in scaled)
    width = 6.5 + 0.07 * max(map(len, places))
    figure = new_figure(width, 1.5 + len(places) * (0.2 + 0.07 * len(colours)))
    ax = figure.subplots()
    handles = {}
    for place, line in scaled:
        nll = line.values("nll")
        offset = (list(colours).index(line.method) + 0.5) / len(colours) - 0.5
        y = places.index(place) + 0.6 * offset
        bar = ax.errorbar(nll.mean(), y, xerr=nll.std(), fmt="o", color=colours[line.method], ms=4)
        handles[method_label(line.method, line.calibrator)] = bar
    ax.set_yticks(range(len(places)), places, parse_math=False)
    ax.set(ylim=(len(places) - 0.5, -0.5), xlabel="Test NLL ± its deviation over seeds")
    add_legend_beside(ax, handles)
    return figure


def _place(entry: Entry) -> str:
    settings = (f"{key.replace('_', ' ')} {x}" for key, x in entry.settings.items())
    return ", ".join([entry.condition.label, *settings])


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " and ".join(value) or "none"
    return str(value)

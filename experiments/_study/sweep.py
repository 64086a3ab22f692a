"""Several studies as one table, with a column for each setting in which they differ."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments._study.colours import method_colours
from experiments._study.conditions import Condition, conditions
from experiments._study.options import DEFAULTS
from experiments._study.outputs import Outputs
from experiments._study.protocols import ACE, PROTOCOLS, Row, calibrator_of
from experiments._study.results import caption_of, missing_note
from experiments._study.summary import REFERENCES, Line, lines, method_label
from tsmix._src.console.tables import Part, Table

# What the rows tell already, or what follows from other settings.
_UNSHOWN = {"seeds", "methods", "calibrators", "preset", "experiment", "mu", "noise", "classes"}
_UNSHOWN |= {"overlap", "dataset", "official", "data", "tfds", "available_size", "dim"}
_UNSHOWN |= {"erm_max_epochs", "calibration_size", "test_size"}
_UNSTATED = DEFAULTS | {"test_labels": "clean"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One folder's rows of one condition."""

    folder: str
    settings: dict[str, Any]
    condition: Condition
    rows: list[Row]


def sweep_entries(studies: Mapping[str, Mapping[str, Any]]) -> list[Entry]:
    configs = {name: _UNSTATED | x["config"] for name, x in studies.items()}
    for config in configs.values():  # only a study with RegMixup has that setting
        if config["regmixup_alpha"] is None:
            del config["regmixup_alpha"]
    names = dict.fromkeys(key for config in configs.values() for key in config)
    varied = [
        key
        for key in names
        if key not in _UNSHOWN and len({_text(x[key]) for x in configs.values() if key in x}) > 1
    ]
    entries = [
        Entry(name, {key: config.get(key, "") for key in varied}, condition, rows)
        for name, config in configs.items()
        for condition in conditions(config)
        if (rows := condition.select(studies[name]["rows"]))
    ]
    if not entries:
        raise ValueError("no run has finished in any of these folders")
    owners = collections.defaultdict(set)
    for entry, line in _lines(entries, "standard"):
        owners[_place(entry), line.method].add(entry.folder)
    if max(map(len, owners.values())) > 1:  # they differ in something else, such as code
        return [dataclasses.replace(x, settings={"folder": x.folder} | x.settings) for x in entries]
    return entries


def sweep_rows(entries: Sequence[Entry]) -> list[Row]:
    """A setting that a row has too, as it has its `epochs`, gets a column of its own."""
    taken = {key for entry in entries for row in entry.rows for key in row}
    return [
        {"folder": entry.folder}
        | {"config." * (key in taken) + key: _cell(x) for key, x in entry.settings.items()}
        | row
        | {"calibrator": calibrator_of(row)}
        for entry in entries
        for row in entry.rows
    ]


def sweep_outputs(studies: Mapping[str, Mapping[str, Any]], entries: Sequence[Entry]) -> Outputs:
    report: list[Part] = [x for protocol in PROTOCOLS if (x := _table(entries, protocol)).rows]
    report.append("Cells are the mean ± standard deviation over seeds. TS is temperature scaling.")
    for name, results in studies.items():
        report.append(
            " ".join([f"{name}: {caption_of(results['config'])}", *missing_note(results)])
        )
    return Outputs(report, {"sweep": functools.partial(_draw, entries)})


def _lines(entries: Sequence[Entry], protocol: str) -> Iterator[tuple[Entry, Line]]:
    for entry in entries:
        trained = [row for row in entry.rows if row["method"] not in REFERENCES]
        yield from ((entry, line) for line in lines(trained, protocol))


def _table(entries: Sequence[Entry], protocol: str) -> Table:
    data = dict.fromkeys(entry.condition.label for entry in entries)
    several, keys = len(data) > 1, ("accuracy", "nll", "ece", ACE[protocol])
    body = [
        [
            *[entry.condition.label] * several,
            *map(_text, entry.settings.values()),
            method_label(line.method, line.calibrator),
            str(len(line.rows)),
            *map(line.cell, keys),
        ]
        for entry, line in _lines(entries, protocol)
    ]
    settings = [key.replace("_", " ").capitalize() for key in entries[0].settings]
    header = [*["Data"] * several, *settings, "Method", "Seeds", "Accuracy", "NLL", "ECE", "ACE"]
    title = f"{'The sweep' if several else next(iter(data))}, {protocol} protocol"
    return Table(title, header, body)


def _draw(entries: Sequence[Entry]) -> Figure:
    scaled = [(_place(x), line) for x, line in _lines(entries, "standard") if line.scaled]
    places = list(dict.fromkeys(place for place, _ in scaled))
    colours = method_colours(line.method for _, line in scaled)
    size = 6.5 + 0.07 * max(map(len, places)), 1.5 + len(places) * (0.2 + 0.07 * len(colours))
    figure = Figure(figsize=size, layout="constrained")
    ax, handles = figure.subplots(), {}
    for place, line in scaled:
        nll = np.array([row["nll"] for row in line.rows], float)
        y = places.index(place) + 0.6 * (
            (list(colours).index(line.method) + 0.5) / len(colours) - 0.5
        )
        bar = ax.errorbar(nll.mean(), y, xerr=nll.std(), fmt="o", color=colours[line.method], ms=4)
        handles[method_label(line.method, line.calibrator)] = bar
    ax.set_yticks(range(len(places)), places, parse_math=False)
    ax.set(ylim=(len(places) - 0.5, -0.5), xlabel="Test NLL ± its deviation over seeds")
    ax.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _place(entry: Entry) -> str:
    settings = (f"{key.replace('_', ' ')} {_text(x)}" for key, x in entry.settings.items())
    return ", ".join([entry.condition.label, *settings])


def _cell(value: Any) -> Any:
    return _text(value) if isinstance(value, list | tuple) else value


def _text(value: Any) -> str:
    return " and ".join(value) or "none" if isinstance(value, list | tuple) else str(value)

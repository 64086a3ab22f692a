"""The table and the figure of the logit gap."""

import functools
import textwrap
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from experiments._study.conditions import percent
from experiments._study.outputs import Outputs
from experiments._study.protocols import Row
from experiments._study.reports import image_caption
from experiments._study.summary import method_label, spread
from tsmix._src.console.tables import Table


def gap_outputs(results: Mapping[str, Any]) -> Outputs:
    config, rows = results["config"], results["rows"]
    length = len(config["radii"])
    curves = [rows[start : start + length] for start in range(0, len(rows), length)]
    title = (
        f"{method_label(config['method'])} at {percent(config['noise'])} label noise, "
        f"{rows[0]['points']} points, {config['samples']} samples each"
    )
    captions = [image_caption(study) for study in config["studies"]]
    figure = functools.partial(_figure, title, curves, captions)
    return Outputs([_table(title, curves), *captions], {"logit-gap": figure})


def _name(curve: list[Row]) -> str:
    return f"{curve[0]['dataset']}, {curve[0]['model']}"


def _table(title: str, curves: list[list[Row]]) -> Table:
    body = [
        [f"{rows[0]['radius']:g}", *(spread(row["gap"], row["gap_std"], 2) for row in rows)]
        for rows in zip(*curves, strict=True)
    ]
    return Table(
        f"Logit gap ± its spread over points: {title}", ["Radius", *map(_name, curves)], body
    )


def _figure(title: str, curves: list[list[Row]], captions: list[str]) -> Figure:
    caption = "\n".join(textwrap.fill(text, 125) for text in captions)
    figure = Figure(figsize=(7, 4 + 0.13 * caption.count("\n")), layout="constrained")
    ax = figure.subplots()
    for curve in curves:
        ax.plot([row["radius"] for row in curve], [row["gap"] for row in curve], "o-", markersize=4)
    ax.set(xlabel="Distance from the training point", ylabel="Mean logit gap", title=title)
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    for text in ax.legend(ax.lines, map(_name, curves), frameon=False).get_texts():
        text.set_parse_math(False)
    figure.supxlabel(caption, size="x-small", parse_math=False)
    return figure

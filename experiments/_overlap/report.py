"""The overlap study's tables and its figure."""

import functools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments._overlap.answer import BASELINE, BAYES, RULE, Choice, answer, choice
from experiments._study.colours import GREY, method_colours
from experiments._study.conditions import conditions, percent
from experiments._study.options import DEFAULTS
from experiments._study.outputs import Outputs
from experiments._study.protocols import INTERPOLATES, Row
from experiments._study.summary import REFERENCES, lines, method_label
from tsmix._src.console.tables import Part, Table

_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.")


def caption(config: Mapping[str, Any]) -> str:
    epochs = f"{config['epochs']} epochs"
    if config.get("until_fit"):
        epochs = f"until ERM fits, at most {epochs}"
    elif config["erm_max_epochs"] > config["epochs"]:
        epochs += f", ERM up to {config['erm_max_epochs']} until it fits"
    shown = {"batch_size", "learning_rate", "alpha", *DEFAULTS} - {"calibrators", "until_fit"}
    rest = ", ".join(f"{key.replace('_', ' ')} {x}" for key, x in config.items() if key in shown)
    return (
        "Pairs of unit Gaussians in {dim} dimensions, with centres of spread {spread:g}; "
        "{train_size:,} training, {calibration_size:,} calibration and {test_size:,} test points. "
        "Model {model}; ".format(**config)
        + f"{epochs}; {rest}; {config['seeds']} seed{'s' * (config['seeds'] > 1)}."
    )


def overlap_outputs(results: Mapping[str, Any]) -> Outputs:
    config, rows = results["config"], results["rows"]
    if not rows:
        return Outputs([], {})
    by_label = {x.label: own for x in conditions(config) if (own := x.select(rows))}
    report: list[Part] = [caption(config)]
    for overlap in config["overlap"]:
        if own := [row for row in rows if row["overlap"] == overlap]:
            report.append(_nll_table(overlap, own))
    erm = [row["train_accuracy"] for row in rows if row["method"] == "erm"]
    if min(erm, default=1) < INTERPOLATES:
        report.append(
            f"Some ERM runs fit under {percent(INTERPOLATES)} of their training labels (as few as "
            f"{min(erm):.1%}). The theorem is about models that fit them; raise --epochs."
        )
    if choices := choices_of(results):
        report += [choices_table(choices), RULE]
    if 0 < len(choices) < len(by_label):
        report.append("The other settings lack finished runs.")
    figures = {"retrain-or-recalibrate": functools.partial(_draw, config, rows)}
    return Outputs([*report, *answer(choices)], figures)


def choices_of(results: Mapping[str, Any]) -> dict[str, Choice]:
    found = {x.label: choice(x.select(results["rows"])) for x in conditions(results["config"])}
    return {label: x for label, x in found.items() if x is not None}


def _nll_table(overlap: float, rows: Sequence[Row]) -> Table:
    classes = sorted({row["k"] for row in rows})
    cells = {
        (k, line.method, line.calibrator): line.cell("nll")
        + f" (n={len(line.rows)})" * (len(line.rows) < line.expected_seeds)
        for k in classes
        for line in lines([row for row in rows if row["k"] == k], "standard")
    }
    body = [
        [method_label(*option), *(cells.get((k, *option), "") for k in classes)]
        for line in lines(rows, "standard")
        if (option := (line.method, line.calibrator))[0] != "uniform"
    ]
    title = f"Test NLL at overlap {overlap:g}; mean ± standard deviation over seeds"
    return Table(title, ["Method", *(f"k = {k}" for k in classes)], body)


def choices_table(choices: Mapping[str, Choice]) -> Table:
    body = [
        [
            label,
            *(f"{x.nll[y].mean():.3f}" for y in (BAYES, BASELINE, x.recalibrated, x.retrained)),
            method_label(x.retrained[0]),
            f"{x.nll[x.both].mean():.3f}",
            x.verdict,
        ]
        for label, x in choices.items()
    ]
    header = "", "Bayes", "ERM + TS", "Recalibrated", "Retrained", "by", "Both", "Answer"
    return Table("Retrain or recalibrate? Mean test NLL", header, body)


def _draw(config: Mapping[str, Any], rows: Sequence[Row]) -> Figure:
    overlaps = sorted({row["overlap"] for row in rows})
    width = 2.2 + 3.9 * len(overlaps)
    figure = Figure(figsize=(width, 4.6), layout="constrained")
    panels = figure.subplots(1, len(overlaps), sharey=True, squeeze=False)[0]
    trained = [row for row in rows if row["method"] not in REFERENCES and row["scaled"]]
    colours = method_colours([line.method for line in lines(trained, "standard")])
    calibrators = dict.fromkeys(line.calibrator for line in lines(trained, "standard"))
    dashes = {name: _DASHES[min(i, len(_DASHES) - 1)] for i, name in enumerate(calibrators)}
    for ax, overlap in zip(panels, overlaps, strict=True):
        for line in lines([row for row in trained if row["overlap"] == overlap], "standard"):
            classes = sorted({row["k"] for row in line.rows})
            kl = [np.array([x["kl"] for x in line.rows if x["k"] == k], float) for k in classes]
            colour = colours[line.method]
            style = f"o{dashes[line.calibrator]}"
            ax.plot(classes, [x.mean() for x in kl], style, color=colour, markersize=3.5)
            ax.vlines(classes, [x.min() for x in kl], [x.max() for x in kl], color=colour, lw=0.8)
        ax.set(title=f"Overlap {overlap:g}", xscale="log", xlabel="Classes, k")
        ax.set_xticks(config["classes"], list(map(str, config["classes"])))
        ax.minorticks_off()
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("NLL above the true posterior's (KL), nats")
    handles = [Line2D([], [], color=x) for x in colours.values()]
    handles += [Line2D([], [], color=GREY, linestyle=x) for x in dashes.values()]
    labels = [*map(method_label, colours), *(f"with {name}" for name in dashes)]
    panels[-1].legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    note = f"{caption(config)} Bars span the seeds."
    figure.supxlabel(textwrap.fill(note, int(14 * width)), size="small")
    return figure

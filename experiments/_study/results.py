"""Gathers a study's finished runs into results.json, and draws its diagrams and curves."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import tsmix
from experiments._study import folder, published, retrain_or_recalibrate as overlap
from experiments._study.folder import Results
from experiments._study.outputs import Outputs, add_legend_beside, method_colours, new_figure
from experiments._study.protocols import PROTOCOLS, Row, calibration_mode
from experiments._study.settings import Config
from experiments._study.summary import REFERENCES, conditions, lines, method_label, select
from tsmix import plot

_COPIED = ("method", "seed", "protocol", "scaled", "calibrator", "nll", "ece")
_BINS = ("edges", "count", "confidence", "accuracy")
_PANELS = {
    "loss": "Training loss (each method's own)",
    "train_accuracy": "Training accuracy",
    "held_out_accuracy": "Held-out accuracy",
    "held_out_nll": "Held-out NLL, unscaled",
}


def collect(out: Path) -> None:
    with folder.writable(out, wait=True):
        folder.write_results(out, gathered(out))


def publish(out: Path) -> None:
    """Under the folder's lock, so that the last shard to end has the last word."""
    with folder.writable(out, wait=True):
        outputs = study_outputs(folder.write_results(out, with_diagrams(out, gathered(out))))
        outputs.write(out)
    outputs.show(out, "Results, tables, figures and predictions")


def gathered(out: Path) -> Results:
    """The folder's results, with the rows and curves of every run that has finished by now."""
    saved = folder.read_results(out)
    config = saved["config"]
    made_in = saved.get("environment") or folder.environment()
    rows: list[Row] = []
    curves: list[Row] = []
    for condition, seed in itertools.product(conditions(config), range(config["seeds"])):
        references: list[Row] = []
        for method in config["methods"]:
            record = folder.read_run(folder.run_path(out, condition.name, method, seed))
            if record:
                rows += record["rows"]
                references = references or record["references"]
                made_in = record["environment"]
            if record.get("curve"):
                columns = {key: [x[key] for x in record["curve"]] for key in record["curve"][0]}
                curves.append(condition.keys | {"method": method, "seed": seed} | columns)
        rows += references
    if len(rows) < len(saved["rows"]) and not (out / "runs").exists():
        raise ValueError(f"{out} has results.json but not its runs/ folder; nothing was changed")
    return saved | {"rows": rows, "curves": curves, "environment": made_in}


def with_diagrams(out: Path, results: Results) -> Results:
    """As in the paper, ERM is drawn with its temperature and the others without. One seed."""
    if results["config"]["experiment"] == "overlap":
        return results
    diagrams = []
    for condition, protocol in itertools.product(conditions(results["config"]), PROTOCOLS):
        rows = condition.select(results["rows"])
        seed = min((row["seed"] for row in rows), default=0)
        for line in lines(select(rows, seed=seed), protocol):
            drawn = "temperature" if line.method == "erm" else "none"
            if line.calibrator == drawn and line.method not in REFERENCES:
                run = folder.run_path(out, condition.name, line.method, seed)
                diagrams.append(condition.keys | _diagram(run, line.rows[0]))
    return results | {"diagrams": diagrams}


def _diagram(run: Path, row: Row) -> Row:
    _, (logits, labels) = folder.read_predictions(run, row["protocol"])
    mode = calibration_mode(row["protocol"], logits.shape[-1])
    bins = tsmix.reliability_bins(logits / row["temperature"], labels, mode=mode)
    arrays = {name: np.asarray(getattr(bins, name), float).round(6).tolist() for name in _BINS}
    return {key: row[key] for key in _COPIED} | {"mode": mode} | arrays


def study_outputs(results: Results) -> Outputs:
    config, rows = results["config"], results["rows"]
    if not rows:
        return Outputs(missing_note(results), {})
    caption = caption_of(config)
    figures, curves = {}, {}
    for condition in conditions(config):
        for protocol in PROTOCOLS:
            drawn = select(results.get("diagrams", []), protocol=protocol, **condition.keys)
            if drawn:
                draw = functools.partial(_draw_diagrams, drawn, condition.label, caption)
                figures[f"figures/{condition.name}-{protocol}"] = draw
        drawn = condition.select(results.get("curves", []))
        if drawn:
            draw = functools.partial(_draw_curves, drawn, condition.label, caption)
            curves[f"curves/{condition.name}"] = draw
    if config["experiment"] == "overlap":
        report = overlap.report(config, rows)
        figures["figures/retrain-or-recalibrate"] = functools.partial(overlap.draw, config, rows)
    else:
        report = published.report(config, rows)
    return Outputs([*report, *missing_note(results)], figures | curves)


def caption_of(config: Config) -> str:
    return (
        overlap.caption(config) if config["experiment"] == "overlap" else published.caption(config)
    )


def missing_note(results: Results) -> list[str]:
    config = results["config"]
    missing = []
    for condition in conditions(config):
        finished = {(row["seed"], row["method"]) for row in condition.select(results["rows"])}
        for seed, method in itertools.product(range(config["seeds"]), config["methods"]):
            if (seed, method) not in finished:
                missing.append(folder.run_name(condition.name, method, seed))
    return [f"Runs not finished ({len(missing)}): {', '.join(missing)}."] if missing else []


def _draw_diagrams(diagrams: Sequence[Row], title: str, caption: str) -> Figure:
    """Confidence histograms above reliability diagrams, a column per method."""
    title += f", {diagrams[0]['protocol']} protocol, seed {diagrams[0]['seed']}"
    figure = new_figure(max(5.0, 3.1 * len(diagrams)), 5.8, title=title, caption=caption)
    grid = figure.subplots(2, len(diagrams), squeeze=False, height_ratios=(2, 3))
    for row, (above, below) in zip(diagrams, grid.T, strict=True):
        arrays: Row = {name: np.array(row[name], float) for name in _BINS}  # null becomes NaN
        bins = tsmix.ReliabilityBins(**arrays)
        plot.confidence_histogram(bins, ax=above, mode=row["mode"])
        plot.reliability_diagram(bins, ax=below, mode=row["mode"])
        name = method_label(row["method"], row["calibrator"])
        above.set_title(f"{name}\nNLL {row['nll']:.3f}, ECE {row['ece']:.3f}", size="medium")
    return figure


def _draw_curves(curves: Sequence[Row], title: str, caption: str) -> Figure:
    """A colour for each method, and a line for each seed."""
    figure = new_figure(11, 3.7, title=title, caption=caption)
    colours = method_colours(curve["method"] for curve in curves)
    for ax, (key, name) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for curve in curves:
            style = "o" if len(curve["epoch"]) == 1 else "-"
            ax.plot(curve["epoch"], curve[key], style, color=colours[curve["method"]], lw=1.1)
        ax.set_title(name, size="medium")
        ax.set_xlabel("Epoch")
        ax.locator_params("x", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    add_legend_beside(ax, {method_label(x): Line2D([], [], color=colours[x]) for x in colours})
    return figure

"""Confidence histograms above reliability diagrams, a column per method."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tsmix
from experiments._study import protocols
from experiments._study.folder import load_predictions, run_path
from experiments._study.protocols import Row
from experiments._study.summary import REFERENCES, lines, method_label
from tsmix import plot

_COPIED = ("method", "seed", "protocol", "scaled", "nll", "ece")
_BINS = ("edges", "count", "confidence", "accuracy")


def measure_diagrams(folder: Path, condition: str, rows: Sequence[Row]) -> list[Row]:
    """As in the paper, ERM is drawn with its temperature and the others without. One seed."""
    seed = min(row["seed"] for row in rows)
    first_seed = [row for row in rows if row["seed"] == seed]
    return [
        _measure(run_path(folder, condition, line.method, seed), line.rows[0])
        for protocol in protocols.PROTOCOLS
        for line in lines(first_seed, protocol)
        if line.method not in REFERENCES
        and line.calibrator == ("temperature" if line.method == "erm" else "none")
    ]


def _measure(run: Path, row: Row) -> Row:
    logits, labels = load_predictions(run, "test", row["protocol"])
    mode = protocols.calibration_mode(row["protocol"], logits.shape[-1])
    bins = tsmix.reliability_bins(logits / row["temperature"], labels, mode=mode)
    arrays = {name: np.asarray(getattr(bins, name), float).round(6).tolist() for name in _BINS}
    return {key: row[key] for key in _COPIED} | {"mode": mode} | arrays


def draw_diagrams(diagrams: Sequence[Row], title: str, caption: str) -> Figure:
    width = max(5.0, 3.1 * len(diagrams))
    figure = Figure(figsize=(width, 5.8), layout="constrained")
    grid = figure.subplots(2, len(diagrams), squeeze=False, height_ratios=(2, 3))
    for row, (above, below) in zip(diagrams, grid.T, strict=True):
        arrays: Row = {name: np.array(row[name], float) for name in _BINS}  # null becomes NaN
        bins = tsmix.ReliabilityBins(**arrays)
        plot.confidence_histogram(bins, ax=above, mode=row["mode"])
        plot.reliability_diagram(bins, ax=below, mode=row["mode"])
        name = method_label(row["method"], protocols.calibrator_of(row))
        above.set_title(f"{name}\nNLL {row['nll']:.3f}, ECE {row['ece']:.3f}", size="medium")
    heading = "{title}, {protocol} protocol, seed {seed}".format(title=title, **diagrams[0])
    figure.suptitle(heading, parse_math=False)
    figure.supxlabel(textwrap.fill(caption, int(14 * width)), size="small", parse_math=False)
    return figure

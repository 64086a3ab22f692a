"""The plots of the theory experiment, and the paper's Figure 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments._study.colours import BLUE, GREY, RED
from experiments._study.outputs import Outputs
from experiments._study.protocols import Row
from experiments._theory.cell import FITTED_PER_CLASS
from experiments._theory.curves import NAMES, TRAINED, UNTRAINED, Curve, curve
from experiments._theory.report import caption, theory_report
from tsmix import theory

_STYLES = {
    "uniform": (GREY, ":"),
    "erm_oracle": (RED, "o-"),
    "erm_overlap": ("#1b7837", "o-"),
    "mixup_optimum": (BLUE, "o-"),
    "erm_trained": ("#ef8a62", "s--"),
    "mixup_trained": ("#67a9cf", "s--"),
}


def theory_outputs(results: Mapping[str, Any]) -> Outputs:
    config, rows = results["config"], results["rows"]
    figures = {
        "intervals": lambda: _intervals(config["alpha"][0]),
        "kl-against-k": lambda: _against_k(config, rows, config["alpha"], UNTRAINED),
        "mended": lambda: _mended(config, rows),
        "kl-against-alpha": lambda: _against_alpha(config, rows),
    }
    if config["trained_k"]:
        near = [row for row in rows if row["k"] in config["trained_k"]]
        alphas = config["alpha"][:1]
        methods = [method for method in UNTRAINED + TRAINED if method != "erm_overlap"]
        figures["trained"] = lambda: _against_k(config, near, alphas, methods)
    return Outputs(theory_report(config, rows), figures)


def _against_k(
    config: Mapping[str, Any], rows: Sequence[Row], alphas: Sequence[float], methods: Sequence[str]
) -> Figure:
    figure, grid = _panels(config, len(alphas))
    for (down, across), ax in np.ndenumerate(grid):
        dim, alpha = config["dims"][across], alphas[down]
        for method in methods:
            found = curve(rows, dim=dim, alpha=alpha, method=method)
            slope = "" if found.slope is None else f": slope {round(found.slope, 2) + 0:.2f}"
            _draw(ax, found, method, NAMES[method] + slope)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        _finish(ax, f"{dim}-d, α = {alpha}", "Classes k (slopes are in ln k)")
    return figure


def _mended(config: Mapping[str, Any], rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(7, 3.1), layout="constrained")
    ax, dim, alpha = figure.subplots(), config["dims"][0], config["alpha"][0]
    for method, label in (
        ("erm_oracle", "An interpolating model with the best temperature"),
        ("erm_overlap", f"The same model with an overlap map ({FITTED_PER_CLASS} labels a class)"),
        ("mixup_optimum", "Retrained with Mixup, at its optimum"),
    ):
        _draw(ax, curve(rows, dim=dim, alpha=alpha, method=method), method, label)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    _finish(ax, f"Classes that overlap in pairs ({dim}-d, α = {alpha})", "Classes k")
    ax.set_ylabel("KL to the true posterior, nats")
    return figure


def _against_alpha(config: Mapping[str, Any], rows: Sequence[Row]) -> Figure:
    figure, grid = _panels(config, 1)
    k = config["k"][-1]
    for dim, ax in zip(config["dims"], grid[0], strict=True):
        for method in UNTRAINED:
            _draw(
                ax, curve(rows, against="alpha", dim=dim, k=k, method=method), method, NAMES[method]
            )
        _finish(ax, f"{dim}-d, k = {k}", "Separation α")
    return figure


def _panels(config: Mapping[str, Any], down: int) -> tuple[Figure, np.ndarray]:
    across = len(config["dims"])
    figure = Figure(figsize=(max(5.5, 3.7 * across), 1 + 2.6 * down), layout="constrained")
    figure.supxlabel(caption(config), size="small")
    return figure, figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)


def _draw(ax: Axes, found: Curve, method: str, label: str) -> None:
    colour, style = _STYLES[method]
    ax.plot(found.x, found.mean, style, color=colour, ms=3.5, label=label)
    ax.vlines(found.x, found.mean - found.std, found.mean + found.std, color=colour)
    ax.update_datalim([(found.x[0], 0), (found.x[0], 1.4 * found.mean.max())])  # for the legend


def _finish(ax: Axes, title: str, xlabel: str) -> None:
    ax.set(title=title, xlabel=xlabel, ylabel="Expected KL, nats")
    ax.legend(loc="upper left", fontsize=8, frameon=False)
    ax.label_outer()


def _intervals(alpha: float) -> Figure:
    figure = Figure(figsize=(7, 2.1), layout="constrained")
    ax = figure.subplots()
    for label, (start,) in enumerate(theory.overlapping_supports(num_classes=4, alpha=alpha)):
        colour = (RED, BLUE, "#1b7837", "#e08214")[label]
        ax.bar(start, 1, 1, align="edge", color=colour, alpha=0.45, label=f"Class {label + 1}")
    ax.set(xlabel="x", ylabel="Density", yticks=[0, 1], ylim=(0, 1.2))
    ax.set_title(f"Definition 4.1 with k = 4 and α = {alpha}")
    ax.legend(loc="center", ncols=2, frameon=False)
    return figure

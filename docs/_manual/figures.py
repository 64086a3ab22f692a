"""The manual's figures that compare several studies."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from docs._manual.scores import (
    DATASETS,
    MUS,
    NOISE,
    SOURCE_TITLES,
    Estimate,
    Measured,
    Results,
    model_label,
    sources,
)
from docs._manual.tables import TABLE_2_MODELS
from experiments._study.outputs import BLUE, GREY, RED
from experiments._study.published import caption

_COLOURS = {"erm+ts": RED, "mixup": BLUE, "2-mixup": "#67a9cf", "4-mixup": "#1b7837"}


def table_2_figure(results: Results) -> Figure:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    ours = Measured(results, "standard")
    for ax, title, score in zip(panels, SOURCE_TITLES, sources(results).values(), strict=True):
        for index, model in enumerate(TABLE_2_MODELS):
            x = [place + 0.04 * (index - 1.5) for place in range(len(MUS))]
            method = model.removesuffix("+ts")
            nll = [score(mu, f"{method}+ts" if score == ours else model, "nll") for mu in MUS]
            _draw(ax, x, nll, "o-", _COLOURS[model], model_label(method))
        coin = ours(MUS[0], "uniform", "nll").mean
        ax.axhline(coin, color=GREY, linestyle=":", label="Coin flip", zorder=0)
        ax.set(title=title, yscale="log", xlabel="μ (the overlap grows to the right)")
        ax.set_xticks(range(len(MUS)), list(map(str, MUS)))
    panels[0].set_yticks([0.1, 0.2, 0.5, 1, 2, 5], ["0.1", "0.2", "0.5", "1", "2", "5"])
    panels[0].minorticks_off()
    panels[0].set_ylabel("Test NLL")
    panels[-1].legend(loc="upper left", frameon=False, ncols=2)
    reduced = caption(results["gaussian"]["config"])
    figure.supxlabel(
        "ResNeXt-50. In the first two panels only ERM has a temperature; in the third, all do.\n"
        f"{reduced} Bars are standard deviations over seeds.",
        size="small",
    )
    return figure


def label_noise_figure(results: Results) -> Figure:
    paper, standard = Measured(results, "paper"), Measured(results, "standard")
    curves = (
        (paper, "erm+ts", "s:", RED, "ERM + TS, paper protocol"),
        (standard, "erm+ts", "o-", RED, "ERM + TS, converged"),
        (standard, "mixup", "s:", BLUE, "Mixup"),
        (standard, "mixup+ts", "o-", BLUE, "Mixup + TS, converged"),
    )
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    grid = figure.subplots(2, len(DATASETS), sharex=True)
    for column, (dataset, title) in zip(grid.T, DATASETS.items(), strict=True):
        for ax, metric in zip(column, ("nll", "ece"), strict=True):
            for score, model, *style in curves:
                _draw(ax, NOISE, [score((dataset, x), model, metric) for x in NOISE], *style)
            ax.set_ylim(bottom=0)
        seeds = results[dataset]["config"]["seeds"]
        column[0].set_title(f"{title}, {seeds} {'seeds' if seeds > 1 else 'seed'}")
        column[1].set_xticks(NOISE, [f"{x:.0%}" for x in NOISE])
        column[1].set_xlabel("Label noise")
    for ax, name in zip(grid[:, 0], ("Test NLL", "Test ECE"), strict=True):
        ax.set_ylabel(name)
    figure.legend(handles=grid[0, 0].lines, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(
        "Reduced runs on subsets, not the paper's benchmark. Calibration labels are noisy.",
        size="small",
    )
    return figure


def _draw(
    ax: Axes, x: Sequence[float], y: Sequence[Estimate], style: str, colour: str, label: str
) -> None:
    ax.plot(x, [point.mean for point in y], style, color=colour, markersize=4, label=label)
    low, high = ([point.mean + sign * (point.deviation or 0) for point in y] for sign in (-1, 1))
    ax.vlines(x, low, high, color=colour)

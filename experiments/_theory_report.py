"""The tables and plots of the theory experiment, and the paper's Figure 1."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from experiments._study.outputs import BLUE, GREY, RED, Outputs, new_figure
from experiments._study.protocols import Row
from experiments._study.settings import Config
from experiments._study.summary import counted, select, spread
from tsmix import theory
from tsmix._src.console.tables import Part, Table

FITTED_PER_CLASS, MIN_FITTED = 20, 200  # the labels that the overlap map gets
SETS_PER_CLASS, MIN_FOR_SETS, SETS_LEVEL = 30, 3000, 0.95
# Each method's name, colour and line.
_METHODS = {
    "uniform": ("Uniform", GREY, ":"),
    "erm_oracle": ("ERM interpolator, oracle T", RED, "o-"),
    "erm_overlap": ("Its overlap map", "#1b7837", "o-"),
    "mixup_optimum": ("Mixup optimum", BLUE, "o-"),
    "erm_trained": ("Trained ERM, oracle T", "#ef8a62", "s--"),
    "mixup_trained": ("Trained Mixup, oracle T", "#67a9cf", "s--"),
    "sets_temperature": ("After a temperature", RED, "o-"),
    "sets_auto": ("After auto", "#1b7837", "o-"),
}
_NAMES = {method: style[0] for method, style in _METHODS.items()}
_UNTRAINED = ("uniform", "erm_oracle", "erm_overlap", "mixup_optimum")
_TRAINED = ("erm_trained", "mixup_trained")
_SETS = ("sets_temperature", "sets_auto")


@dataclasses.dataclass(frozen=True)
class Curve:
    x: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def cell(self, index: int) -> str:
        return spread(self.mean[index], self.std[index] if self.std.any() else None)

    @property
    def slope(self) -> float | None:
        """By least squares against ln x."""
        return float(np.polyfit(np.log(self.x), self.mean, 1)[0]) if len(self.x) > 1 else None


def curve(rows: Sequence[Row], value: str = "kl", against: str = "k", **keys: object) -> Curve:
    """Gathered over seeds."""
    chosen = select(rows, **keys)
    x = sorted({row[against] for row in chosen})
    groups = [np.array([row[value] for row in chosen if row[against] == at], float) for at in x]
    means = np.array([group.mean() for group in groups])
    return Curve(np.array(x), means, np.array([group.std() for group in groups]))


def known_answer(k: np.ndarray, alpha: float) -> np.ndarray:
    """The oracle-scaled nearest neighbour's KL, for even k and infinitely many samples."""
    right = (1 + alpha) / 2
    entropy = special.entr(right) + special.entr(1 - right)
    return entropy + (1 - right) * np.log(k - 1) - (1 - alpha) * np.log(2)


def theory_outputs(results: dict[str, Any]) -> Outputs:
    config, rows = results["config"], results["rows"]
    report: list[Part] = [_untrained_table(config, rows), _premises_table(config, rows)]
    figures = {
        "figures/intervals": lambda: _intervals(config["alpha"][0]),
        "figures/kl-against-k": lambda: _against_k(config, rows, config["alpha"], _UNTRAINED),
        "figures/mended": lambda: _mended(config, rows),
        "figures/kl-against-alpha": lambda: _against_alpha(config, rows),
    }
    if config["trained_k"]:
        report.append(_trained_table(config, rows))
        near = [row for row in rows if row["k"] in config["trained_k"]]
        alphas = config["alpha"][:1]
        methods = [method for method in _UNTRAINED + _TRAINED if method != "erm_overlap"]
        figures["figures/trained"] = lambda: _against_k(config, near, alphas, methods)
    if select(rows, method=_SETS[0]):
        report.append(_sets_table(config, rows))
        figures["figures/sets"] = lambda: _set_sizes(config, rows)
    report.append(
        f"The overlap map is fitted to {FITTED_PER_CLASS} fresh labels a class, and to at least "
        f"{MIN_FITTED}. {_caption(config)} The slope is in ln k. "
        "The formula is the interpolator's KL at even k "
        "with infinitely many points. Regular is the share of its training points that meet "
        "Definition 3.2; reached, the share of test points that a mixture gives. Interpolated is "
        "the share of points that meet Definition 3.1 (ERM) or 3.4 (Mixup)."
    )
    return Outputs(report, figures)


def _caption(config: Config) -> str:
    points = f"{config['per_class']} training points per class"
    return f"{points}; mean and standard deviation over {counted(config['seeds'], 'seed')}."


def _untrained_table(config: Config, rows: Sequence[Row]) -> Table:
    ks = np.array(config["k"])
    shown = np.unique(np.geomspace(1, len(ks), 4).round().astype(int) - 1)
    body = []
    for dim, alpha in itertools.product(config["dims"], config["alpha"]):
        # The uniform prediction is alike in all dimensions.
        for method in _UNTRAINED if dim == config["dims"][0] else _UNTRAINED[1:]:
            found = curve(rows, dim=dim, alpha=alpha, method=method)
            cells = [found.cell(i) for i in shown]
            slope = "" if found.slope is None else f"{found.slope:.3f}"
            name = _NAMES[method].partition(",")[0]
            body.append([f"{dim}-d, α = {alpha}: {name}", *cells, slope])
            if (dim, method) == (1, "erm_oracle"):
                known = ["" if k % 2 else f"{known_answer(k, alpha):.3f}" for k in ks[shown]]
                body.append([f"{dim}-d, α = {alpha}: its formula", *known, ""])
    header = ["", *(f"k = {k}" for k in ks[shown]), "Slope"]
    return Table("Expected KL to the true posterior; ERM has the oracle temperature", header, body)


def _premises_table(config: Config, rows: Sequence[Row]) -> Table:
    body = []
    for dim in config["dims"]:
        regular = curve(rows, "regular", dim=dim, method="erm_oracle")
        reached = curve(rows, "reached", dim=dim, method="mixup_optimum")
        error = curve(rows, "sampling_error", dim=dim, method="mixup_optimum")
        body.append([f"{dim}-d", *(f"{x.mean.mean():.3f}" for x in (regular, reached, error))])
    header = ("", "Regular", "Reached", "Optimum's standard error")
    return Table("Premises, averaged over k and α", header, body)


def _trained_table(config: Config, rows: Sequence[Row]) -> Table:
    body = []
    for dim, (index, k) in itertools.product(config["dims"], enumerate(config["trained_k"])):
        cells = [f"{dim}-d, k = {k}"]
        for method in _TRAINED:
            at = functools.partial(curve, rows, dim=dim, method=method)
            cells.append(at("kl").cell(index))
            cells.append(f"{at('unscaled_kl').mean[index]:.3f}")
            cells.append(f"{at('interpolated').mean[index]:.2f}")
        body.append(cells)
    header = ["", "ERM", "T = 1", "Interpolated", "Mixup", "T = 1", "Interpolated"]
    title = f"Trained MLPs at α = {config['alpha'][0]}: KL at the oracle temperature"
    return Table(title, header, body)


def _sets_table(config: Config, rows: Sequence[Row]) -> Table:
    sizes, coverages = ([curve(rows, x, method=m) for m in _SETS] for x in ("set_size", "coverage"))
    body = []
    for index, k in enumerate(sizes[0].x):
        body.append([f"k = {k}"])
        for size, coverage in zip(sizes, coverages, strict=True):
            body[-1] += [f"{size.mean[index]:.2f}", f"{coverage.mean[index]:.1%}"]
    header = ["", *itertools.chain(*((_NAMES[method], "Covers") for method in _SETS))]
    return Table(_sets_title(config), header, body)


def _sets_title(config: Config) -> str:
    return f"Mean size of a {SETS_LEVEL:.0%} set ({config['dims'][0]}-d, α = {config['alpha'][0]})"


def _set_sizes(config: Config, rows: Sequence[Row]) -> Figure:
    labels = f"{SETS_PER_CLASS} labels a class, and at least {MIN_FOR_SETS:,}."
    figure = new_figure(7, 3.3, caption=f"{labels} {_caption(config)}")
    ax = figure.subplots()
    ax.set_yscale("log", base=2)
    for method in _SETS:
        _draw(ax, curve(rows, "set_size", method=method), method, _NAMES[method])
    _finish(ax, _sets_title(config), "Classes k", log=True)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set(ylabel="Classes in a set", ylim=(1, None))
    return figure


def _against_k(
    config: Config, rows: Sequence[Row], alphas: Sequence[float], methods: Sequence[str]
) -> Figure:
    figure, grid = _panels(config, len(alphas))
    for (down, across), ax in np.ndenumerate(grid):
        dim, alpha = config["dims"][across], alphas[down]
        for method in methods:
            found = curve(rows, dim=dim, alpha=alpha, method=method)
            slope = "" if found.slope is None else f": slope {found.slope:z.2f}"
            _draw(ax, found, method, _NAMES[method] + slope)
        _finish(ax, f"{dim}-d, α = {alpha}", "Classes k (slopes are in ln k)", log=True)
    return figure


def _mended(config: Config, rows: Sequence[Row]) -> Figure:
    figure = new_figure(7, 3.1)
    ax = figure.subplots()
    dim, alpha = config["dims"][0], config["alpha"][0]
    for method, label in (
        ("erm_oracle", "An interpolating model with the best temperature"),
        ("erm_overlap", f"The same model with an overlap map ({FITTED_PER_CLASS} labels a class)"),
        ("mixup_optimum", "Retrained with Mixup, at its optimum"),
    ):
        _draw(ax, curve(rows, dim=dim, alpha=alpha, method=method), method, label)
    _finish(ax, f"Classes that overlap in pairs ({dim}-d, α = {alpha})", "Classes k", log=True)
    ax.set_ylabel("KL to the true posterior, nats")
    return figure


def _against_alpha(config: Config, rows: Sequence[Row]) -> Figure:
    figure, grid = _panels(config, 1)
    k = config["k"][-1]
    for dim, ax in zip(config["dims"], grid[0], strict=True):
        for method in _UNTRAINED:
            found = curve(rows, against="alpha", dim=dim, k=k, method=method)
            _draw(ax, found, method, _NAMES[method])
        _finish(ax, f"{dim}-d, k = {k}", "Separation α")
    return figure


def _panels(config: Config, down: int) -> tuple[Figure, np.ndarray]:
    across = len(config["dims"])
    figure = new_figure(max(5.5, 3.7 * across), 1 + 2.6 * down, caption=_caption(config))
    return figure, figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)


def _draw(ax: Axes, found: Curve, method: str, label: str) -> None:
    _, colour, style = _METHODS[method]
    ax.plot(found.x, found.mean, style, color=colour, ms=3.5, label=label)
    ax.vlines(found.x, found.mean - found.std, found.mean + found.std, color=colour)
    ax.update_datalim([(found.x[0], 0), (found.x[0], 1.4 * found.mean.max())])  # for the legend


def _finish(ax: Axes, title: str, xlabel: str, *, log: bool = False) -> None:
    if log:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set(title=title, xlabel=xlabel, ylabel="Expected KL, nats")
    ax.legend(loc="upper left", fontsize=8, frameon=False)
    ax.label_outer()


def _intervals(alpha: float) -> Figure:
    figure = new_figure(7, 2.1)
    ax = figure.subplots()
    for label, (start,) in enumerate(theory.overlapping_supports(num_classes=4, alpha=alpha)):
        colour = (RED, BLUE, "#1b7837", "#e08214")[label]
        ax.bar(start, 1, 1, align="edge", color=colour, alpha=0.45, label=f"Class {label + 1}")
    ax.set(xlabel="x", ylabel="Density", yticks=[0, 1], ylim=(0, 1.2))
    ax.set_title(f"Definition 4.1 with k = 4 and α = {alpha}")
    ax.legend(loc="center", ncols=2, frameon=False)
    return figure

"""Training curves: a colour for each method, and a line for each seed."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from experiments._study.colours import method_colours
from experiments._study.protocols import Row
from experiments._study.summary import method_label

_PANELS = {
    "loss": "Training loss (each method's own)",
    "train_accuracy": "Training accuracy",
    "held_out_accuracy": "Held-out accuracy",
    "held_out_nll": "Held-out NLL, unscaled",
}


def draw_curves(curves: Sequence[Row], title: str, caption: str) -> Figure:
    figure = Figure(figsize=(11, 3.7), layout="constrained")
    colours = method_colours(curve["method"] for curve in curves)
    for ax, (key, name) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for curve in curves:
            style = "o" if len(curve["epoch"]) == 1 else "-"
            ax.plot(curve["epoch"], curve[key], style, color=colours[curve["method"]], lw=1.1)
        ax.set_title(name, size="medium")
        ax.set_xlabel("Epoch")
        ax.xaxis.set_major_locator(
            MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
    handles, labels = (
        [Line2D([], [], color=x) for x in colours.values()],
        map(method_label, colours),
    )
    ax.legend(handles, list(labels), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(textwrap.fill(caption, 160), size="small", parse_math=False)
    return figure

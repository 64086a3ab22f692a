"""Confidence histograms above reliability diagrams, a column per method."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from experiments._study import protocols
from experiments._study.folder import load_predictions, run_path
from experiments._study.summary import REFERENCES, lines, method_label
from tsmix import plot
from tsmix._src.atomic import replacing


def write_diagrams(
    folder: Path, condition: str, title: str, rows: Sequence[protocols.Row], caption: str
) -> None:
    """As in the paper, ERM is drawn with its temperature and the others without. One seed."""
    seed = min(row["seed"] for row in rows)
    first_seed = [row for row in rows if row["seed"] == seed]
    for protocol in protocols.PROTOCOLS:
        drawn = [
            line.rows[0]
            for line in lines(first_seed, protocol)
            if line.method not in REFERENCES and line.scaled == (line.method == "erm")
        ]
        width = max(5.0, 3.1 * len(drawn))
        figure = Figure(figsize=(width, 5.8), layout="constrained")
        grid = figure.subplots(2, len(drawn), squeeze=False, height_ratios=(2, 3))
        for row, (above, below) in zip(drawn, grid.T, strict=True):
            path = run_path(folder, condition, row["method"], seed)
            logits, labels = load_predictions(path, "test", protocol)
            logits = logits / row["temperature"]
            mode = protocols.calibration_mode(protocol, logits.shape[-1])
            plot.confidence_histogram(logits, labels, ax=above, mode=mode)
            plot.reliability_diagram(logits, labels, ax=below, mode=mode)
            name = method_label(row["method"], row["scaled"])
            above.set_title(f"{name}\nNLL {row['nll']:.3f}, ECE {row['ece']:.3f}", size="medium")
        figure.suptitle(f"{title}, {protocol} protocol, seed {seed}", parse_math=False)
        figure.supxlabel(textwrap.fill(caption, int(14 * width)), size="small", parse_math=False)
        save_figure(figure, folder / "figures" / f"{condition}-{protocol}.png")


def save_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)

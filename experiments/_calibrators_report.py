"""The tables and the plot of the comparison of calibrators."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments._study.outputs import BLUE, GREY, RED, Outputs, new_figure
from experiments._study.protocols import Row
from tsmix._src.console.command import printable
from tsmix._src.console.tables import Report, Table

BASELINE = "temperature"
OURS = "auto"
RIVAL = "probmetrics-sms"
_IN_DETAIL = (BASELINE, "curve", "overlap", OURS, RIVAL)
OUR_SETS, SETS_LEVEL = "tsmix", 0.95
_TIE, _SHORTFALL = 1e-6, 0.005


class Cells:
    """A cell is one file at one size. A refusal counts as an infinite loss."""

    def __init__(self, results: Mapping[str, Any]) -> None:
        self.methods: list[str] = results["config"]["methods"]
        self._rows = {(x["file"], x["fit_rows"], x["method"]): x for x in results["rows"]}
        self.keys = list(dict.fromkeys(key[:2] for key in self._rows))

    def of(self, method: str, key: str = "nll") -> np.ndarray:
        values = (self._rows[*cell, method][key] for cell in self.keys)
        return np.array([np.inf if value is None else value for value in values])

    def change(self, method: str, baseline: str = BASELINE, key: str = "nll") -> np.ndarray:
        """In the cells where the baseline is finite."""
        own, other = self.of(method, key), self.of(baseline, key)
        return own[np.isfinite(other)] - other[np.isfinite(other)]

    def wins(self, method: str, rival: str, key: str = "nll") -> int:
        return int(np.sum(self.of(method, key) < self.of(rival, key) - _TIE))


def comparison_outputs(results: Mapping[str, Any]) -> Outputs:
    cells = Cells(results)
    refusals = {x["method"]: x for x in results["rows"] if "refused" in x}
    tables = summary_table(cells), peers_table(cells), _win_table(cells), detail_table(cells)
    report: Report = [
        *(table for table in (*tables, detail_table(cells, "brier")) if table.rows),
        "A cell is one file at one number of fitting rows, scored on rows that no fit saw. Changes "
        "are means over the cells where a temperature's figure is finite, and leads over those "
        "where the peer's is. The time is the median of a fit. n/a stands for an infinite loss or "
        f"a refusal. {RIVAL} is structured matrix scaling, or for two classes quadratic scaling; "
        "probmetrics-svs is structured vector scaling, or affine scaling.",
        *(f"{name} refused {x['file']}: {x['refused']}." for name, x in refusals.items()),
    ]
    if results.get("sets"):
        splits = results["sets"][0]["splits"]
        caption = f"Means over {splits} splits, with the size's standard error."
        report = [*report, sets_table(results["sets"]), caption]
    return Outputs(report, {"figures/nll": lambda: _plot(cells)})


def summary_table(cells: Cells) -> Table:
    def line(method: str) -> list[str]:
        changes = [cells.change(method, key=key) for key in ("nll", "brier", "ece")]
        means = list(map(_mean, changes))
        worst = _shown(changes[0].max() if changes[0].size else np.inf, "+.4f")
        seconds = _shown(np.median(cells.of(method, "seconds")), ".3f")
        return [method, means[0], worst, *means[1:], seconds]

    header = "", "NLL", "NLL, worst cell", "Brier", "ECE", "Seconds"
    title = f"Change from a temperature, over {len(cells.keys)} cells"
    return Table(title, header, list(map(line, cells.methods)))


def peers_table(cells: Cells) -> Table:
    body = []
    for peer in filter(_is_peer, cells.methods if OURS in cells.methods else ()):
        body.append([peer])
        for key in ("nll", "brier"):
            body[-1] += [str(cells.wins(OURS, peer, key)), _mean(-cells.change(OURS, peer, key))]
    header = "", "NLL: cells won", "Mean lead", "Brier: cells won", "Mean lead"
    return Table(f"{OURS} against the peers, over {len(cells.keys)} cells", header, body)


def detail_table(cells: Cells, key: str = "nll") -> Table:
    shown = [x for x in cells.methods if x in _IN_DETAIL or len(cells.methods) <= len(_IN_DETAIL)]
    columns = [cells.of(method, key) for method in shown]
    body = [
        [file_name(file), f"{size:,}", *(_shown(column[index], ".4f") for column in columns)]
        for index, (file, size) in enumerate(cells.keys)
    ]
    title = "NLL" if key == "nll" else "Brier score"
    return Table(f"{title} on fresh rows", ["", "Fitted to", *shown], body)


def _win_table(cells: Cells) -> Table:
    body = []
    for number, method in enumerate(cells.methods, 1):
        wins = ["" if x == method else str(cells.wins(method, x)) for x in cells.methods]
        body.append([f"{number}. {method}", *wins])
    count = len(cells.keys)
    title = f"Cells of {count} in which the row's method has a lower NLL than the column's"
    return Table(title, ["", *(str(n + 1) for n in range(len(body)))], body)


def sets_table(rows: Sequence[Row]) -> Table:
    """MAPIE's best is its score with the smallest sets, among those that cover."""
    body = []
    for ours in (row for row in rows if row["method"] == OUR_SETS):
        cell = [x for x in rows if (x["file"], x["fit_rows"]) == (ours["file"], ours["fit_rows"])]
        peers = [x for x in cell if x is not ours and x["coverage"] >= SETS_LEVEL - _SHORTFALL]
        line = [file_name(ours["file"]), f"{ours['fit_rows']:,}", *_set_cells(ours), "", "", "", ""]
        if peers:
            best = min(peers, key=lambda row: row["size"])
            score = best["method"].removeprefix("mapie-")
            line[4:] = score, *_set_cells(best), f"{ours['size'] / best['size']:.2f}"
        body.append(line)
    header = "", "Rows", "Covers", "Size", "MAPIE", "Covers", "Size", "Ratio"
    return Table(f"Sets at {SETS_LEVEL:.0%}: ours, and MAPIE's best score", header, body)


def _set_cells(row: Row) -> tuple[str, str]:
    return f"{row['coverage']:.1%}", f"{row['size']:.2f}±{row['size_error']:.2f}"


def _plot(cells: Cells) -> Figure:
    methods = [method for method in cells.methods if method != BASELINE][::-1]
    figure = new_figure(8, 1.4 + 0.32 * len(methods))
    ax = figure.subplots()
    ax.axvline(0, color=GREY, lw=1)
    labels = []
    for height, method in enumerate(methods):
        change = cells.change(method)
        finite = change[np.isfinite(change)]
        colour = RED if _is_peer(method) else BLUE
        ax.plot(finite, np.full(len(finite), height), "o", color=colour, alpha=0.45, ms=5)
        lacking = len(change) - len(finite)
        labels.append(f"{method} ({lacking} n/a)" if lacking else method)
    ax.set_xscale("symlog", linthresh=0.01)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_yticks(range(len(methods)), labels)
    ax.set_xlabel("Change in NLL from a temperature, nats; lower is better. A dot is a cell.")
    return figure


def _is_peer(method: str) -> bool:
    return "-" in method


def file_name(file: str) -> str:
    return printable(file.removesuffix(PurePosixPath(file).suffix))


def _mean(values: np.ndarray) -> str:
    return _shown(values.mean() if values.size else np.inf, "+.4f")


def _shown(value: float, style: str) -> str:
    return format(value, style) if np.isfinite(value) else "n/a"

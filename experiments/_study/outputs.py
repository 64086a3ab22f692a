"""Writes an experiment's tables and figures, which follow from its results.json alone."""

import csv
import dataclasses
import io
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tsmix._src.console.command import note, printable
from tsmix._src.console.tables import Report, Table, markdown, print_report
from tsmix.storage import replacing

DPI = 110
BLUE, RED, GREY = "#2166ac", "#b2182b", "#777777"
_METHODS = {"erm": RED, "mixup": BLUE, "early-stopping": "#e08214"}
_OTHERS = ("#1b7837", "#762a83", "#67a9cf", "#8c510a", "#de77ae", "#7fbc41", "#222222")
_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "&%$#_{}"}
    | {x: f"{{{x}}}" for x in "[]*"}  # after a row's end, they would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {x: f"${x}$" for x in "<>|"}
    | {"μ": r"$\mu$", "α": r"$\alpha$", "±": r"$\pm$", "∞": r"$\infty$"}
)
Drawings = Mapping[str, Callable[[], Figure]]


@dataclasses.dataclass(frozen=True)
class Outputs:
    report: Report
    figures: Drawings  # by the file's stem
    curves: Drawings = dataclasses.field(default_factory=dict)

    @property
    def drawings(self) -> Drawings:
        """By their paths in the folder, without a suffix."""
        kinds = {"figures": self.figures, "curves": self.curves}
        return {f"{kind}/{stem}": x for kind, own in kinds.items() for stem, x in own.items()}

    def write(self, out: Path, formats: Sequence[str] = ("png",)) -> None:
        _write(out / "table.md", markdown(self.report))
        for name, draw in self.drawings.items():
            (out / name).parent.mkdir(exist_ok=True)
            figure = draw()
            for suffix in formats:
                # Publishers refuse the Type 3 fonts that matplotlib would embed.
                with (
                    replacing(out / f"{name}.{suffix}") as file,
                    matplotlib.rc_context({"pdf.fonttype": 42}),
                ):
                    figure.savefig(file, format=suffix, dpi=DPI)

    def write_for_papers(self, out: Path, rows: Sequence[Mapping[str, Any]]) -> None:
        """Also the rows as CSV, the tables as LaTeX, and the figures as PDF."""
        self.write(out, ("png", "pdf"))
        _write(out / "rows.csv", as_csv(rows))
        _write(out / "tables.tex", as_latex(self.report))

    def show(self, out: Path, files: str = "Results, tables and figures") -> None:
        print_report(self.report)
        note(f"\n{files} are in {out}")


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def method_colours(methods: Iterable[str]) -> dict[str, str]:
    others = itertools.cycle(_OTHERS)
    return {name: _METHODS.get(name) or next(others) for name in dict.fromkeys(methods)}


def add_caption(figure: Figure, text: str, characters: float) -> None:
    figure.supxlabel(textwrap.fill(text, int(characters)), size="small", parse_math=False)


def add_legend_beside(ax: Axes, handles: Mapping[str, Any]) -> None:
    ax.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """A nested figure gets a column named as its path, such as `by_test_labels.noisy.nll`."""
    flat, text = [dict(_cells(row)) for row in rows], io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in flat for name in row)))
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _cells(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _cells(value, f"{prefix}{name}.")
        elif isinstance(value, str):  # which a spreadsheet must not take for a formula
            yield prefix + name, re.sub(r"^(?=[\s=+@-])", "'", value)
        else:
            yield prefix + name, value


def as_latex(report: Report) -> str:
    """The report's notes, which say what was reduced, stay beside the tables as comments."""
    parts = [_latex_table(x) if isinstance(x, Table) else f"% {printable(str(x))}" for x in report]
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *parts]) + "\n"


def _latex_table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{_latex(table.title)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\toprule",
            line(table.header),
            r"\midrule",
            *map(line, table.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def _latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", printable(text).translate(_LATEX))

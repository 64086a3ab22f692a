"""Writes an experiment's tables and figures, which follow from its results.json alone."""

import csv
import dataclasses
import io
import itertools
import re
import string
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from flax.traverse_util import flatten_dict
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
_LATEX_TABLE = string.Template(r"""\begin{table}[htbp]
\centering\small
\caption{$title}
\begin{tabular}{$columns}
\toprule
$header
\midrule
$rows
\bottomrule
\end{tabular}
\end{table}""")


@dataclasses.dataclass(frozen=True)
class Outputs:
    report: Report
    drawings: Mapping[str, Callable[[], Figure]]  # by their paths in the folder, without a suffix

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


def new_figure(width: float, height: float, *, title: str = "", caption: str = "") -> Figure:
    """Neither text is read as mathematics, since a user's names may hold dollar signs."""
    figure = Figure(figsize=(width, height), layout="constrained")
    if title:
        figure.suptitle(title, parse_math=False)
    if caption:
        lines = [textwrap.fill(line, int(14 * width)) for line in caption.splitlines()]
        figure.supxlabel("\n".join(lines), size="small", parse_math=False)
    return figure


def add_legend_beside(ax: Axes, handles: Mapping[str, Any]) -> None:
    ax.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """A nested figure gets a column named as its path, such as `by_test_labels.noisy.nll`."""
    flat = [flatten_dict(row, sep=".") for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(itertools.chain(*flat))))
    writer.writeheader()
    for row in flat:
        writer.writerow({name: _never_a_formula(value) for name, value in row.items()})
    return text.getvalue()


def _never_a_formula(value: Any) -> Any:
    return re.sub(r"^(?=[\s=+@-])", "'", value) if isinstance(value, str) else value


def as_latex(report: Report) -> str:
    """The report's notes, which say what was reduced, stay beside the tables as comments."""
    parts = [_latex_table(x) if isinstance(x, Table) else f"% {printable(str(x))}" for x in report]
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *parts]) + "\n"


def _latex_table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    return _LATEX_TABLE.substitute(
        title=_latex(table.title),
        columns="l" + "r" * (len(table.header) - 1),
        header=line(table.header),
        rows="\n".join(map(line, table.rows)),
    )


def _latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", printable(text).translate(_LATEX))

"""The rows as CSV, the tables as LaTeX, and the figures as PDF."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments._study.outputs import Outputs
from tsmix._src.console.command import printable
from tsmix._src.console.tables import Report, Table
from tsmix.storage import replacing

_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "&%$#_{}"}
    | {x: f"{{{x}}}" for x in "[]*"}  # after a row's end, they would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {x: f"${x}$" for x in "<>|"}
    | {"μ": r"$\mu$", "α": r"$\alpha$", "±": r"$\pm$", "∞": r"$\infty$"}
)


def write_for_papers(out: Path, outputs: Outputs, rows: Sequence[Mapping[str, Any]]) -> None:
    outputs.write(out, ("png", "pdf"))
    for name, text in (("rows.csv", as_csv(rows)), ("tables.tex", as_latex(outputs.report))):
        with replacing(out / name) as file:
            file.write(text.encode())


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

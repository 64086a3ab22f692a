"""Tables of text, for the terminal and as Markdown."""

import dataclasses
import re
import textwrap
from collections.abc import Sequence

import rich.box
import rich.console
import rich.table
from rich.text import Text

_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


# A report is a sequence of tables and paragraphs.
Report = Sequence[Table | str]


def print_report(report: Report) -> None:
    console = rich.console.Console(width=_WIDTH, highlight=False)

    def text(value: str, style: str = "") -> Text:
        if not console.encoding.startswith("utf"):
            value = value.replace("μ", "mu").replace("∞", "inf").replace("α", "alpha")
            value = value.replace("±", "+-").encode("ascii", "replace").decode()
        return Text(value, style)

    for part in report:
        console.print()
        if isinstance(part, str):
            console.print(text(textwrap.fill(part, _WIDTH - 4)))
            continue
        console.print(text(part.title, "bold"))
        table = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
        )
        for index, name in enumerate(part.header):
            table.add_column(text(name), justify="right" if index else "left", overflow="fold")
        for row in part.rows:
            table.add_row(*map(text, row))
        console.print(table)


def markdown(report: Report) -> str:
    return "\n\n".join(map(_markdown_part, report)) + "\n"


def _markdown_part(part: Table | str) -> str:
    if isinstance(part, str):
        return _escape(part)
    rule = [":--", *["--:"] * (len(part.header) - 1)]
    lines = [map(_escape, part.header), rule, *(map(_escape, row) for row in part.rows)]
    return f"**{_escape(part.title)}**\n\n" + "\n".join(f"| {' | '.join(x)} |" for x in lines)


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&])", r"\\\1", text)

"""Tables of text, for the terminal, as Markdown and as HTML."""

import dataclasses
import html
import re
import textwrap
from collections.abc import Sequence

from tsmix._src.console.command import printable

_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: int | None = None  # the row to stand out


@dataclasses.dataclass(frozen=True)
class Code:
    """Lines to copy, which are never broken."""

    lines: Sequence[str]


Part = Table | Code | str
Report = Sequence[Part]


def print_report(report: Report, *, stderr: bool = False) -> None:
    import rich.box  # which is slow, and JSON does without it
    import rich.console
    import rich.table
    from rich.text import Text

    console = rich.console.Console(width=_WIDTH, highlight=False, stderr=stderr)

    def text(value: str, style: str = "") -> Text:
        value = printable(value)
        if not console.encoding.startswith("utf"):
            value = value.replace("μ", "mu").replace("∞", "inf").replace("α", "alpha")
            value = value.replace("±", "+-").encode("ascii", "replace").decode()
        return Text(value, style)

    for part in report:
        console.print()
        if isinstance(part, str):
            for line in textwrap.wrap(printable(part), _WIDTH - 4, break_on_hyphens=False):
                console.print(text(line))
            continue
        if isinstance(part, Code):
            for line in part.lines:
                console.print(text(f"  {line}"), soft_wrap=True)
            continue
        console.print(text(part.title, "bold"))
        table = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
        )
        for index, name in enumerate(part.header):
            table.add_column(text(name), justify="right" if index else "left", overflow="fold")
        for index, row in enumerate(part.rows):
            table.add_row(*map(text, row), style="bold" if index == part.marked else None)
        console.print(table)


def markdown(report: Report) -> str:
    return "\n\n".join(map(_markdown_part, report)) + "\n"


def _markdown_part(part: Part) -> str:
    if isinstance(part, str):
        return _escape(part)
    if isinstance(part, Code):
        return "\n".join(f"    {line}" for line in part.lines)
    rule = [":--", *["--:"] * (len(part.header) - 1)]
    lines = [map(_escape, part.header), rule, *(map(_escape, row) for row in part.rows)]
    return f"**{_escape(part.title)}**\n\n" + "\n".join(f"| {' | '.join(x)} |" for x in lines)


def html_text(text: str) -> str:
    return html.escape(printable(text))


def html_part(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{html_text(part)}</p>"
    if isinstance(part, Code):
        return "".join(f"<pre>{html_text(line)}</pre>" for line in part.lines)

    def line(tag: str, cells: Sequence[str], marked: bool = False) -> str:
        start = '<tr class="marked">' if marked else "<tr>"
        return "".join([start, *(f"<{tag}>{html_text(x)}</{tag}>" for x in cells), "</tr>"])

    rows = (line("td", row, index == part.marked) for index, row in enumerate(part.rows))
    body = "\n".join([line("th", part.header), *rows])
    return f'<h2>{html_text(part.title)}</h2>\n<div class="table"><table>\n{body}\n</table></div>'


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&])", r"\\\1", text)

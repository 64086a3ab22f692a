"""The tables and figures of an experiment, which follow from its results.json alone."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tsmix._src.atomic import replacing, write_text
from tsmix._src.console.tables import Report, markdown

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.figure import Figure

DPI = 110


@dataclasses.dataclass(frozen=True)
class Outputs:
    report: Report
    figures: Mapping[str, Callable[[], "Figure"]]  # by the file's stem

    def write(self, out: Path) -> None:
        write_text(out / "table.md", markdown(self.report))
        for name, draw in self.figures.items():
            (out / "figures").mkdir(exist_ok=True)
            with replacing(out / "figures" / f"{name}.png") as file:
                draw().savefig(file, format="png", dpi=DPI)

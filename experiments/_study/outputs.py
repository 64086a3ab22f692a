"""The tables and figures of an experiment, which follow from its results.json alone."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tsmix._src.console.tables import Report, markdown
from tsmix.storage import replacing

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.figure import Figure

DPI = 110


@dataclasses.dataclass(frozen=True)
class Outputs:
    report: Report
    figures: Mapping[str, Callable[[], "Figure"]]  # by the file's stem

    def write(self, out: Path) -> None:
        with replacing(out / "table.md") as file:
            file.write(markdown(self.report).encode())
        for name, draw in self.figures.items():
            (out / "figures").mkdir(exist_ok=True)
            with replacing(out / "figures" / f"{name}.png") as file:
                draw().savefig(file, format="png", dpi=DPI)

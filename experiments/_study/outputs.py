"""The tables and figures of an experiment, which follow from its results.json alone."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tsmix._src.console.tables import Report, markdown
from tsmix.storage import replacing

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.figure import Figure

DPI = 110
Drawings = Mapping[str, Callable[[], "Figure"]]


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
        import matplotlib

        with replacing(out / "table.md") as file:
            file.write(markdown(self.report).encode())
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

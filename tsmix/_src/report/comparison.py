"""What `tsmix compare` says."""

from collections.abc import Sequence

from tsmix._src.audit.figures import Figures
from tsmix._src.console.tables import Part, Table
from tsmix._src.metrics.table import METRICS
from tsmix._src.report.output import figure, signed

_LABELS = {key: x.label for key, x in METRICS.items()} | {"event.ece": "Event's ECE"}


def comparison_report(found: Figures, names: Sequence[str], soft: bool, mode: str) -> list[Part]:
    titles = {
        "raw": f"As they are, on {found['n']:,} rows",
        "calibrated": f"Each after {found['method']}, on {found['held_out_rows']:,} held-out rows",
    }
    report: list[Part] = [found["summary"]]
    for stage, title in titles.items():
        rows = [
            [label, figure(x["a"]), figure(x["b"]), signed([x["estimate"], x["low"], x["high"]])]
            for key, label in _LABELS.items()
            if (x := (found[stage] or {}).get(key)) and (soft or key != "kl")
        ]
        report += [Table(title, ("", "A", "B", "B minus A"), rows)] * bool(rows)
    report.append(
        f"A is {names[0]}, and B is {names[1]}. Lower is better, but for accuracy. Intervals are "
        "at 95%, and paired but for the average and maximum CE. "
        f"Calibration errors are {mode.replace('_', '-')}."
    )
    return report

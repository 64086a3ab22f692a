"""What `tsmix evaluate` says."""

import dataclasses
from typing import Any

from tsmix._src.console.tables import Table
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.metrics.table import ERRORS, METRICS
from tsmix._src.report.output import figure

LEVEL = 0.95


@dataclasses.dataclass(frozen=True)
class Measurement:
    metrics: dict[str, Any]
    intervals: dict[str, list[float]]
    ece_if_calibrated: float | None = None  # exceeded by chance in 1 sample of 20


def evaluation_report(
    found: Measurement, data: PredictionFile, mode: str, num_bins: int
) -> list[Table | str]:
    soft = data.labels is not None and data.labels.ndim > 1
    rows = [
        (
            metric.label,
            figure(found.metrics[key]),
            " to ".join(map(figure, found.intervals.get(key, ()))),
            f"{mode.replace('_', '-')}, " * (key in ERRORS)
            + metric.definition.format(bins=num_bins),
        )
        for key, metric in sorted(METRICS.items(), key=lambda item: item[0] in ERRORS)
        if soft or key != "kl"
    ]
    header = "", "Value", f"{LEVEL:.0%} interval", "Definition"
    report: list[Table | str] = [Table("Metrics", header, rows)]
    if data.kind == "top_label":
        report.append(
            "Top-label rows cannot give the NLL or the Brier score, which need every class's "
            "probability. Alone, a low ECE does not show that a model is of use."
        )
    if found.ece_if_calibrated is not None:
        report.append(
            f"On this many rows, a perfectly calibrated model would show an ECE of up to "
            f"{found.ece_if_calibrated:.4f} by chance, 19 times in 20. The calibration errors' "
            "intervals allow for such noise: they are for the errors that endless rows would show."
        )
    if found.intervals and data.weights is not None:
        report.append(
            "The intervals take each row as one observation, whatever its weight. "
            "If the weights are counts of merged rows, they are wider than need be."
        )
    return report

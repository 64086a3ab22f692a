"""`tsmix evaluate`."""

import argparse

from tsmix._src.cli import files
from tsmix._src.cli.measure import LEVEL, RESAMPLES, Measurement, measure
from tsmix._src.console.tables import Table
from tsmix._src.io.predictions.source import naming
from tsmix._src.report.output import figure, show

_METRICS = {
    "accuracy": ("Accuracy", "first class wins a tie"),
    "nll": ("NLL", "nats"),
    "brier": ("Brier", "summed over classes"),
    "kl": ("KL", "from the soft labels, nats"),
    "ece": ("ECE", "{mode}, {bins} equal-width bins"),
    "adaptive_ce": ("Adaptive CE", "{mode}, {bins} equal-mass bins"),
    "average_ce": ("Average CE", "{mode}, mean of {bins} bins, less empty ones"),
    "maximum_ce": ("Maximum CE", "{mode}, worst of {bins} bins"),
    "smooth_ce": ("Smooth ECE", "{mode}, kernel-smoothed"),
}


def run(flags: argparse.Namespace) -> None:
    data = files.read_labelled(flags.file, files.read_options(flags))
    facts = files.reading_facts(data)
    with naming(flags.file):
        if flags.mode == "positive_class" and facts["num_classes"] != 2:
            raise ValueError("--mode positive_class needs the predictions for exactly two classes")
    found = measure(data, flags.bins, mode=flags.mode, seed=flags.seed)

    soft = data.labels is not None and data.labels.ndim > 1
    report: list[Table | str] = [files.reading_note(flags.file, data), _table(found, flags, soft)]
    if data.kind == "top_label":
        report.append(
            "Top-label rows cannot give the NLL or the Brier score, which need every class's "
            "probability. Alone, a low ECE does not show that a model is of use."
        )
    if found.ece_if_calibrated is not None:
        report.append(
            f"On this many rows, a perfectly calibrated model would show an ECE of up to "
            f"{found.ece_if_calibrated:.4f} by chance, 19 times in 20. Such noise also lifts the "
            f"calibration errors' intervals, which are from {RESAMPLES} resamples."
        )
    extra = {"intervals": found.intervals, "ece_if_calibrated": found.ece_if_calibrated}
    show(flags, found.metrics | extra | {"mode": flags.mode} | facts, report)


def _table(found: Measurement, flags: argparse.Namespace, soft: bool) -> Table:
    rows = [
        (
            name,
            figure(found.metrics[key]),
            " to ".join(map(figure, found.intervals.get(key, ()))),
            definition.format(mode=flags.mode.replace("_", "-"), bins=flags.bins),
        )
        for key, (name, definition) in _METRICS.items()
        if soft or key != "kl"
    ]
    return Table("Metrics", ("", "Value", f"{LEVEL:.0%} interval", "Definition"), rows)

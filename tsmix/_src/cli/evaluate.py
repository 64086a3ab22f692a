"""`tsmix evaluate`."""

import argparse

from tsmix._src.cli import files
from tsmix._src.cli.measure import measure
from tsmix._src.io.predictions.source import naming
from tsmix._src.report.evaluation import evaluation_report
from tsmix._src.report.output import show


def run(flags: argparse.Namespace) -> None:
    data = files.read_labelled(flags.file, files.read_options(flags))
    facts = files.reading_facts(data)
    with naming(flags.file):
        if flags.mode == "positive_class" and facts["num_classes"] != 2:
            raise ValueError("--mode positive_class needs the predictions for exactly two classes")
    found = measure(data, flags.bins, mode=flags.mode, seed=flags.seed)
    report = evaluation_report(found, data, flags.mode, flags.bins)
    extra = {"intervals": found.intervals, "ece_if_calibrated": found.ece_if_calibrated}
    facts = found.metrics | extra | {"mode": flags.mode} | facts
    show(flags, facts, [files.reading_note(flags.file, data), *report])

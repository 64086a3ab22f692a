"""`tsmix evaluate`."""

import argparse

from tsmix._src.audit import gate
from tsmix._src.cli import files
from tsmix._src.cli.measure import measure, scope_of
from tsmix._src.console.command import note, printable
from tsmix._src.io.predictions.source import naming
from tsmix._src.report.evaluation import evaluation_report, failure_line, gate_note
from tsmix._src.report.output import show


def run(flags: argparse.Namespace) -> int:
    limits = dict(
        sorted(flags.fail_above or (), key=lambda limit: -limit[1])
    )  # the strictest stays
    gate.require_limits(limits)
    data = files.read_labelled(flags.file, files.read_options(flags))
    with naming(flags.file):
        scope = scope_of(data, flags)
        found = measure(data, scope, flags.seed)
        failures = gate.failures(found, limits)
    report = [files.reading_note(flags.file, data), *evaluation_report(found, data, scope)]
    if limits:
        found["failures"] = failures
        report.append(gate_note(found, limits, scope.mode))
    show(flags, found | {"mode": scope.mode} | files.reading_facts(data), report)
    for failure in failures:
        note(printable(failure_line(failure)))
    return 1 if failures else 0

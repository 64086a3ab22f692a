"""`tsmix compare`."""

import argparse

from tsmix._src.cli import files
from tsmix._src.cli.measure import scope_of
from tsmix._src.cli.pairing import pair_rows
from tsmix._src.console.progress import stage
from tsmix._src.diagnosis.compare import compare_rows
from tsmix._src.io.predictions.source import display_name
from tsmix._src.report.comparison import comparison_report
from tsmix._src.report.output import show


def run(flags: argparse.Namespace) -> None:
    options, paths = files.read_options(flags), (flags.a, flags.b)
    read = [files.read_labelled(path, options, allow_impossible=True) for path in paths]
    names = list(map(display_name, paths))
    models, matched_by = pair_rows(read, names, flags.drop_missing)
    scope = scope_of(max(read, key=lambda data: data.kind == "top_label"), flags)
    with stage("Calibrating both") as progress:
        found = compare_rows(
            models, scope, flags.method, names, flags.min_gain, flags.seed, progress
        )
    facts = {key: files.reading_facts(data) for key, data in zip("ab", read, strict=True)}
    report = [
        *comparison_report(found, names, models[0].labels.ndim > 1, scope.mode),
        *map(files.reading_note, paths, read),
        f"Matched {found['n']:,} rows by {matched_by}.",
    ]
    show(flags, found | {"matched_by": matched_by, "mode": scope.mode} | facts, report)

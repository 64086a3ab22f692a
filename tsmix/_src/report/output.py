"""What the commands print."""

import argparse
from collections.abc import Mapping
from typing import Any

from tsmix._src.atomic import strict_json
from tsmix._src.console.tables import Report, Table, print_report
from tsmix._src.metrics.table import METRICS

_JSON_FORMAT = 1


def show(flags: argparse.Namespace, facts: dict[str, Any], report: Report) -> None:
    if flags.json:
        print(strict_json({"format": _JSON_FORMAT, **facts, "num_bins": flags.bins}))
    else:
        print_report(report, stderr=getattr(flags, "out", None) == "-")


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}" if abs(value) < 1e5 else f"{value:.3g}"


def before_and_after(
    title: str, before: Mapping[str, Any], after: Mapping[str, Any], num_bins: int
) -> Table:
    keys = "accuracy", "nll", "brier", "ece"
    rows = [
        [name, *(figure(metrics[key]) for key in keys)]
        for name, metrics in (("Before", before), ("After", after))
    ]
    *labels, ece = (METRICS[key].label for key in keys)
    return Table(title, ("", *labels, f"{ece}, top-label, {num_bins} bins"), rows)

"""What the commands print."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from tsmix._src.atomic import strict_json
from tsmix._src.console.tables import Report, print_report

_JSON_FORMAT = 1


def show(flags: argparse.Namespace, facts: dict[str, Any], report: Report) -> None:
    if flags.json:
        print(strict_json({"format": _JSON_FORMAT, **facts, "num_bins": flags.bins}))
    else:
        print_report(report, stderr=getattr(flags, "out", None) == "-")


def figure(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}" if abs(value) < 1e5 else f"{value:.3g}"


def signed(ends: Sequence[float], digits: int = 4) -> str:
    """An estimate, then its interval."""
    estimate, low, high = ("+" * (x >= 0) + figure(x + 0.0, digits) for x in map(float, ends))
    return f"{estimate} ({low} to {high})"


def mode_name(figures: Mapping[str, Any], mode: str) -> str:
    return "mean of labels" if "labels" in figures else mode.replace("_", "-")

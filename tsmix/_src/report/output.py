"""What the commands print."""

import argparse
from typing import Any

from tsmix._src.console.tables import Report, print_report
from tsmix._src.core.storage import strict_json

_JSON_FORMAT = 1


def show(flags: argparse.Namespace, facts: dict[str, Any], report: Report) -> None:
    if flags.json:
        print(strict_json({"format": _JSON_FORMAT, **facts, "num_bins": flags.bins}))
    else:
        print_report(report, stderr=getattr(flags, "out", None) == "-")

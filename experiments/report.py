"""Makes the tables and figures of one study, or of several as one, also as CSV, LaTeX and PDF."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tsmix._src.console.command import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.report", __doc__)
    add = parser.add_argument
    add("studies", nargs="+", type=Path, metavar="DIR", help="a study's output folder")
    add("--out", type=Path, metavar="DIR", help="default: that folder, or for several, report/")
    flags = parser.parse_args(argv)
    out = flags.out or (flags.studies[0] if len(flags.studies) == 1 else Path("report"))

    def report() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._study.sweep import write_report

        write_report(flags.studies, out)

    return run_command(parser, report, stopped="No file was left half written.")


if __name__ == "__main__":
    sys.exit(main())

"""Scores every calibrator, and the peers that are installed, on rows that it was not fitted to."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.process import tune_process
from tsmix._src.console.command import Parser, integer, run_command
from tsmix._src.console.process import start_devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.calibrators", __doc__)
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="labelled predictions, as tsmix evaluate reads them (default: models made here)",
    )
    add(
        "--fit-rows",
        nargs="+",
        type=integer(1),
        default=[500, 5000],
        metavar="N",
        help="rows to fit to, and at most half of a file (default: 500 5000)",
    )
    add("--methods", nargs="+", metavar="NAME", help="default: all of ours, and all the peers")
    add("--seed", type=integer(0), default=0, metavar="N", help="for the shuffle (default: 0)")
    default = Path("runs/calibrators")
    add("--out", type=Path, default=default, metavar="DIR", help=f"default: {default}")
    flags = parser.parse_args(argv)

    def compare() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._calibrators.study import run_comparison

        start_devices()
        run_comparison(flags.out, flags.files, flags.fit_rows, flags.methods, flags.seed)

    return run_command(parser, compare)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

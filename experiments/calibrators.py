"""Scores every calibrator, and the peers that are installed, on rows that it was not fitted to."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.execution import tune_process
from experiments._study.settings import add_number
from tsmix._src.console.command import Parser, integer, run_command
from tsmix._src.console.process import start_devices

_SIZES = (500, 5000)
_BINARY_SIZES = (300, 1000, 4000)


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
        metavar="N",
        help="rows to fit to, and at most half of a file (default: 500 5000)",
    )
    add(
        "--binary-fit-rows",
        nargs="+",
        type=integer(1),
        metavar="N",
        help="the same for two classes (default: --fit-rows if given, or else 300 1000 4000)",
    )
    add("--methods", nargs="+", metavar="NAME", help="default: all of ours, and all the peers")
    text = "for the sets of each file with over two classes; 0 leaves them out"
    add_number(parser, "--splits", integer(0), 10, text)
    add_number(parser, "--seed", integer(0), 0, "for the shuffle")
    default = Path("runs/calibrators")
    add("--out", type=Path, default=default, metavar="DIR", help=f"default: {default}")
    flags = parser.parse_args(argv)

    def compare() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._calibrators import run_comparison

        start_devices()
        sizes = {
            "fit_rows": sorted(set(flags.fit_rows or _SIZES)),
            "binary_fit_rows": sorted(
                set(flags.binary_fit_rows or flags.fit_rows or _BINARY_SIZES)
            ),
        }
        run_comparison(flags.out, flags.files, sizes, flags.methods, flags.seed, flags.splits)

    return run_command(parser, compare)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

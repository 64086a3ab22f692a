"""Measures how the logit gap changes away from the training points: the paper's Figure 3."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.methods import parse_method
from experiments._study.options import add_data_dir_flag
from experiments._study.process import tune_process
from tsmix._src.console.command import Parser, integer, number, run_command
from tsmix._src.console.process import start_devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.logit_gap", __doc__)
    add = parser.add_argument
    add("studies", nargs="+", type=Path, metavar="DIR", help="output of experiments.benchmarks")
    add("--method", type=parse_method, default=parse_method("erm"), help="default: erm")
    add("--noise", type=number(0, 1), default=0.0, metavar="X", help="default: 0")
    add("--seed", type=integer(0), default=0, metavar="N", help="default: 0")
    add("--points", type=integer(1), default=50, metavar="N", help="training points (default: 50)")
    add("--samples", type=integer(1), default=500, metavar="N", help="per sphere (default: 500)")
    add(
        "--radii",
        nargs="+",
        type=number(0, 1e6),
        default=[float(radius) for radius in range(1, 11)],
        metavar="X",
        help="in normalised pixels (default: 1 to 10)",
    )
    add_data_dir_flag(parser)
    add("--out", type=Path, metavar="DIR", help="default: logit-gap in the first study's folder")
    flags = parser.parse_args(argv)

    def measure() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._gap.study import GapSettings, run_gap_study

        start_devices()
        radii = sorted({0.0, *flags.radii})
        settings = GapSettings(
            flags.method.name, flags.noise, flags.seed, flags.points, flags.samples, radii
        )
        out = flags.out or flags.studies[0] / "logit-gap"
        run_gap_study(out, flags.studies, flags.data_dir, settings)

    return run_command(parser, measure)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

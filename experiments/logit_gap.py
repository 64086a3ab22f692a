"""Measures how the logit gap changes away from the training points: the paper's Figure 3."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.execution import tune_process
from experiments._study.settings import add_data_dir_flag, add_number, parse_method
from tsmix._src.console.command import Parser, integer, number, run_command
from tsmix._src.console.process import start_devices


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.logit_gap", __doc__)
    add = parser.add_argument
    add("studies", nargs="+", type=Path, metavar="DIR", help="output of experiments.benchmarks")
    add("--method", type=parse_method, default=parse_method("erm"), help="default: erm")
    add_number(parser, "--noise", number(0, 1), 0.0, "the run's label noise")
    add_number(parser, "--seed", integer(0), 0, "the run's seed")
    add_number(parser, "--points", integer(1), 50, "training points")
    add_number(parser, "--samples", integer(1), 500, "per sphere")
    radii = [float(radius) for radius in range(1, 11)]
    add_number(parser, "--radii", number(0, 1e6), radii, "in normalised pixels")
    add_data_dir_flag(parser)
    add("--out", type=Path, metavar="DIR", help="default: logit-gap in the first study's folder")
    flags = parser.parse_args(argv)

    def measure() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._gap import run_gap_study

        start_devices()
        config = {"experiment": "logit_gap", "method": flags.method.name}
        config |= {name: vars(flags)[name] for name in ("noise", "seed", "points", "samples")}
        config["radii"] = sorted({0.0, *flags.radii})
        out = flags.out or flags.studies[0] / "logit-gap"
        run_gap_study(out, flags.studies, flags.data_dir, config)

    return run_command(parser, measure)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

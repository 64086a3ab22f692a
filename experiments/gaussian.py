"""Trains ERM and Mixup models on two overlapping Gaussians, and reports the paper's Table 2."""

import sys
from collections.abc import Sequence

from experiments._study import execution, options
from experiments._study.process import tune_process
from tsmix._src.console.command import Parser, number, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.gaussian", __doc__)
    parser.add_argument(
        "--mu",
        nargs="+",
        type=number(-1000, 1000),
        default=[0.25, 0.05, 0.01],
        metavar="X",
        help="the second class's mean in every coordinate (default: the paper's 0.25 0.05 0.01)",
    )
    options.add_preset_flags(parser, quick="ResNeXt-50, 20 epochs, one seed")
    options.add_training_flags(parser, ("erm", "mixup", "2-mixup", "4-mixup"))
    execution.add_flags(parser)
    flags = parser.parse_args(argv)
    settings = options.resolve_training(flags, {"epochs": 20, "seeds": 1})
    mus = sorted(set(flags.mu), reverse=True)
    out = flags.out or options.default_folder(f"gaussian-mu{'_'.join(map(str, mus))}", settings)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._study.gaussian_study import run_gaussian_study

        run_gaussian_study(out, mus, settings, execution.start(flags))

    return run_command(parser, study)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

"""Trains ERM and Mixup models on two overlapping Gaussians, and reports the paper's Table 2."""

import sys
from collections.abc import Sequence

from experiments._study import execution, settings
from tsmix._src.console.command import Parser, number, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.gaussian", __doc__)
    text = "the second class's mean in every coordinate"
    settings.add_number(parser, "--mu", number(-1000, 1000), [0.25, 0.05, 0.01], text)
    settings.add_preset_flags(parser, quick="ResNeXt-50, 20 epochs, one seed")
    settings.add_training_flags(parser, ("erm", "mixup", "2-mixup", "4-mixup"))
    execution.add_flags(parser)
    flags = parser.parse_args(argv)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._study.grid import Study
        from experiments._study.problems import GAUSSIAN_SIZES, gaussian_problem

        mus = sorted(set(flags.mu), reverse=True)
        config = {"experiment": "gaussian", "mu": mus} | GAUSSIAN_SIZES
        config |= settings.training_config(flags, quick={"epochs": 20, "seeds": 1})
        Study(flags, config, f"gaussian-mu{'_'.join(map(str, mus))}", gaussian_problem).run(
            f"Two Gaussians in 300 dimensions, μ = {', '.join(map(str, mus))}: "
            f"{config['train_size']:,} training, {config['calibration_size']} calibration and "
            f"{config['test_size']:,} test points."
        )

    return run_command(parser, study)


if __name__ == "__main__":
    execution.tune_process()
    sys.exit(main())

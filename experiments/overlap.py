"""Trains networks on k classes that overlap in pairs, and asks: retrain, or recalibrate?"""

import functools
import sys
from collections.abc import Sequence

from experiments._study import execution, settings
from tsmix._src.console.command import Parser, integer, number, run_command

_METHODS = ("erm", "early-stopping", "mixup", "nn-mixup", "4-nn-mixup")
_TRAINING = {"model": "mlp", "epochs": 40, "seeds": 3, "batch_size": 200, "learning_rate": 0.002}
_DATA = {"classes": [2, 20, 100], "overlap": [0.2, 0.62], "spread": 2.0, "train_size": 3000}
_CALIBRATORS = ("temperature", "auto", settings.WITH_FEATURES)
_DIM = 32
_TEST_SIZE = 5000


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.overlap", __doc__)
    for name, kind, text in (
        ("classes", integer(2, 10_000), "with an odd number, the last class has no partner"),
        ("overlap", number(1e-9, 1), "the mass that a pair's densities share, up to 1"),
        ("spread", number(0, 1000), "of the pairs' centres: 2 keeps them apart, 0.6 crowds them"),
        ("train_size", integer(30), "training points"),
    ):
        settings.add_number(parser, f"--{name.replace('_', '-')}", kind, _DATA[name], text)
    settings.add_training_flags(parser, _METHODS, calibrators=_CALIBRATORS)
    execution.add_flags(parser)
    flags = parser.parse_args(argv)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._study.grid import Study
        from experiments._study.problems import paired_problem
        from experiments._study.retrain_or_recalibrate import caption

        if flags.model in settings.MODELS.keys() - {"mlp"}:
            raise ValueError(f"--model {flags.model} takes images; here, choose mlp or your own")
        flags.classes = sorted(set(flags.classes))
        flags.overlap = sorted(set(flags.overlap))
        config = {"experiment": "overlap"} | {name: getattr(flags, name) for name in _DATA}
        config |= {"dim": _DIM, "calibration_size": flags.train_size // 3, "test_size": _TEST_SIZE}
        config |= settings.training_config(flags, quick=_TRAINING)
        load = functools.partial(paired_problem, config)
        Study(flags, config, _stem(config), load).run(caption(config))

    return run_command(parser, study)


def _stem(config: settings.Config) -> str:
    parts = ["overlap"]
    for name, usual in _DATA.items():
        if config[name] != usual:
            values = config[name] if isinstance(usual, list) else [config[name]]
            parts.append(name.replace("_", "") + "_".join(map(str, values)))
    return "-".join(parts)


if __name__ == "__main__":
    execution.tune_process()
    sys.exit(main())

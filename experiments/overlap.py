"""Trains networks on k classes that overlap in pairs, and asks: retrain, or recalibrate?"""

import functools
import sys
from collections.abc import Sequence

from experiments._study import execution, settings
from tsmix._src.console.command import Parser, integer, number, run_command

_METHODS = ("erm", "early-stopping", "mixup", "nn-mixup", "4-nn-mixup")
_TRAINING = {"model": "mlp", "epochs": 40, "seeds": 3, "batch_size": 200, "learning_rate": 0.002}
_DATA = {"classes": [2, 20, 100], "overlap": [0.2, 0.62], "spread": 2.0, "train_size": 3000}
_DIM, _TEST_SIZE = 32, 5000


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.overlap", __doc__)
    for name, kind, text in (
        ("classes", integer(2, 10_000), "with an odd number, the last class has no partner"),
        ("overlap", number(1e-9, 1), "the mass that a pair's densities share, up to 1"),
        ("spread", number(0, 1000), "of the pairs' centres: 2 keeps them apart, 0.6 crowds them"),
        ("train_size", integer(30), "training points"),
    ):
        settings.add_number(parser, f"--{name.replace('_', '-')}", kind, _DATA[name], text)
    settings.add_training_flags(parser, _METHODS, calibrators=["auto"])
    execution.add_flags(parser)
    flags = parser.parse_args(argv)
    training = settings.resolve_training(flags, _TRAINING)
    data = {name: getattr(flags, name) for name in _DATA}
    data |= {name: sorted(set(data[name])) for name in ("classes", "overlap")}
    changed = [
        name.replace("_", "") + "_".join(map(str, x if isinstance(x, list) else [x]))
        for name, x in data.items()
        if x != _DATA[name]
    ]
    out = flags.out or settings.default_folder("-".join(["overlap", *changed]), training)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._study.grid import Study
        from experiments._study.problems import paired_problem
        from experiments._study.retrain_or_recalibrate import caption

        execution.start(flags)
        if training.model in settings.MODELS.keys() - {"mlp"}:
            raise ValueError(f"--model {training.model} takes images; here, choose mlp or your own")
        sizes = {"dim": _DIM, "calibration_size": flags.train_size // 3, "test_size": _TEST_SIZE}
        config = {"experiment": "overlap", **data, **sizes, **training.as_config()}
        load = functools.partial(paired_problem, config)
        Study(out, config, training, flags, load).run(caption(config))

    return run_command(parser, study)


if __name__ == "__main__":
    execution.tune_process()
    sys.exit(main())

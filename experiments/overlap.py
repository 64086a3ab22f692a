"""Trains networks on k classes that overlap in pairs, and asks: retrain, or recalibrate?"""

import sys
from collections.abc import Sequence

from experiments._study import execution, options
from experiments._study.process import tune_process
from tsmix._src.console.command import Parser, integer, number, run_command

_METHODS = ("erm", "early-stopping", "mixup", "nn-mixup", "4-nn-mixup")
_TRAINING = {"model": "mlp", "epochs": 40, "seeds": 3, "batch_size": 200, "learning_rate": 0.002}
_DATA = {"classes": [2, 20, 100], "overlap": [0.2, 0.62], "spread": 2.0, "train_size": 3000}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.overlap", __doc__)
    add = parser.add_argument
    add(
        "--classes",
        nargs="+",
        type=integer(2, 10_000),
        metavar="K",
        help="with an odd K, the last class has no partner (default: 2 20 100)",
    )
    add(
        "--overlap",
        nargs="+",
        type=number(1e-9, 1),
        metavar="X",
        help="the mass that a pair's densities share, up to 1 (default: 0.2 0.62)",
    )
    add(
        "--spread",
        type=number(0, 1000),
        metavar="X",
        help="of the pairs' centres: 2 (default) keeps pairs apart, and 0.6 crowds them",
    )
    add("--train-size", type=integer(30), metavar="N", help="training points (default: 3000)")
    options.add_training_flags(parser, _METHODS, calibrators=["auto"])
    execution.add_flags(parser)
    parser.set_defaults(**_DATA)
    flags = parser.parse_args(argv)
    settings = options.resolve_training(flags, _TRAINING)
    data = {name: getattr(flags, name) for name in _DATA}
    data |= {name: sorted(set(data[name])) for name in ("classes", "overlap")}
    changed = [
        name.replace("_", "") + "_".join(map(str, x if isinstance(x, list) else [x]))
        for name, x in data.items()
        if x != _DATA[name]
    ]
    out = flags.out or options.default_folder("-".join(["overlap", *changed]), settings)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._overlap.study import run_overlap_study

        run_overlap_study(out, data, settings, execution.start(flags))

    return run_command(parser, study)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

"""Shows Propositions 4.2 and 4.3 and Theorems 4.5 and 4.6 in numbers: expected KL against k."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.process import tune_process
from tsmix._src.console.command import Parser, integer, number, run_command
from tsmix._src.console.process import start_devices

_TRAINED_K = (2, 8, 32)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.theory", __doc__)
    add = parser.add_argument
    add(
        "--dims",
        nargs="+",
        type=int,
        choices=(1, 2, 3),
        default=[1, 2, 3],
        help="input dimensions (default: all three)",
    )
    add(
        "--k",
        nargs="+",
        type=integer(2),
        default=[2**power for power in range(1, 11)],
        metavar="K",
        help="numbers of classes (default: 2 4 8 ... 1024)",
    )
    add(
        "--alpha",
        nargs="+",
        type=number(0, 1),
        default=[0.25, 0.5, 0.75],
        metavar="X",
        help="the share of a class that does not overlap (default: 0.25 0.5 0.75)",
    )
    add(
        "--trained-k",
        nargs="*",
        type=integer(2),
        metavar="K",
        help="train MLPs at these k and the smallest alpha (default: those of 2 8 32 in --k)",
    )
    add("--seeds", type=integer(1), default=3, metavar="N", help="default: 3")
    add("--per-class", type=integer(20), default=100, metavar="N", help="training points (100)")
    add("--out", type=Path, default=Path("runs/theory"), metavar="DIR", help="default: runs/theory")
    flags = parser.parse_args(argv)
    trained = set(flags.k) & set(_TRAINED_K) if flags.trained_k is None else set(flags.trained_k)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._theory.study import Grid, run_theory_study

        start_devices()
        axes = map(sorted, (set(flags.dims), {*flags.k, *trained}, set(flags.alpha), trained))
        dims, ks, alphas, trained_ks = axes
        run_theory_study(
            flags.out, Grid(dims, ks, alphas, trained_ks, flags.seeds, flags.per_class)
        )

    return run_command(parser, study)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

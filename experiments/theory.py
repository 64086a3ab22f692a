"""Shows Propositions 4.2 and 4.3 and Theorems 4.5 and 4.6 in numbers: expected KL against k."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.execution import tune_process
from experiments._study.settings import add_number
from tsmix._src.console.command import Parser, integer, number, run_command
from tsmix._src.console.process import start_devices

_K = [2**power for power in range(1, 11)]
_TRAINED_K = {2, 8, 32}
_MAX_K, _MAX_TRAINED_K = 16_384, 1024  # at that k, the test logits are half a gigabyte


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.theory", __doc__)
    add = parser.add_argument
    add_number(parser, "--dims", integer(1, 3), [1, 2, 3], "input dimensions")
    add_number(parser, "--k", integer(2, _MAX_K), _K, "numbers of classes")
    text = "the share of a class that does not overlap"
    add_number(parser, "--alpha", number(0, 1), [0.25, 0.5, 0.75], text)
    add(
        "--trained-k",
        nargs="*",
        type=integer(2, _MAX_TRAINED_K),
        metavar="K",
        help="train MLPs at these k and the smallest alpha (default: those of 2 8 32 in --k)",
    )
    add_number(parser, "--seeds", integer(1), 3, "data sets at each point")
    add_number(parser, "--per-class", integer(20), 100, "training points")
    add("--out", type=Path, default=Path("runs/theory"), metavar="DIR", help="default: runs/theory")
    flags = parser.parse_args(argv)
    trained = set(flags.k) & _TRAINED_K if flags.trained_k is None else set(flags.trained_k)

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._theory import run_theory_study

        start_devices()
        axes = {"dims": flags.dims, "k": [*flags.k, *trained], "alpha": flags.alpha}
        grid = {name: sorted(set(values)) for name, values in axes.items()}
        sizes = {"trained_k": sorted(trained), "seeds": flags.seeds, "per_class": flags.per_class}
        run_theory_study(flags.out, grid | sizes)

    return run_command(parser, study)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())

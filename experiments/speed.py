"""Times tsmix beside its installed peers, in one run, and checks that their answers agree."""

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study.execution import keep_freed_memory
from experiments._study.settings import add_number
from tsmix._src.console.command import Parser, integer, run_command
from tsmix._src.console.tables import Part, markdown, print_report

_PARTS = ("library", "calibrators", "language", "start", "commands", "step", "images", "run")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.speed", __doc__)
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="labelled logits of 2, 10 or 100 classes, for calibrators, start and commands "
        "(default: simulated ones)",
    )
    add("--only", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    add("--baseline", type=Path, metavar="DIR", help="another checkout, for start, step and images")
    add_number(parser, "--repeats", integer(1), 5, "turns of each contender")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    flags = parser.parse_args(argv)
    if flags.baseline and not (flags.baseline / "tsmix" / "__main__.py").is_file():
        parser.error(f"--baseline: {flags.baseline} is not a checkout of tsmix")
    return run_command(parser, lambda: _benchmark(flags))


def _benchmark(flags: argparse.Namespace) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    from experiments._speed import first_calls, library, training
    from experiments._study.folder import environment

    report: list[Part] = []
    bench = first_calls.Bench(flags.files, flags.repeats)
    if "library" in flags.only:
        report += library.time_library(1_000_000, 10, flags.repeats)
        report += library.time_library(50_000, 1_000, flags.repeats)
    if "calibrators" in flags.only:
        report += first_calls.time_calibrators(bench)
    if "language" in flags.only:
        report += library.time_language_model(flags.repeats)
    if "start" in flags.only:
        report.append(first_calls.time_processes(bench, flags.baseline))
    if "commands" in flags.only:
        report.append(first_calls.time_commands(bench))
    # From here on as in the commands that train, for every contender.
    keep_freed_memory()
    time_step = functools.partial(
        training.time_training_step, repeats=flags.repeats, baseline=flags.baseline
    )
    if "step" in flags.only:
        report += time_step(10, 2, stock_flax=True)[0]
    if "images" in flags.only:
        tables, seconds = time_step(32, 10, stock_flax=False)
        report += [*tables, training.time_input_pipeline(seconds, flags.repeats)]
        report.append(training.measure_memory())
    if "run" in flags.only:
        report.append(training.time_whole_run())
    report.insert(0, ", ".join(f"{name} {value}" for name, value in environment().items()))
    if flags.markdown:
        print(markdown(report))
    else:
        print_report(report)


if __name__ == "__main__":
    sys.exit(main())

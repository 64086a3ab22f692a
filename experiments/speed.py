"""Times tsmix beside its installed peers, in one run, and checks that their answers agree."""

import os
import sys
from collections.abc import Sequence

from experiments._study.allocator import keep_freed_memory
from tsmix._src.console.command import Parser, integer, run_command
from tsmix._src.console.tables import Table, markdown, print_report

_PARTS = ("library", "calibrators", "language", "start", "commands", "step", "images", "run")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.speed", __doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    parser.add_argument("--repeats", type=integer(1), default=5, metavar="N", help="default: 5")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    flags = parser.parse_args(argv)

    def benchmark() -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
        from experiments._speed.calibrators import time_calibrators
        from experiments._speed.commands import time_commands, time_diagnosis
        from experiments._speed.first_calls import time_first_calls
        from experiments._speed.input_pipeline import time_input_pipeline
        from experiments._speed.language_model import time_language_model
        from experiments._speed.library import count_compilations, time_library
        from experiments._speed.own_process import measure_own_processes
        from experiments._speed.timing import installed
        from experiments._speed.training_step import TORCH_LAYOUTS, time_training_step
        from experiments._speed.whole_run import time_whole_run
        from experiments._study.folder import environment

        report: list[Table | str] = []
        if "library" in flags.only:
            report += time_library(1_000_000, 10, flags.repeats)
            report += time_library(50_000, 1_000, flags.repeats)
            report.append(count_compilations())
        if "calibrators" in flags.only:
            report += time_calibrators(flags.repeats)
        if "language" in flags.only:
            report += time_language_model(flags.repeats)
        if "start" in flags.only:
            report += time_first_calls(flags.repeats)
        if "commands" in flags.only:
            report += [time_commands(flags.repeats), time_diagnosis()]
        # From here on as in the commands that train, for every contender.
        keep_freed_memory()
        if "step" in flags.only:
            report += time_training_step(10, 2, flags.repeats, stock_flax=True)[0]
        if "images" in flags.only:
            tables, seconds = time_training_step(32, 10, flags.repeats, stock_flax=False)
            memory = measure_own_processes(["tsmix", *TORCH_LAYOUTS * installed("torch")])
            report += [*tables, time_input_pipeline(seconds, flags.repeats), memory]
        if "run" in flags.only:
            report += time_whole_run()
        report.insert(0, ", ".join(f"{name} {value}" for name, value in environment().items()))
        if flags.markdown:
            print(markdown(report))
        else:
            print_report(report)

    return run_command(parser, benchmark)


if __name__ == "__main__":
    sys.exit(main())

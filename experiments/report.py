"""Makes a study's tables and figures from the runs that have finished, and names the others."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tsmix._src.console.command import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.report", __doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="the study's output folder")
    out = parser.parse_args(argv).out

    def report() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from experiments._study import folder, results

        saved = folder.read_results(out)
        if saved["config"].get("experiment") not in ("gaussian", "benchmarks"):
            raise ValueError(f"{out} is not from experiments.gaussian or experiments.benchmarks")
        results.publish(out)

    return run_command(parser, report)


if __name__ == "__main__":
    sys.exit(main())

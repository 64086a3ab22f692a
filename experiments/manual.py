"""Makes the manual's tables and figures from the results.json files under docs/results."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tsmix._src.console.command import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.manual", __doc__)
    add = parser.add_argument
    add("root", nargs="?", type=Path, default=Path(), metavar="DIR", help="a clone (default: here)")
    add("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    add("--redraw", action="store_true", help="draw all figures again, as after a change of style")
    flags = parser.parse_args(argv)

    def build() -> None:
        if not (flags.root / "docs" / "_manual" / "build.py").is_file():
            raise ValueError(
                f"{flags.root.resolve()} is not a clone of tsmix; run this in one, or give its path"
            )
        sys.path.append(str(flags.root))  # the builder is not in the wheel
        from docs._manual.build import update

        update(flags.root, check=flags.check, redraw=flags.redraw)

    return run_command(parser, build, stopped="No file was left half written.")


if __name__ == "__main__":
    sys.exit(main())

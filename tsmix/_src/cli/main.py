"""The flags of the `tsmix` command. Nothing slow is imported until they are known to be good."""

import argparse
import importlib
import math
from collections.abc import Sequence

from tsmix import __version__
from tsmix._src.cli.command import Parser, integer, number, run_command

METHODS = ("temperature", "temperature_bias", "vector", "matrix", "isotonic", "histogram")
_FILE = ".npz, .npy, CSV, TSV, JSON Lines or Parquet, gzipped or not; - is standard input"


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    return run_command(
        lambda: importlib.import_module(f"tsmix._src.cli.{flags.command}").run(flags),
        stopped="No file was left half written.",
    )


def _parser() -> Parser:
    parser = Parser("tsmix", "Is temperature scaling enough for my model? Ask its predictions.")
    parser.add_argument("--version", action="version", version=f"tsmix {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    evaluate = command("evaluate", "score predictions, with intervals")
    _add_input(evaluate)
    evaluate.add_argument(
        "--mode",
        choices=("top_label", "positive_class"),
        default="top_label",
        help="score the largest probability (default), or that of the second of two classes",
    )

    fit = command("fit", "fit a calibrator to held-out predictions")
    _add_input(fit)
    fit.add_argument("--out", required=True, metavar="JSON", help="where to save the calibrator")
    fit.add_argument("--method", choices=METHODS, default=METHODS[0], help="default: temperature")

    apply = command("apply", "calibrate predictions, and keep the rest of their file")
    apply.add_argument("calibrator", metavar="CALIBRATOR", help="a file from tsmix fit")
    _add_input(apply)
    apply.add_argument("--out", required=True, help="in FILE's format; - is standard output")

    diagnose = command("diagnose", "compare calibrators, and say which one the model needs")
    _add_input(diagnose)
    add = diagnose.add_argument
    add("--test", metavar="FILE", help="score on these rows (default: cross-validate)")
    add("--test-labels", metavar="FILE", help="as --labels, for --test")
    add("--html", metavar="FILE", help="also write a self-contained report with diagrams")
    add(
        "--min-gain",
        type=number(1e-9, 1e9),
        default=0.01,
        metavar="NATS",
        help="the fall in NLL that matters (default: 0.01)",
    )
    return parser


def _add_input(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help=_FILE)
    add("--json", action="store_true", help="print one JSON object in place of the tables")
    add("--bins", type=integer(1, 10_000), default=15, metavar="N", help="of the ECE (default: 15)")
    add("--seed", type=integer(0), default=0, metavar="N", help="of resamples and folds")

    add = parser.add_argument_group("how to read FILE, where its names do not say").add_argument
    add("--kind", choices=("logits", "probs"), help="what the values are")
    add("--score-columns", nargs="+", default=(), metavar="NAME", help="one per class; * matches")
    add(
        "--label-column",
        dest="label_columns",
        nargs="+",
        default=(),
        metavar="NAME",
        help="the labels; several for one-hot rows or vote counts",
    )
    add("--labels", metavar="FILE", help="a file of its own that holds the labels")
    add("--classes", nargs="+", default=(), metavar="NAME", help="the classes' names, in order")
    add("--first-label", type=int, choices=(0, 1), default=0, help="what labels count from")

    add = parser.add_argument_group("rows that cannot be used as they are").add_argument
    add("--drop-missing", action="store_true", help="leave out rows with an empty, NA or NaN cell")
    add(
        "--missing-value",
        action="append",
        type=number(-math.inf, math.inf),
        default=[],
        metavar="X",
        help="a number that marks a missing cell",
    )
    add(
        "--ignore-label",
        action="append",
        default=[],
        metavar="LABEL",
        help="leave out rows with this label, such as -100",
    )
    add(
        "--clip",
        nargs="?",
        type=number(1e-30, 0.1),
        const=1e-6,
        metavar="P",
        help="raise every probability to at least P (default: 1e-6)",
    )

"""The `tsmix` command. Nothing slow is imported until its flags are known to be good."""

import importlib
from collections.abc import Sequence

import tsmix
from tsmix._src.cli.flags import add_input, add_method, add_min_gain, add_threshold, limit
from tsmix._src.console.command import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)

    def run() -> int | None:
        module = "calibrating" if flags.command in ("fit", "apply", "export") else "measuring"
        return getattr(importlib.import_module(f"tsmix._src.cli.{module}"), flags.command)(flags)

    return run_command(flags.parser, run, stopped="No file was left half written.")


def _parser() -> Parser:
    parser = Parser("tsmix", "Is temperature scaling enough for my model? Ask its predictions.")
    parser.add_argument("--version", action="version", version=f"tsmix {tsmix.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        own = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        own.set_defaults(parser=own)
        return own

    evaluate = command("evaluate", "score predictions, with intervals")
    add_input(evaluate, groups=True)
    evaluate.add_argument(
        "--fail-above",
        nargs="+",
        action="extend",
        type=limit,
        metavar="KEY=X",
        help="exit 1 if a figure is over its limit, as in ece=0.03 nll=0.5 event.ece=0.01",
    )

    fit = command("fit", "fit a calibrator to held-out predictions")
    add_input(fit)
    add_threshold(fit)
    fit.add_argument("--out", required=True, metavar="JSON", help="where to save the calibrator")
    add_method(fit)

    apply = command("apply", "calibrate predictions, and keep the rest of their file")
    apply.add_argument("calibrator", metavar="CALIBRATOR", help="a file from tsmix fit")
    add_input(apply)
    apply.add_argument("--out", required=True, help="in FILE's format; - is standard output")

    diagnose = command("diagnose", "compare calibrators, and say which one the model needs")
    add_input(diagnose, groups=True)
    add_threshold(diagnose)
    add_min_gain(diagnose)
    add = diagnose.add_argument
    add("--test", metavar="FILE", help="score on these rows (default: cross-validate)")
    add("--test-labels", metavar="FILE", help="as --labels, for --test")
    add("--html", metavar="FILE", help="also write a self-contained report with diagrams")

    compare = command("compare", "say which of two models is better, raw and calibrated")
    add_input(compare, "a", "b")
    add_min_gain(compare)
    add_method(compare)

    export = command("export", "write a calibrator as a model for ONNX runtimes")
    export.add_argument("calibrator", metavar="CALIBRATOR", help="a file from tsmix fit")
    export.add_argument("--out", required=True, metavar="ONNX", help="where to save the model")
    return parser

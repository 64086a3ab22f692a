"""The `tsmix` command's flags. Nothing slow is imported until they are known to be good."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import tsmix
from tsmix._src.console.command import Parser, integer, number, run_command

_FILE = ".npz, .npy, CSV, TSV, JSON or Parquet, gzipped or not; - is standard input"


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)

    def run() -> int | None:
        from tsmix._src.cli import commands

        return getattr(commands, flags.command)(flags)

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
    fit = command("fit", "fit a calibrator to held-out predictions")
    apply = command("apply", "calibrate predictions, and keep the rest of their file")
    diagnose = command("diagnose", "compare calibrators, and say which one the model needs")
    compare = command("compare", "say which of two models is better, raw and calibrated")
    monitor = command("monitor", "say whether new rows have moved, with no labels")
    export = command("export", "write a calibrator as a model for ONNX runtimes")

    for own in (apply, monitor, export):
        own.add_argument("calibrator", metavar="CALIBRATOR", help="a file from tsmix fit")
    for own in (evaluate, fit, apply, diagnose, compare):
        for name in ("a", "b") if own is compare else ("file",):
            own.add_argument(name, metavar=name.upper(), help=_FILE)
        _add_scoring(own)
        alone, calibrates = own is not compare, own not in (evaluate, compare)
        _add_reading(own, multilabel=alone, groups=alone, features=calibrates)
    monitor.add_argument("file", metavar="FILE", help=_FILE)
    _add_reading(monitor, multilabel=False, groups=True, features=True)
    for own in (evaluate, fit, apply, diagnose, compare, monitor):
        own.add_argument("--json", action="store_true", help="print one JSON object, and no tables")
    for own in (fit, apply, diagnose, monitor):
        own.add_argument("members", nargs="*", metavar="FILE", help="other models' predictions")
    for own in (diagnose, monitor):
        own.add_argument("--html", metavar="FILE", help="also write a page with plots")
    for own in (fit, diagnose):
        meaning = "at which you act (default: 0.5 for an event, or else 0.9)"
        own.add_argument("--threshold", type=number(0, 1), metavar="P", help=meaning)
    for own in (diagnose, compare):
        own.add_argument(
            "--min-gain",
            type=number(1e-9, 1e9),
            default=0.01,
            metavar="NATS",
            help="the fall in NLL that matters (default: 0.01)",
        )
    for own in (fit, compare):
        own.add_argument(
            "--method", choices=tsmix.CALIBRATORS, default="auto", help="default: auto"
        )

    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _pair}
    meaning = "exit 1 if a figure is over its limit, as in ece=0.03 nll=0.5 event.ece=0.01"
    evaluate.add_argument("--fail-above", **pairs, metavar="KEY=X", help=meaning)
    add = fit.add_argument_group("what to decide").add_argument
    add("--coverage", type=number(0, 1), metavar="P", help="sets that hold the truth so often")
    add("--per-class", action="store_true", help="cover so often within each class")
    add("--max-error", type=number(0, 1), metavar="P", help="abstain, to be wrong at most so often")
    add(
        "--costs", metavar="FILE", help="a CSV: a row for each true class, a column for each action"
    )
    meaning = "the real rates, if the rows were downsampled, as in fraud=0.002"
    fit.add_argument("--rates", **pairs, metavar="CLASS=P", help=meaning)
    monitor.add_argument("--out", metavar="JSON", help="if the rates moved, save one for the new")
    fit.add_argument("--out", required=True, metavar="JSON", help="where to save the calibrator")
    apply.add_argument("--out", required=True, help="in FILE's format; - is standard output")
    export.add_argument("--out", required=True, metavar="ONNX", help="where to save the model")
    export.add_argument("--onto", metavar="ONNX", help="a model, to append the calibrator to")
    export.add_argument(
        "--opset", type=integer(17), metavar="N", help="default: that of --onto, or else 21"
    )
    add = diagnose.add_argument
    add("--test", metavar="FILE", help="score on these rows (default: cross-validate)")
    add("--test-labels", metavar="FILE", help="as --labels, for --test")
    return parser


def _add_scoring(parser: Parser) -> None:
    add = parser.add_argument
    add("--bins", type=integer(1, 10_000), default=15, metavar="N", help="of the ECE (default: 15)")
    add("--seed", type=integer(0), default=0, metavar="N", help="of resamples and folds")
    add(
        "--mode",
        choices=("top_label", "positive_class"),
        default="top_label",
        help="score the largest probability (default), or that of the event",
    )


def _add_reading(parser: Parser, *, multilabel: bool, groups: bool, features: bool) -> None:
    """Each of these flags is an option of `read_predictions`, and `flags.reading` names them."""
    columns = parser.add_argument_group("how to read FILE, where its names do not say")
    add = columns.add_argument
    add("--kind", choices=("logits", "probs", "log_probs", "percent"), help="what the values are")
    add("--score-columns", nargs="+", metavar="NAME", help="one per class; * matches")
    add(
        "--label-column",
        dest="label_columns",
        nargs="+",
        metavar="NAME",
        help="the labels; several for one-hot rows or vote counts",
    )
    add("--labels", metavar="FILE", help="a file of labels, matched by id if there is one")
    add("--votes", action="store_true", help="read a row with several labels as votes")
    if multilabel:
        add("--multilabel", action="store_true", help="each column is its own yes-or-no forecast")
    add("--predicted-column", metavar="NAME", help="the predicted classes; none ignores them")
    add("--classes", nargs="+", metavar="NAME", help="the classes' names, in order")
    add("--trust-order", action="store_true", help="the order is right, however badly it fits")
    add("--positive-class", metavar="NAME", help="the event (default: the second of two classes)")
    add("--first-label", type=int, choices=(0, 1), default=0, help="what labels count from")
    add("--weight-column", metavar="NAME", help="the rows' weights")
    add("--no-weights", action="store_true", help="count each row once, despite a weight column")
    add("--counts", action="store_true", help="each weight is a number of observations")
    add("--case-column", metavar="NAME", help="rows that share this id are one case; or none")
    if groups:
        add("--by", metavar="COLUMN", help="each row's group; for monitor, its period")
    if features:
        add("--feature-columns", nargs="+", metavar="NAME", help="embeddings, to fit to; * matches")
    add("--class-axis", type=_axis, metavar="N", help="of an array of scores; none for a mask")
    add("--member-axis", type=int, metavar="N", help="of an ensemble's scores")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1251 or shift_jis")

    rows = parser.add_argument_group("rows that cannot be used as they are")
    add = rows.add_argument
    add("--drop-missing", action="store_true", help="leave out rows with an empty, NA or NaN cell")
    add(
        "--missing-value",
        action="append",
        type=number(-math.inf, math.inf),
        metavar="X",
        help="a number that marks a missing cell",
    )
    add(
        "--ignore-label",
        action="append",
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
    parser.set_defaults(reading=[x.dest for x in columns._group_actions + rows._group_actions])


def _axis(text: str) -> int | str:
    return text if text == "none" else integer(-32, 32)(text)


def _pair(text: str) -> tuple[str, float]:
    key, equals, value = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a number, as in ece=0.03")
    return key, number(0, 1e300)(value)

"""The flags that commands share: their files, how to read them, and how to score them."""

import argparse
import math

import tsmix
from tsmix._src.console.command import integer, number

_FILE = ".npz, .npy, CSV, TSV, JSON or Parquet, gzipped or not; - is standard input"


def add_input(parser: argparse.ArgumentParser, *files: str, groups: bool = False) -> None:
    """`files` name the arguments of a command that compares several; it has no --multilabel."""
    add = parser.add_argument
    for name in files or ["file"]:
        add(name, metavar=name.upper(), help=_FILE)
    add("--json", action="store_true", help="print one JSON object in place of the tables")
    add("--bins", type=integer(1, 10_000), default=15, metavar="N", help="of the ECE (default: 15)")
    add("--seed", type=integer(0), default=0, metavar="N", help="of resamples and folds")
    add(
        "--mode",
        choices=("top_label", "positive_class"),
        default="top_label",
        help="score the largest probability (default), or that of the event",
    )

    # Each flag of these two groups is an option of `read_predictions`.
    columns = parser.add_argument_group("how to read FILE, where its names do not say")
    add = columns.add_argument
    add("--kind", choices=("logits", "probs", "log_probs", "percent"), help="what the values are")
    add("--score-columns", nargs="+", default=(), metavar="NAME", help="one per class; * matches")
    add(
        "--label-column",
        dest="label_columns",
        nargs="+",
        default=(),
        metavar="NAME",
        help="the labels; several for one-hot rows or vote counts",
    )
    add("--labels", metavar="FILE", help="a file of labels, matched by id if there is one")
    add("--votes", action="store_true", help="read a row with several labels as votes")
    if not files:
        add("--multilabel", action="store_true", help="each column is its own yes-or-no forecast")
    add("--predicted-column", metavar="NAME", help="the predicted classes; none ignores them")
    add("--classes", nargs="+", default=(), metavar="NAME", help="the classes' names, in order")
    add("--trust-order", action="store_true", help="the order is right, however badly it fits")
    add("--positive-class", metavar="NAME", help="the event (default: the second of two classes)")
    add("--first-label", type=int, choices=(0, 1), default=0, help="what labels count from")
    add("--weight-column", metavar="NAME", help="the rows' weights")
    add("--no-weights", action="store_true", help="count each row once, despite a weight column")
    add("--counts", action="store_true", help="each weight is a number of observations")
    add("--case-column", metavar="NAME", help="rows that share this id are one case; or none")
    if groups:
        add("--by", metavar="COLUMN", help="also judge each group of rows")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1251 or shift_jis")

    rows = parser.add_argument_group("rows that cannot be used as they are")
    add = rows.add_argument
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
    parser.set_defaults(reading=[x.dest for x in columns._group_actions + rows._group_actions])


def add_method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", choices=tsmix.CALIBRATORS, default="auto", help="default: auto")


def add_threshold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=number(0, 1),
        metavar="P",
        help="at which you act (default: 0.5 for an event, or else 0.9)",
    )


def add_min_gain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-gain",
        type=number(1e-9, 1e9),
        default=0.01,
        metavar="NATS",
        help="the fall in NLL that matters (default: 0.01)",
    )


def limit(text: str) -> tuple[str, float]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not a limit such as ece=0.03")
    return key, number(0, 1e300)(value)

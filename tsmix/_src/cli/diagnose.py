"""`tsmix diagnose`."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tsmix._src.atomic import write_text
from tsmix._src.cli import files
from tsmix._src.cli.calibrate import class_order
from tsmix._src.cli.measure import measure
from tsmix._src.console.progress import stage
from tsmix._src.console.tables import Table
from tsmix._src.diagnosis.confusions import overlap_sentence
from tsmix._src.diagnosis.diagnose import Diagnosis, diagnose
from tsmix._src.diagnosis.held_out import BASELINE, label
from tsmix._src.io.predictions.contents import PredictionFile
from tsmix._src.io.predictions.source import display_name, naming
from tsmix._src.metrics.intervals import Interval
from tsmix._src.report.output import figure, show
from tsmix._src.status import FitStatus, status_name


def run(flags: argparse.Namespace) -> None:
    if flags.html is not None:
        files.require_output(flags, "html")
    if flags.test is None and flags.test_labels is not None:
        raise ValueError("--test-labels needs --test")
    options = files.read_options(flags)
    scored = data = files.read_labelled(flags.file, options, allow_impossible=True)
    files.require_all_classes(flags.file, data)
    notes, facts = [files.reading_note(flags.file, data)], files.reading_facts(data)
    test: tuple[Any, Any] = None, None
    if flags.test is not None:
        scored = files.read_labelled(
            flags.test,
            dataclasses.replace(options, labels=flags.test_labels),
            allow_impossible=True,
        )
        files.require_all_classes(flags.test, scored)
        with naming(flags.test):
            test = _in_order(scored, class_order(data.classes, data.scores.shape[1], scored))
        notes.append(files.reading_note(flags.test, scored))
        facts["test"] = files.reading_facts(scored)

    with stage("Comparing calibrators") as progress, naming(flags.file):
        result = diagnose(
            *data.for_fitting(),
            weights=data.weights,
            test_logits=test[0],
            test_labels=test[1],
            test_weights=None if flags.test is None else scored.weights,
            min_gain=flags.min_gain,
            num_bins=flags.bins,
            seed=flags.seed,
            on_progress=progress,
        )
    classes = data.classes or [str(x + flags.first_label) for x in range(data.scores.shape[1])]
    result = dataclasses.replace(result, reason=_reason(result, classes))
    status = FitStatus(int(result.fit.status))
    temperature = f"The temperature is {float(result.fit.temperature):.5g}. {status.message}"
    details = [*_tables(result, classes, flags), temperature]
    if flags.html is not None:
        from tsmix._src.report.page import diagnosis_page  # matplotlib is slow to import

        title = display_name(flags.file)
        write_text(flags.html, diagnosis_page(title, result, classes, [*details, *notes]))
    if flags.json:
        facts = measure(scored, flags.bins).metrics | _facts(result, classes) | facts
    show(flags, facts, [*notes, *details, f"Verdict: {result.verdict}. {result.reason}"])


def _reason(result: Diagnosis, classes: Sequence[str]) -> str:
    """With the classes' names for their numbers, and the flag to use."""
    numbered, named = (overlap_sentence(result.overlaps, x) for x in (range(len(classes)), classes))
    advice = f" Use --method {result.method}." * (result.method not in (None, BASELINE))
    return result.reason.removesuffix(numbered) + named + advice


def _in_order(data: PredictionFile, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logits, labels = data.for_fitting()
    return logits[:, order], np.argsort(order)[labels] if labels.ndim == 1 else labels[:, order]


def _tables(
    result: Diagnosis, classes: Sequence[str], flags: argparse.Namespace
) -> list[Table | str]:
    if not result.candidates:
        return []
    scores = [
        [
            re.sub("^(the|an?) ", "", label(name)).capitalize() + " *" * (not found.converged),
            *map(figure, (found.accuracy, found.nll, found.brier, found.ece)),
            "" if name == BASELINE else _with_interval(found.gain, 4),
        ]
        for name, found in result.candidates.items()
    ]
    pairs = [
        [
            classes[pair.predicted][:24],
            classes[pair.actual][:24],
            f"{pair.count:,.0f}",
            f"{pair.observed:.3f}",
            f"{pair.forecast:.3f}",
            _with_interval(pair.gap, 3),
        ]
        for pair in result.confusions
    ]
    rows = "test rows" if flags.test else "rows, cross-validated"
    limit = " * A fit found no finite optimum." * any(
        not x.converged for x in result.candidates.values()
    )
    return [
        Table(
            f"Held-out scores on {result.n:,} {rows}",
            ("", "Accuracy", "NLL", "Brier", "ECE", "NLL gain over temperature"),
            scores,
        ),
        f"Intervals are paired, at 95%. ECE is top-label, in {flags.bins} equal-width bins.{limit}",
        Table(
            "The most frequent mistakes, and what one temperature leaves wrong",
            ("Predicted", "Actual", "Rows", "Observed", "Forecast", "Left wrong"),
            pairs,
        ),
        "Of the rows predicted as the first class, Observed is the share that belong to the "
        "second, and Forecast is the mean probability that temperature scaling gives the second.",
    ]


def _with_interval(interval: Interval, digits: int) -> str:
    estimate, low, high = (f"{float(x):+.{digits}f}" for x in vars(interval).values())
    return f"{estimate} ({low} to {high})"


def _facts(result: Diagnosis, classes: Sequence[str]) -> dict[str, Any]:
    def plain(record: Any) -> dict[str, Any]:
        return {
            key: {k: float(v) for k, v in vars(value).items()}
            if isinstance(value, Interval)
            else value
            for key, value in vars(record).items()
            if key != "bins"
        }

    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "method": result.method,
        "temperature": float(result.fit.temperature),
        "status": status_name(result.fit.status),
        "held_out_rows": result.n,
        "candidates": {name: plain(found) for name, found in result.candidates.items()},
        "confusions": [
            plain(pair) | {"predicted": classes[pair.predicted], "actual": classes[pair.actual]}
            for pair in result.confusions
        ],
        "overlaps": [[classes[x] for x in pair] for pair in result.overlaps],
    }

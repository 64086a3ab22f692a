"""The samples that lm-evaluation-harness logs for a multiple-choice task.

Each option has a pair in `filtered_resps`: its log-likelihood, and whether it is the greedy text.
`target` is the right option's number in some tasks, and its text or its letter in others. The
harness's own `acc` tells which.
"""

import string
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tsmix._src.files import cells

SCORES = "filtered_resps"
_UNUSED = ("resps", "arguments", "metrics")
Record = dict[str, Any]


def rows(records: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    """With a list of scores, and the number of the right option as the target."""
    readings = []
    for number, record in enumerate(records(), 1):
        readings.append(_targets(record, _scores(record, number)))
    fits = np.array(readings) >= 0
    best = fits.sum(axis=0).argmax()
    if not fits[:, best].all():
        raise ValueError(
            f"the target of sample {fits[:, best].argmin() + 1} is not one option that bears out "
            "its acc; only tasks with one right option a question are read"
        )
    for number, (record, targets) in enumerate(zip(records(), readings, strict=True), 1):
        kept = {key: value for key, value in record.items() if key not in _UNUSED}
        if isinstance(kept.get("doc"), dict):  # whose lists could pass for ranked classes
            kept["doc"] = {key: x for key, x in kept["doc"].items() if not isinstance(x, list)}
        yield kept | {SCORES: _scores(record, number), "target": targets[best]}


def replaced(pairs: list[list[Any]], scores: list[float]) -> list[list[Any]]:
    for pair, score in zip(pairs, scores, strict=False):
        if not cells.is_gap(score):
            pair[0] = repr(score) if isinstance(pair[0], str) else score
    return pairs


def _scores(record: Record, number: int) -> list[float]:
    pairs = record.get(SCORES)
    if not (
        isinstance(pairs, list) and pairs[1:] and all(x and isinstance(x, list) for x in pairs)
    ):
        raise ValueError(
            f"sample {number} has no log-likelihoods of several options; run a task whose "
            "output_type is multiple_choice"
        )
    # For this metric the options come again, without the question.
    count = len(pairs) // 2 if "acc_mutual_info" in record else len(pairs)
    return [cells.number(pair[0]) for pair in pairs[:count]]


def _targets(record: Record, scores: list[float]) -> list[int]:
    """The right option by each reading of the target; -1 where that reading cannot be right."""
    target, acc = cells.label_text(record.get("target")), cells.number(record.get("acc"))
    top = int(np.argmax(scores))
    spellings = [list(map(str, range(len(scores)))), _options(record), list(string.ascii_uppercase)]
    found = [x.index(target) if target in x[: len(scores)] else -1 for x in spellings]
    found = [x if np.isnan(acc) or acc == (x == top) else -1 for x in found]
    # Where two prompts share an ending, that ending is the target, and only `acc` says more.
    return [*found, (top if acc else 1 - top) if len(scores) == 2 and acc in (0, 1) else -1]


def _options(record: Record) -> list[str]:
    """Each request is a prompt and an option's text: a list in old logs, and an object in new."""
    return [
        cells.label_text(text) for x in _values(record.get("arguments")) for text in _values(x)[1:2]
    ]


def _values(nested: Any) -> list[Any]:
    if isinstance(nested, dict):
        return list(nested.values())
    return nested if isinstance(nested, list) else []

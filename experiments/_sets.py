"""Our sets against MAPIE's after a temperature, from the same labelled rows, over many splits."""

import functools
import importlib.util
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

import tsmix
from experiments._study.protocols import Row
from tsmix._src.console.tables import Table

LEVEL = 0.95
OURS = "tsmix"
_SCORES = "lac", "aps", "raps", "top_k"
_FOR_THE_TEMPERATURE = 0.2  # one number needs few rows, which leaves MAPIE most of them
_FRESH_ROWS, _SHORTFALL = 2500, 0.005

Predict = Callable[[np.ndarray], np.ndarray]  # from logits to sets


def compare_sets(logits: np.ndarray, labels: np.ndarray, size: int, splits: int) -> list[Row]:
    """For each contestant: its means over the splits, and its median seconds."""
    fitters: dict[str, Callable[..., Predict]] = {OURS: _ours}
    if importlib.util.find_spec("mapie"):
        fitters |= {f"mapie-{score}": functools.partial(_mapie, score) for score in _SCORES}
    orders = [np.random.default_rng(split).permutation(len(labels)) for split in range(splits)]
    rows = []
    for name, fit in fitters.items():
        try:
            found = [_try(fit, logits, labels, x[:size], x[size:][:_FRESH_ROWS]) for x in orders]
            rows.append({"method": name} | _summary(np.array(found)))
        except ValueError as error:  # RAPS needs two rows of every class
            rows.append({"method": name, "coverage": 0, "refused": str(error)})
    return rows


def _try(fit: Callable, logits: Any, labels: Any, given: Any, fresh: Any) -> tuple[float, ...]:
    known, new = (logits[given], labels[given]), logits[fresh]
    start = time.perf_counter()
    predict = fit(*known)
    fitted = time.perf_counter()
    sets = predict(new)
    seconds = fitted - start, time.perf_counter() - fitted
    return sets[np.arange(len(fresh)), labels[fresh]].mean(), sets.sum(1).mean(), *seconds


def _summary(values: np.ndarray) -> Row:
    coverage, size, fitting, deciding = values.T
    return {
        "coverage": coverage.mean(),
        "size": size.mean(),
        "size_error": size.std() / np.sqrt(max(len(size) - 1, 1)),
        "fit_seconds": np.median(fitting),
        "decide_seconds": np.median(deciding),
    }


def _ours(logits: np.ndarray, labels: np.ndarray) -> Predict:
    calibrator = tsmix.fit_calibrator(logits, labels, coverage=LEVEL)
    return lambda new: tsmix.decide(calibrator, new).sets


def _mapie(score: str, logits: np.ndarray, labels: np.ndarray) -> Predict:
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Tempered(ClassifierMixin, BaseEstimator):
        def fit(self, logits: np.ndarray, labels: np.ndarray) -> "Tempered":
            self.classes_ = np.arange(logits.shape[1])
            self.temperature_ = tsmix.fit_temperature(logits, labels).temperature
            return self

        def predict(self, logits: np.ndarray) -> np.ndarray:
            return logits.argmax(1)

        def predict_proba(self, logits: np.ndarray) -> np.ndarray:
            return special.softmax(logits / self.temperature_, axis=1)

    first = round(_FOR_THE_TEMPERATURE * len(labels))
    model = Tempered().fit(logits[:first], labels[:first])
    peer = SplitConformalClassifier(model, LEVEL, score, random_state=0)
    peer.conformalize(logits[first:], labels[first:])
    options: Any = {"include_last_label": "randomized"}  # the smallest sets of APS and RAPS
    return lambda new: peer.predict_set(new, options)[1][:, :, 0]


def sets_table(rows: Sequence[Row], name_of: Callable[[str], str]) -> Table:
    """MAPIE's best is its score with the smallest sets, among those that cover."""
    body = []
    for ours in (row for row in rows if row["method"] == OURS):
        cell = [x for x in rows if (x["file"], x["fit_rows"]) == (ours["file"], ours["fit_rows"])]
        peers = [x for x in cell if x is not ours and x["coverage"] >= LEVEL - _SHORTFALL]
        line = [name_of(ours["file"]), f"{ours['fit_rows']:,}", *_cells(ours), "", "", "", ""]
        if peers:
            best = min(peers, key=lambda row: row["size"])
            score = best["method"].removeprefix("mapie-")
            line[4:] = score, *_cells(best), f"{ours['size'] / best['size']:.2f}"
        body.append(line)
    header = "", "Rows", "Covers", "Size", "MAPIE", "Covers", "Size", "Ratio"
    return Table(f"Sets at {LEVEL:.0%}: ours, and MAPIE's best score", header, body)


def _cells(row: Row) -> tuple[str, str]:
    return f"{row['coverage']:.1%}", f"{row['size']:.2f}±{row['size_error']:.2f}"

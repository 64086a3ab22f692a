"""Fits our calibrators and the peers' to the same rows, and scores them on rows that no fit saw."""

import functools
import importlib.metadata
import importlib.util
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special

import tsmix
from experiments._calibrators_report import (
    BASELINE,
    OUR_SETS,
    RIVAL,
    SETS_LEVEL,
    comparison_outputs,
)
from experiments._study import folder
from experiments._study.protocols import Row
from experiments._study.recipes import adam
from tsmix import models, theory, training
from tsmix._src.console.progress import meter

Labelled = dict[str, Any]  # logits, labels and perhaps weights
Apply = Callable[[np.ndarray], np.ndarray]  # from logits to logits, or to sets
Fitter = Callable[..., Apply]  # of those three

FLOOR = 1e-6  # that of tsmix's --clip
# probmetrics' methods for two classes and for more. Its authors advise the second pair, which is
# what their `LogisticCalibrator` runs.
_PROBMETRICS = {"probmetrics-svs": ("affine-scaling", "svs"), RIVAL: ("quadratic-scaling", "sms")}
_BETA = "probmetrics-beta"  # for two classes alone, and so only when --methods names it
_PEER_PACKAGES = {"probmetrics": "probmetrics", "sklearn": "scikit-learn"}
_MAPIE_SCORES = "lac", "aps", "raps", "top_k"
_FOR_THE_TEMPERATURE = 0.2  # one number needs few rows, which leaves MAPIE most of them
_ROWS, _TRAINING_ROWS, _FRESH_ROWS = 10_000, 7_500, 2500


def run_comparison(
    out: Path,
    files: Sequence[str],
    sizes: Mapping[str, list[int]],
    names: Sequence[str] | None,
    seed: int,
    splits: int,
) -> None:
    fitters = contestants()
    for name in names or ():
        if name not in fitters:
            raise ValueError(f"--methods takes {', '.join(fitters)}; not {name}")
    wanted = BASELINE, *(names or fitters.keys() - {_BETA})
    fitters = {name: fit for name, fit in fitters.items() if name in wanted}
    sources = _sources(files, seed)
    peers = {
        package: importlib.metadata.version(package)
        for prefix, package in _PEER_PACKAGES.items()
        if any(name.startswith(prefix) for name in fitters)
    }
    config: dict[str, Any] = {"experiment": "calibrators", "files": list(sources), **sizes}
    config |= {"methods": list(fitters), "seed": seed, "peers": peers, "floor": FLOOR}
    for path in files:  # a bad file stops the run before any work
        _read(path)
    rows: list[Row] = []
    sets: list[Row] = []
    work = len(sources) * (len(fitters) + splits)
    with folder.opened(out, config), meter(work) as progress:
        for file, load in sources.items():
            data = load()
            fitted, fresh = _split(data, sizes, seed)
            for name, fit in fitters.items():
                for part in fitted:
                    keys = {"file": file, "fit_rows": len(part["labels"]), "method": name}
                    rows.append(keys | _score(fit, part, fresh))
                progress.advance(f"{file}: {name}")
            for size in (len(part["labels"]) for part in fitted):
                found = _sets(data, size, splits)
                sets += [{"file": file, "fit_rows": size, "splits": splits} | x for x in found]
            progress.advance(f"{file}: sets", splits)
        results = folder.new_results(config, rows) | {"sets": sets}
        outputs = comparison_outputs(folder.write_results(out, results))
        outputs.write(out)
    outputs.show(out)


def _sources(files: Sequence[str], seed: int) -> Mapping[str, Callable[[], Labelled]]:
    if not files:
        return {name: functools.partial(make, seed) for name, make in OWN_MODELS.items()}
    paths = [Path(file).absolute() for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return {
        path.relative_to(root).as_posix(): functools.partial(_read, file)
        for path, file in zip(paths, files, strict=True)
    }


def _read(path: str) -> Labelled:
    data = tsmix.load_predictions(path)
    if len(data.get("labels", ())) < 2:
        raise ValueError(f"{path}: it needs a labelled row to fit to, and another to score on")
    if np.all(data.get("weights", 1) == 1):
        data.pop("weights", None)
    return {key: data[key] for key in ("logits", "labels", "weights") if key in data}


def _split(
    data: Labelled, sizes: Mapping[str, list[int]], seed: int
) -> tuple[list[Labelled], Labelled]:
    """The first rows of a shuffle at each size, and the rows that none of those hold."""
    order = np.random.default_rng(seed).permutation(len(data["labels"]))
    wanted = sizes["binary_fit_rows" if data["logits"].shape[1] == 2 else "fit_rows"]
    counts = sorted({min(size, len(order) // 2) for size in wanted})
    *fitted, fresh = (
        {name: array[rows] for name, array in data.items()}
        for rows in (*(order[:count] for count in counts), order[counts[-1] :])
    )
    return fitted, fresh


def _score(fit: Fitter, part: Labelled, fresh: Labelled) -> Row:
    try:
        start = time.perf_counter()
        apply = fit(**part)
        seconds = time.perf_counter() - start
        calibrated: Labelled = fresh | {"logits": apply(fresh["logits"])}
        return {"seconds": seconds} | tsmix.evaluate(**calibrated)
    except ValueError as error:
        return dict.fromkeys(("seconds", *tsmix.evaluate(**fresh))) | {"refused": str(error)}


def _sets(data: Labelled, size: int, splits: int) -> list[Row]:
    """Our sets against MAPIE's after a temperature, from the same labelled rows, over many splits.

    For each contestant: its means over the splits, and its median seconds. MAPIE takes one label a
    row and no weights, and a temperature no true class at zero.
    """
    logits, labels = data["logits"], data["labels"]
    if not splits or logits.shape[1] == 2 or labels.ndim > 1 or "weights" in data or size < 100:
        return []
    if np.isneginf(logits).any():
        logits = _logits(special.softmax(logits.astype(np.float64), axis=1))
    fitters: dict[str, Fitter] = {OUR_SETS: _our_sets}
    if importlib.util.find_spec("mapie"):
        fitters |= {f"mapie-{score}": functools.partial(_mapie, score) for score in _MAPIE_SCORES}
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
    with warnings.catch_warnings(action="ignore"):  # of classes that a split leaves without a row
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


def contestants() -> dict[str, Fitter]:
    found: dict[str, Fitter] = {x: functools.partial(_ours, x) for x in tsmix.CALIBRATORS}
    if importlib.util.find_spec("probmetrics"):
        found |= {x: functools.partial(_probmetrics, x) for x in (*_PROBMETRICS, _BETA)}
    if importlib.util.find_spec("sklearn"):
        found |= {f"sklearn-{x}": functools.partial(_sklearn, x) for x in ("sigmoid", "isotonic")}
    return found


def _ours(method: str, **rows: Any) -> Apply:
    calibrator = tsmix.fit_calibrator(**rows, method=method)
    return lambda new: np.asarray(tsmix.apply_calibrator(calibrator, new))


def _probmetrics(name: str, logits: np.ndarray, labels: np.ndarray, weights: Any = None) -> Apply:
    """Logistic calibration, with structured scaling (Berta, Holzmüller, Jordan and Bach)."""
    from probmetrics.calibrators import get_calibrator

    if labels.ndim > 1 or weights is not None:
        raise ValueError("it takes neither soft labels nor weights")
    if name == _BETA and logits.shape[1] > 2:
        raise ValueError("it takes two classes")
    for_two, for_more = _PROBMETRICS.get(name, ("beta", None))
    peer = get_calibrator(for_two if logits.shape[1] == 2 else for_more)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # scikit-learn's, to it
        peer.fit(_probs(logits), labels)
    return lambda new: _logits(peer.predict_proba(_probs(new)))


def _sklearn(method: str, logits: np.ndarray, labels: np.ndarray, weights: Any = None) -> Apply:
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator

    if labels.ndim > 1 or len(np.unique(labels)) < logits.shape[1]:
        raise ValueError("it takes hard labels, with every class among them")
    every = np.arange(len(labels))
    peer = CalibratedClassifierCV(
        FrozenEstimator(_estimator(logits)), method=method, cv=[(every, every)], ensemble=True
    )
    with warnings.catch_warnings(action="ignore"):  # that the frozen model takes no weights
        peer.fit(logits, labels, sample_weight=weights)
    return lambda new: _logits(peer.predict_proba(new))


def _our_sets(logits: np.ndarray, labels: np.ndarray) -> Apply:
    calibrator = tsmix.fit_calibrator(logits, labels, coverage=SETS_LEVEL)
    return lambda new: tsmix.decide(calibrator, new).sets


def _mapie(score: str, logits: np.ndarray, labels: np.ndarray) -> Apply:
    from mapie.classification import SplitConformalClassifier

    first = round(_FOR_THE_TEMPERATURE * len(labels))
    model = _estimator(logits, tsmix.fit_temperature(logits[:first], labels[:first]).temperature)
    peer = SplitConformalClassifier(model, SETS_LEVEL, score, random_state=0)
    peer.conformalize(logits[first:], labels[first:])
    options: Any = {"include_last_label": "randomized"}  # the smallest sets of APS and RAPS
    return lambda new: peer.predict_set(new, options)[1][:, :, 0]


def _estimator(logits: np.ndarray, temperature: Any = 1.0) -> Any:
    """scikit-learn reads its `decision_function`, and MAPIE its `predict_proba`."""
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Saved(ClassifierMixin, BaseEstimator):
        """A model whose inputs are its own predictions."""

        def fit(self, logits: np.ndarray, *_: object) -> "Saved":
            self.classes_ = np.arange(logits.shape[1])
            return self

        def predict(self, logits: np.ndarray) -> np.ndarray:
            return logits.argmax(1)

        def predict_proba(self, logits: np.ndarray) -> np.ndarray:
            return special.softmax(logits / temperature, axis=1)

        def decision_function(self, logits: np.ndarray) -> np.ndarray:
            scores = np.log(_probs(logits))
            return scores if scores.shape[1] > 2 else scores[:, 1] - scores[:, 0]

    return Saved().fit(logits)


def floored(probs: np.ndarray) -> np.ndarray:
    """Our methods smooth a row with an exact zero, so a peer's is mended too, going in and out.

    Other rows stay as they are: a floor on all of them would hide their tails from the peer alone.
    """
    probs = np.where((probs == 0).any(axis=1, keepdims=True), np.maximum(probs, FLOOR), probs)
    return probs / probs.sum(axis=1, keepdims=True)


def _probs(logits: np.ndarray) -> np.ndarray:
    return floored(special.softmax(logits.astype(np.float64), axis=1))


def _logits(probs: np.ndarray) -> np.ndarray:
    return np.log(floored(probs)).astype(np.float32)


def intervals(classes: int, seed: int) -> Labelled:
    """The paper's intervals at α = 0.25, under an interpolator of 100 points a class."""
    sample = functools.partial(theory.sample_overlapping, num_classes=classes, alpha=0.25)
    train_key, key = jax.random.split(jax.random.key(seed))
    train, (points, labels) = sample(train_key, 100 * classes), sample(key, _ROWS)
    logits = theory.nearest_neighbor_interpolator(*train, num_classes=classes)(points)
    return {"logits": np.asarray(logits, np.float32), "labels": labels}


def blobs(classes: int, swapped: float, d: int, seed: int) -> Labelled:
    """An MLP on unit Gaussians in 128 dimensions, where a share of labels goes to a partner."""
    random, count = np.random.default_rng(seed), _TRAINING_ROWS + _ROWS
    centres, blob = 0.6 * random.normal(size=(classes, 128)), random.integers(classes, size=count)
    inputs = (centres[blob] + random.normal(size=(count, 128))).astype(np.float32)
    labels = np.where(random.random(count) < swapped, blob ^ 1, blob)

    model, optimizer, key = models.MLP(classes, (512,)), adam(1e-3), jax.random.key(seed)
    state = training.train(
        key,
        training.make_train_step(model, optimizer, num_classes=classes, d=d),
        training.init_state(key, model, optimizer, inputs),
        inputs[:_TRAINING_ROWS],
        labels[:_TRAINING_ROWS],
        epochs=40,
        batch_size=125,
    )
    logits = training.predict(model, state.variables, inputs[_TRAINING_ROWS:])
    return {"logits": logits, "labels": labels[_TRAINING_ROWS:]}


def exact(classes: int, seed: int) -> Labelled:
    """A model that a temperature of 2 calibrates exactly, so that nothing can beat one."""
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(_ROWS, classes)).astype(np.float32)
    labels = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
    return {"logits": 2 * logits, "labels": labels}


# For a comparison that is given no files.
OWN_MODELS: dict[str, Callable[[int], Labelled]] = {
    "intervals, 100 classes": functools.partial(intervals, 100),
    "ERM MLP, 100 paired classes": functools.partial(blobs, 100, 0.25, 0),
    "Mixup MLP, 100 paired classes": functools.partial(blobs, 100, 0.25, 1),
    "exact temperature, 100 classes": functools.partial(exact, 100),
}

"""A calibrator for other rates of the classes, by Bayes' rule (Saerens et al., 2002)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsmix._src.calibrators.calibrator import Calibrator, require_calibrator
from tsmix._src.calibrators.summary import RATE_SCALE, RATE_SHIFT, Summary, probs_after
from tsmix._src.core import arguments, intake
from tsmix._src.core.predictions import Predictions
from tsmix._src.decisions.rules import THRESHOLDS, Rules


def summary_of(calibrator: Calibrator) -> Summary:
    require_calibrator(calibrator)
    if calibrator.multilabel:
        raise ValueError("class rates are for one label a row; fit one label without `multilabel`")
    if calibrator.summary is None:
        raise ValueError(
            "the calibrator has no summary of its fitting rows; fit it again, from a file or from "
            "NumPy arrays, and do not pass it through JAX"
        )
    return calibrator.summary


def as_rates(rates: Any, classes: tuple[str, ...], usual: np.ndarray) -> np.ndarray:
    """Classes that a mapping leaves out share the rest, in the proportions of the `usual` rates."""
    found = np.full(len(classes), np.nan)
    if isinstance(rates, Mapping):
        places = {intake.loosely(name): place for place, name in enumerate(classes)}
        places |= {name: place for place, name in enumerate(classes)}
        for name, rate in rates.items():
            place = places.get(str(name), places.get(intake.loosely(str(name))))
            if place is None:
                raise ValueError(
                    f"`rates` names {name!r}, but the classes are such as {classes[:2]}"
                )
            found[place] = arguments.bounded_scalar("`rates`", rate, 0, 1)
        rest = np.isnan(found)
        found[rest] = max(1 - found[~rest].sum(), 0) * usual[rest] / usual[rest].sum()
    else:
        found = np.asarray(arguments.as_floats("`rates`", rates), float)
    if found.shape != usual.shape or not (found.min() >= 0 and abs(found.sum() - 1) <= 1e-3):
        raise ValueError(f"`rates` must be {len(classes)} shares, one a class, that sum to 1")
    return found / found.sum()


def with_rates(calibrator: Calibrator, rates: np.ndarray, noise: float = 0) -> Calibrator:
    """It keeps its costs. The thresholds of its promises held for other rates, and go."""
    summary, dtype = summary_of(calibrator), arguments.wide_dtype(*calibrator.params.values())
    params = {name: x for name, x in calibrator.params.items() if name not in THRESHOLDS}
    params |= {name: np.asarray(value, dtype) for name, value in summary.stage(rates).items()}
    actions = calibrator.rules and calibrator.rules.actions
    return dataclasses.replace(
        calibrator,
        params=params,
        rules=Rules(actions=actions) if actions else None,
        summary=dataclasses.replace(summary, current=rates, current_noise=np.asarray(noise)),
    )


def reference_probs(calibrator: Calibrator, calibrated: np.ndarray) -> np.ndarray:
    """From the logits that it gave to the probabilities that its summary describes."""
    summary = summary_of(calibrator)
    stage = summary.stage(summary.rates)
    if RATE_SHIFT in calibrator.params:  # they have passed through such a stage already
        stage = {RATE_SCALE: 1, RATE_SHIFT: stage[RATE_SHIFT] - calibrator.params[RATE_SHIFT]}
    return probs_after(stage, calibrated)


class NewRates:
    """Known rates, for admitted rows whose own are not the real ones, as after downsampling."""

    def __init__(self, rates: Any, rows: Predictions) -> None:
        if rows.multilabel:
            raise ValueError("`rates` is for one label a row, and not for `multilabel`")
        weights = np.ones(len(rows.scores)) if rows.weights is None else rows.weights
        labels, size = rows.labels, rows.num_classes
        own = np.bincount(labels, weights, size) if labels.ndim == 1 else weights @ labels
        self.rates = as_rates(rates, rows.class_names, own + 1e-9 * own.sum())
        ratios = np.divide(self.rates, own, out=np.zeros(size), where=own > 0)
        if not ratios.any():
            raise ValueError("`rates` gives a rate of 0 to every class that has a row")
        self._ratios = (ratios / ratios.max()).clip(1e-12)

    def weighted(self, rows: Predictions) -> Predictions:
        """Some of those rows, as if they had been drawn at the real rates."""
        if rows.labels.ndim == 1:
            factors, labels = self._ratios[rows.labels], rows.labels
        else:
            factors = rows.labels @ self._ratios
            labels = (rows.labels * self._ratios / factors[:, None]).astype(rows.labels.dtype)
        weights = factors if rows.weights is None else factors * rows.weights
        return dataclasses.replace(rows, labels=labels, weights=weights)

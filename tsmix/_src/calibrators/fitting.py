"""The one way to fit every calibrator: in NumPy on the host, or as one JAX program."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tsmix._src.calibrators import multilabel
from tsmix._src.calibrators.calibrator import Calibrator, calibrate
from tsmix._src.calibrators.deciding import fit_with_rules
from tsmix._src.calibrators.folds import CrossValidation, deal, first_folds
from tsmix._src.calibrators.method import Fit, Method
from tsmix._src.calibrators.methods import CALIBRATORS, find_method
from tsmix._src.calibrators.methods.auto import ENOUGH_HELD
from tsmix._src.calibrators.rates import NewRates
from tsmix._src.calibrators.sample import Sample, Settings
from tsmix._src.calibrators.summary import summarise
from tsmix._src.calibrators.terms.fitting import Terms
from tsmix._src.calibrators.terms.inputs import PREFIX, has_inputs
from tsmix._src.core import arguments, intake, observations, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array, Params
from tsmix._src.core.dispatch import array_function, arrays_of, is_concrete, on_host, to_host
from tsmix._src.core.faults import checked
from tsmix._src.core.formulas import LEAST_MASK_GAP, cross_entropy, mask_gap
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import Observations, effective_rows
from tsmix._src.core.padding import padded
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.status import FitStatus
from tsmix._src.decisions.rules import ABSENT, as_rules
from tsmix._src.temperature import solver
from tsmix._src.temperature.fit import fit_rows

_NAMED = 5


def fit_calibrator(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    method: str = "auto",
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    classes: Sequence[object] | None = None,
    positive_class: int | None = None,
    cases: Any = None,
    counts: bool = False,
    coverage: float | None = None,
    per_class: bool = False,
    max_error: float | None = None,
    costs: Any = None,
    rates: Any = None,
    features: Any = None,
    groups: Any = None,
    member_axis: int | None = None,
    regularization: ArrayLike = 1.0,
    num_bins: int = 15,
    multilabel: bool = False,
) -> Calibrator:
    """Fits a map from logits to calibrated logits, on rows that the model was not trained on.

    Args:
      logits: `[..., K]`, `Probabilities` or `Predictions`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      method: One of `CALIBRATORS`. `"auto"` blends the others by cross-validation.
        `"temperature"` divides the logits by one number. `"curve"` bends all log-probabilities
        alike, and keeps the predicted class. `"overlap"` learns which classes share their mass.
        `"temperature_bias"` adds a bias per class, `"vector"` also a scale per class, and
        `"matrix"` also a term per pair of classes. `"isotonic"` regression and `"histogram"`
        binning give each class a free curve.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative `[...]`, in any unit. A row is one observation, whatever its weight.
      classes: The names of the columns. The calibrator keeps them, and matches columns by them.
      positive_class: The column that is the event. The calibrator keeps it.
      cases: An id for each row, or for each entry of the first axes, such as its patient. The rows
        of a case stay in one fold, and are one observation as far as they are alike.
      counts: Whether each weight is the number of observations that its row stands for. A table
        that has each prediction once with each of its labels is read so without being told.
      coverage: Asks for a set of classes for each row, which holds the true class so often.
      per_class: Whether that must hold within each class.
      max_error: Asks for an answer or an abstention. With 90% confidence, at most this share of the
        answers is wrong. For this and `coverage`, up to two thirds of the observations are kept
        from the calibrator, to set the thresholds.
      costs: Asks for the action of the least expected cost. It is `[true class, action]`: an array,
        or with names, a dict of dicts or a DataFrame.
      rates: The classes' real rates, as for `adapt`, where the rows have been downsampled.
      features: `[..., D]`, such as the model's last hidden layer.
      groups: Each row's group `[...]`, as text or numbers. Each gets terms of its own, as far as it
        proves to differ from the rest.
      member_axis: The axis of `logits` along which lie several models, seeds or prompts. This and
        the last two are needed again wherever the calibrator is applied.
      regularization: Multiplies the method's prior; 0 removes it. `"temperature"` has none.
      num_bins: The equal-width bins of `"histogram"`.
      multilabel: Whether each column is a yes-or-no forecast of its own. `logits` are then log-odds
        `[..., L]`, here and in `apply_calibrator`, and `labels` are 0 or 1 in the same shape. The
        method is shared by all labels. With any but `"temperature"`, each label first gets its own
        slope and bias, for which a rare label leans on the others.

    Returns:
      The calibrator, for `apply_calibrator`, `decide` and `save_calibrator`.

    Raises:
      ValueError: For a bad value, no example, or too few rows for a promise. With `"temperature"`,
        also for a true class of probability zero. Under a trace the arrays are NaN instead, and the
        status `INVALID`.
      TypeError: Under a trace, for `"auto"`, `cases`, several labels, a rule or another input.

    Warns:
      UserWarning: Naming the classes that have no row to fit to, or too few for `per_class`.

    Example:
      >>> import numpy as np, tsmix
      >>> logits, labels = [[4.0, 0.0]] * 800, [0, 1, 1, 1] * 200
      >>> calibrator = tsmix.fit_calibrator(logits, labels)
      >>> probs = np.exp(tsmix.apply_calibrator(calibrator, [4.0, 0.0]))
      >>> round(float(probs[1] / probs.sum()), 2)
      0.75
    """
    record, settings = as_method(method), as_settings(regularization, num_bins)
    known = {"classes": classes, "positive_class": positive_class, "cases": cases}
    known |= {"features": features, "groups": groups}
    given = intake.gathered(
        logits,
        labels=labels,
        mask=mask,
        weights=weights,
        counts=counts,
        multilabel=multilabel,
        **known,
    )
    given = given if member_axis is None else intake.with_members(given, member_axis)
    has_rules = per_class or any(x is not None for x in (coverage, max_error, costs, rates))
    needs_host = record.blend or has_rules or given.multilabel or given.cases is not None
    needs_host = needs_host or given.offered is not None or has_inputs(given)
    if needs_host and not is_concrete((given, settings)):
        raise TypeError(_why_not_traced(record))
    if needs_host or on_host(given, settings):
        rows = admit_for(record, given)
        fit = functools.partial(fit_with_terms, method=record, settings=to_host(settings))
        rules = as_rules(rows, coverage, per_class, max_error, costs)
        calibrator, _ = fit_with_rules(
            fit, rows, *rules, None if rates is None else NewRates(rates, rows)
        )
    else:
        calibrator = _fit_in_jax(given, record, settings)
    for note in class_notes(calibrator):
        warnings.warn(note, stacklevel=2)
    return calibrator


def as_method(name: str) -> Method:
    arguments.require_choice("method", name, CALIBRATORS)
    return find_method(name)


def as_settings(regularization: ArrayLike, num_bins: int) -> Settings:
    strength = arguments.bounded_scalar("regularization", regularization, 0)
    return Settings(strength, arguments.require_int("num_bins", num_bins, 1))


def admit_for(method: Method, given: Predictions) -> Predictions:
    return intake.admit(given, None, ("logits", "probs"), needs_support=method.is_plain)


def fit_with_terms(rows: Predictions, method: Method, settings: Settings) -> Calibrator:
    """For admitted rows, with any features, groups and members that they have."""
    if not has_inputs(rows):
        return fit_on_host(rows, method, settings)
    terms = terms_of(rows)
    calibrator = fit_on_host(terms.held_out, method, settings)
    params = calibrator.params | {PREFIX + name: x for name, x in terms.params.items()}
    return dataclasses.replace(calibrator, params=params, unseen=terms.unseen, inputs=terms.inputs)


def terms_of(rows: Predictions) -> Terms:
    with np.errstate(all="ignore"):
        return Terms(rows, sample_of(rows, Settings(), np.float32)[0])


def fit_on_host(rows: Predictions, method: Method, settings: Settings) -> Calibrator:
    """For admitted rows."""
    if rows.multilabel:
        return _fit_labels(rows, method, settings)
    with np.errstate(all="ignore"):  # as in JAX, infinities are values
        # One temperature costs little in float64, and is then exact.
        sample, gap = sample_of(
            rows, settings, arguments.wide_dtype(rows.scores) if method.is_plain else None
        )
        if method.blend is None:
            return calibrator_of(method.fit(sample), method, rows, sample, gap)
        folds = CrossValidation(
            sample, first_folds(deal(rows), sample.rows.weights, ENOUGH_HELD, 1)
        )
        return calibrator_of(folds.fit((method.name,), None), method, rows, sample, gap)


def sample_of(rows: Predictions, settings: Settings, dtype: Any = None) -> tuple[Sample, Array]:
    """Admitted rows as a fit takes them, with `-inf` for their masks; and `mask_gap`."""
    dtype = dtype or min(arguments.wide_dtype(rows.scores), arguments.jax_float())
    logits = rows.logits(dtype)
    gap = np.inf if rows.multilabel else mask_gap(logits)
    if gap < np.inf:
        logits = NUMPY.map_rows(lambda block: NUMPY.masked(block, gap), logits)
    weights, left_out = worth_of(rows, logits)
    labels = rows.labels.astype(dtype) if rows.labels.ndim > 1 else rows.labels
    plain = Predictions(logits, labels, weights=weights.astype(dtype), offered=rows.offered)
    return Sample(plain, left_out.astype(dtype), settings), gap


def worth_of(rows: Predictions, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows' weights in observations, and the weight of the observation that each is part of."""
    fits = []
    if rows.cases is not None and rows.multilabel:
        fits = [np.abs(np.tanh(logits / 2) + 1 - 2 * rows.labels).mean(1)]
    elif rows.cases is not None:
        fits = [np.exp(-NUMPY.map_rows(cross_entropy, logits, rows.labels))]
    return Observations.of(rows).worth(*fits)


def calibrator_of(
    fit: Fit, method: Method, rows: Predictions, sample: Sample, gap: Array
) -> Calibrator:
    params = {name: np.asarray(value) for name, value in method.compact(fit.params).items()}
    overflowed = any(np.isnan(value).any() for value in params.values())
    checked((None, np.bool_(not overflowed and fit.status != FitStatus.INVALID)), rows)
    if rows.offered is not None:
        params[ABSENT] = np.ones((), sample.dtype)
        if np.isneginf(sample.rows.scores[rows.offered]).any():  # so served zeros come as masks
            gap = sample.dtype.type(LEAST_MASK_GAP)
    if gap < np.inf and not method.is_plain:
        params["mask_gap"] = np.asarray(gap)
    names = rows.classes, rows.positive_class, _unseen(method, params, sample.seen)
    has_biases = method.blend is not None or "bias" in params
    with np.errstate(all="ignore"):
        summary = summarise(sample, functools.partial(calibrate, NUMPY, method, params), has_biases)
    status = np.int32(fit.status)
    return Calibrator(params, status, method.name, rows.num_classes, *names, summary=summary)


def class_notes(calibrator: Calibrator) -> list[str]:
    """On the classes that had no row to fit to, and those with too few for their own promise."""
    notes, pooled = [], calibrator.rules.pooled if calibrator.rules else ()
    if calibrator.unseen:
        which = "classes have no row to fit to"
        which = "labels never apply, or always do" if calibrator.multilabel else which
        listed = _listed(calibrator, calibrator.unseen)
        notes.append(f"These {which}, so they keep the model's own level: {listed}.")
    if pooled:
        notes.append(
            "These classes have too few rows for a promise of their own, so they share a "
            f"threshold: {_listed(calibrator, pooled)}."
        )
    return notes


def _listed(calibrator: Calibrator, columns: Sequence[int]) -> str:
    names = [calibrator.classes[x] if calibrator.classes else x for x in columns]
    listed = ", ".join(map(repr, names[:_NAMED]))
    return f"{listed} and {len(names) - _NAMED:,} more" if names[_NAMED:] else listed


def _unseen(method: Method, params: Params, seen: Array) -> tuple[int, ...]:
    """A method that treats all classes alike learns about each from the others."""
    has_terms = method.blend or method.has_class_terms(params)
    return tuple(np.flatnonzero(~np.asarray(seen)).tolist()) if has_terms else ()


def _why_not_traced(method: Method) -> str:
    if method.blend is None:
        return "all but logits, labels, mask and weights run on the host; fit outside jit and vmap"
    traceable = ", ".join(repr(name) for name in CALIBRATORS if find_method(name).blend is None)
    return (
        f"method={method.name!r}, the default, cross-validates on the host, and cannot be fitted "
        f"under jit, vmap or grad. These methods can: {traceable}. Or fit it outside them, and "
        "apply_calibrator will work in all three"
    )


def _fit_labels(rows: Predictions, method: Method, settings: Settings) -> Calibrator:
    with np.errstate(all="ignore"):
        worth = sample_of(rows, settings)[0].rows
        columns = dataclasses.replace(
            rows, scores=worth.scores, kind="logits", weights=worth.weights
        )
        terms, cells, unseen = multilabel.pool(columns, method, float(settings.regularization))
    shared = fit_on_host(cells, method, settings)
    params = {name: x for name, x in shared.params.items() if name != "mask_gap"} | terms
    return Calibrator(
        params, shared.status, method.name, rows.num_classes, rows.classes, None, unseen
    )


def _fit_in_jax(given: Predictions, method: Method, settings: Settings) -> Calibrator:
    examples, counts = intake.prepare(given, None), given.counts
    size = examples.num_classes
    names = intake.as_names(given.classes, size), intake.as_positive_class(given, size)
    if examples.weights is not None and is_concrete(examples) and not method.is_plain:
        weights = np.asarray(examples.weights)
        counts = (counts or observations.are_whole(weights)) and admit_for(method, given).counts
    elif counts and examples.weights is None:
        observations.require_counts(None)
    params, status, seen = _fit_kernel(method, padded(examples), settings, bool(counts))
    checked((params, status != FitStatus.INVALID), examples, needs_support=method.is_plain)
    if not is_concrete(status):
        return Calibrator(params, status, method.name, size, *names)
    if is_concrete(params):
        params = method.compact(params)
        if params.get("mask_gap") == np.inf:
            del params["mask_gap"]
    return Calibrator(params, status, method.name, size, *names, _unseen(method, params, seen))


@array_function(static_argnums=(0, 3))
def _fit_kernel(
    method: Method, examples: Predictions, settings: Settings, counts: bool
) -> tuple[Params, Array, Array]:
    rows = examples.logit_rows()
    xp, logits, weights = arrays_of(rows.scores), arguments.widen(rows.scores), rows.weights
    if method.is_plain:  # which can be differentiated, and refuses a masked label
        found = fit_rows(rows)
        return {"temperature": found.temperature}, found.status, xp.ones(rows.num_classes, bool)
    strength, gap = settings.regularization, mask_gap(logits)
    valid = solver.survey_rows(rows).valid & ((strength == 0) | validity.is_positive(strength))
    if not counts:
        weights = weights * (effective_rows(weights) / weights.sum())
    rows = dataclasses.replace(rows, scores=xp.masked(logits, gap), weights=weights)
    sample = Sample(rows, xp.minimum(weights, 1) if counts else weights, settings)
    params, status, _ = method.fit(sample)
    for value in params.values():
        valid &= ~xp.isnan(value).any()
    status = validity.first_status((~valid, FitStatus.INVALID), default=status)
    return validity.poison(params, valid) | {"mask_gap": gap}, status, sample.seen

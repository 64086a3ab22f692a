"""Answers whether one temperature is enough for a model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.audit.audit import EventMode, Scope, kept_groups
from tsmix._src.audit.rows import Rows, host_rows
from tsmix._src.calibrators import kernels, tempering
from tsmix._src.calibrators.fits.multilabel import pooled_cells
from tsmix._src.calibrators.folds import FOLDS, deal
from tsmix._src.calibrators.record import Settings
from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.diagnosis import held_out
from tsmix._src.diagnosis.candidates import try_candidates
from tsmix._src.diagnosis.confusions import overlap_sentence
from tsmix._src.diagnosis.effects import with_effects
from tsmix._src.diagnosis.result import Diagnosis
from tsmix._src.diagnosis.sample import random_folds, sample, sample_labels
from tsmix._src.diagnosis.verdict import decide, too_few
from tsmix._src.metrics.scores import accuracy
from tsmix._src.padding import padded
from tsmix._src.temperature import TemperatureFit, fit_temperature

# Past so many logits, a fold of so many rows is scored alone, in a third of the time.
_COSTLY, _AMPLE_FOLD = 10**7, 5000


def diagnose(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    test_logits: ArrayLike | None = None,
    test_labels: ArrayLike | None = None,
    test_mask: ArrayLike | None = None,
    test_weights: ArrayLike | None = None,
    groups: Any = None,
    multilabel: bool = False,
    positive_class: int | None = None,
    classes: Sequence[object] | None = None,
    mode: EventMode = "top_label",
    threshold: float | None = None,
    min_gain: float = 0.01,
    num_bins: int = 15,
    seed: int = 0,
    on_progress: Callable[[float], None] | None = None,
) -> Diagnosis:
    """Compares the raw model, every calibrator and the class frequencies on held-out rows.

    It runs on the host and cannot be jitted. Of a large input it takes a random 50,000 rows: more
    below 40 classes, and fewer above 1,000. With under two rows a class, as for a language model,
    it tries only the calibrators that have no parameters per class.

    Args:
      logits: `[..., K]`, of rows that the model was not trained on.
      labels: Integers `[...]` or soft labels `[..., K]`.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative `[...]`, in any unit. A row is one observation whatever its weight,
        unless the rows are a table of counts: each prediction once with each of its labels.
      test_logits: Rows to score on. Without them, five-fold cross-validation is used; with
        over ten million logits in 25,000 rows or more, only its first fold.
      test_labels: Their labels.
      test_mask: Their mask.
      test_weights: Their weights.
      groups: The group of each row that is scored: of the test rows, if there are any.
      multilabel, positive_class, classes, mode: As for `audit`.
      threshold: The probability at which predictions are acted on. By default it is 0.5 for an
        event or a label, and 0.9 for the predicted class.
      min_gain: The fall in NLL that matters, in nats; or 5% of the NLL, if that is less.
      num_bins: For the ECE and the diagrams, which do not affect the verdict.
      seed: For the folds.
      on_progress: Called with the share of the work that is done.

    Returns:
      The verdict, with the scores behind it.

    Raises:
      ValueError: For a bad value or no example, in either set of rows.

    Example:
      >>> import tsmix
      >>> tsmix.diagnose([[2.0, 0.0], [0.0, 1.0]], [0, 0]).verdict
      'too_few_rows'
    """
    min_gain = float(arguments.positive_scalar("min_gain", min_gain))
    arguments.require_int("num_bins", num_bins, 1)
    random = np.random.default_rng(arguments.require_int("seed", seed, 0))
    if threshold is not None:
        arguments.bounded_scalar("threshold", threshold, 0, 1)
    data = _sample((logits, labels, mask, weights), multilabel, random, fit=True)
    if any(x is not None for x in (test_logits, test_labels, test_mask, test_weights)):
        if test_logits is None or test_labels is None:
            raise ValueError("test_logits and test_labels must be given together")
        try:
            scored = _sample(
                (test_logits, test_labels, test_mask, test_weights), multilabel, random
            )
        except ValueError as error:
            raise ValueError(f"in the test rows, {error}") from None
    else:
        data, scored = _split_if_large(data, seed)
    rows, (count, size) = scored.rows, scored.rows.scores.shape
    if size != data.rows.scores.shape[1]:
        raise ValueError(f"test_logits has {size} classes, not {data.rows.scores.shape[1]}")
    groups = kept_groups(groups, labels if test_labels is None else test_labels, rows, scored.kept)
    scope = Scope.of(rows, classes, mode, positive_class, num_bins, groups)

    for part in (data.rows, rows):
        if early := too_few(len(part.labels), round(_mistakes(part), 2)):
            result = Diagnosis(early[0], early[2], None, count, data.fit, {}, ())
            return with_effects(result, rows, None, scope, threshold, seed)

    trial = _trial(data.rows, None if rows is data.rows else rows.scores, seed)
    losses, candidates, found = try_candidates(trial, rows, scope, on_progress or (lambda _: None))
    verdict, method, reason = decide(losses, np.asarray(rows.weights), min_gain)
    if len(data.rows.labels) < 2 * size and not multilabel:
        reason += " With under two rows a class, no calibrator with terms per class was tried."
    reason += overlap_sentence(found["overlaps"], scope.classes)
    result = Diagnosis(verdict, reason, method, count, data.fit, candidates, **found)
    calibrated = method and dataclasses.replace(rows, scores=trial.predict(method)[0])
    return with_effects(result, rows, calibrated or None, scope, threshold, seed)


class _Sample(NamedTuple):
    rows: Rows
    kept: np.ndarray  # which of the caller's rows
    fit: Any  # the temperature of them all, if asked for


def _sample(
    arrays: tuple[Any, Any, Any, Any],
    multilabel: bool,
    random: np.random.Generator,
    fit: bool = False,
) -> _Sample:
    if multilabel:
        columns, valid = host_rows(*arrays, multilabel=True)
        some, kept = sample_labels(columns, random)
        return _Sample(some, valid[kept], _temperature_of_labels(columns) if fit else None)
    examples = prepare(*arrays)
    rows = kernels.weighted_rows(padded(examples))
    rows = checked((rows, kernels.are_valid(rows, Settings())), examples)
    temperature = _temperature(rows) if fit else None
    rows, kept = sample(rows, random)
    return _Sample(Rows("logits", rows.scores, rows.labels, rows.weights), kept, temperature)


def _temperature(rows: Examples) -> TemperatureFit:
    possible, _ = tempering.without_impossible(rows, Settings())
    return fit_temperature(possible.scores, possible.labels, weights=possible.weights)


def _temperature_of_labels(rows: Rows) -> TemperatureFit:
    weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights
    logits, labels, weights = pooled_cells(rows.scores, rows.labels, weights, sampled=False)
    return _temperature(Examples(logits, labels, None, weights, "logits"))


def _mistakes(rows: Rows) -> float:
    if rows.multilabel:
        return float(np.abs((rows.scores > 0) - rows.labels).sum())
    return len(rows.labels) * (1 - float(accuracy(rows.scores, rows.labels)))


def _examples(rows: Rows) -> Examples:
    return Examples(rows.scores, rows.labels, None, rows.weights, "logits")


def _split_if_large(data: _Sample, seed: int) -> tuple[_Sample, _Sample]:
    """The rows to fit to and those to score on, which are the same for cross-validation."""
    rows = data.rows
    if rows.multilabel or rows.scores.size <= _COSTLY or len(rows.labels) < FOLDS * _AMPLE_FOLD:
        return data, data
    held = deal(_examples(rows), seed)[0] > 0
    rest, fold = (_Sample(rows.take(x), data.kept[x], data.fit) for x in (~held, held))
    return rest, fold


def _trial(rows: Rows, test: np.ndarray | None, seed: int) -> held_out.Trial:
    examples = _examples(rows)
    if rows.multilabel:
        held = random_folds(examples.weights, np.random.default_rng(seed))
        return held_out.LabelTrial(examples, held, test)
    return held_out.Trial(examples, deal(examples, seed), test)

"""Answers whether one temperature is enough for a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tsmix._src.calibrators import kernels, tempering
from tsmix._src.calibrators.folds import CrossValidation, deal
from tsmix._src.calibrators.record import Settings
from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.diagnosis import held_out
from tsmix._src.diagnosis.confusions import Confusion, Mistakes, overlap_sentence
from tsmix._src.diagnosis.paired import difference_interval
from tsmix._src.diagnosis.sample import sample
from tsmix._src.diagnosis.verdict import Verdict, decide, too_few
from tsmix._src.losses import softmax_cross_entropy
from tsmix._src.metrics.binned import expected_calibration_error
from tsmix._src.metrics.bins import ReliabilityBins, reliability_bins
from tsmix._src.metrics.intervals import Interval
from tsmix._src.metrics.scores import accuracy, brier_score
from tsmix._src.temperature import TemperatureFit, fit_temperature

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidate:
    """One predictor's scores on the held-out rows.

    Attributes:
      accuracy: As `tsmix.accuracy`.
      nll: Likewise.
      brier: Likewise.
      ece: Likewise; top-label.
      gain: How much lower its NLL is than temperature scaling's, with a paired 95% interval.
      bins: Its reliability diagram.
      converged: Whether all of its fits found a finite optimum.
    """

    accuracy: float
    nll: float
    brier: float
    ece: float
    gain: Interval
    bins: ReliabilityBins
    converged: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`.

    Attributes:
      verdict: `"calibrated"`, `"temperature_suffices"`, `"needs_richer_calibrator"`,
        `"uninformative"` or `"too_few_rows"`.
      reason: Why, in a sentence or two.
      method: The method to give `fit_calibrator`, where the verdict calls for one.
      n: The held-out rows.
      fit: The temperature of all calibration rows, less any whose true class has probability 0.
      candidates: By name: `"raw"`, each calibrator that serves so many rows and classes, and
        `"class_frequencies"`. Empty if there are too few rows or mistakes to fit to.
      confusions: The most frequent mistakes first.
      overlaps: The pairs of classes that are taken for each other far more often than a temperature
        forecasts, the clearest first.
    """

    verdict: Verdict = dataclasses.field(metadata=_STATIC)
    reason: str = dataclasses.field(metadata=_STATIC)
    method: str | None = dataclasses.field(metadata=_STATIC)
    n: int
    fit: TemperatureFit
    candidates: dict[str, Candidate]
    confusions: tuple[Confusion, ...]
    overlaps: tuple[tuple[int, int], ...] = dataclasses.field(default=(), metadata=_STATIC)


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
      test_logits: Rows to score on. Without them, five-fold cross-validation is used.
      test_labels: Their labels.
      test_mask: Their mask.
      test_weights: Their weights.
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
    fit, data = _fit_and_sample(_valid_rows(logits, labels, mask, weights), random)
    test = _test_rows(test_logits, test_labels, test_mask, test_weights, random)
    scored = data if test is None else test
    count, size = scored.scores.shape
    if size != data.num_classes:
        raise ValueError(f"test_logits has {size} classes, not {data.num_classes}")
    for rows in (data, scored):
        mistakes = len(rows.labels) * (1 - float(accuracy(rows.scores, rows.labels)))
        if early := too_few(len(rows.labels), round(mistakes, 2)):
            return Diagnosis(early[0], early[2], None, count, fit, {}, ())

    folds = CrossValidation(data, Settings(), deal(data, seed))
    names, report = held_out.candidates(len(data.labels), size), on_progress or (lambda _: None)
    losses: dict[str, np.ndarray] = {}
    scores: dict[str, dict[str, Any]] = {}
    for index, name in enumerate(names):
        predictions, converged = held_out.predict_held_out(
            name,
            folds,
            None if test is None else test.scores,
            lambda share, done=index: report((done + share) / len(names)),  # type: ignore[misc]
        )
        row_losses, means, bins = _score(predictions, scored.labels, scored.weights, num_bins)
        losses[name] = np.asarray(row_losses, np.float64)
        scores[name] = {key: float(value) for key, value in means.items()}
        scores[name] |= {"bins": bins, "converged": converged}
        if name == held_out.BASELINE:
            found = Mistakes(scored, predictions)
            confusions, overlaps = found.most_frequent(), found.overlaps()
            del found
        report((index + 1) / len(names))
    candidates = {
        name: Candidate(
            nll=float(np.average(losses[name], weights=scored.weights)),
            gain=difference_interval(losses[held_out.BASELINE], losses[name], scored.weights),
            **scores[name],
        )
        for name in names
    }
    verdict, method, reason = decide(losses, scored.weights, min_gain)
    if len(data.labels) < 2 * size:
        reason += " With under two rows a class, no calibrator with terms per class was tried."
    reason += overlap_sentence(overlaps, range(size))
    return Diagnosis(verdict, reason, method, count, fit, candidates, confusions, overlaps)


def _valid_rows(*arrays: Any) -> Examples:
    examples = prepare(*arrays)
    rows = kernels.weighted_rows(examples)
    return checked((rows, kernels.are_valid(rows, Settings())), examples)


def _fit_and_sample(rows: Examples, random: np.random.Generator) -> tuple[TemperatureFit, Examples]:
    possible, _ = tempering.without_impossible(rows, Settings())
    fit = fit_temperature(possible.scores, possible.labels, weights=possible.weights)
    return fit, sample(rows, random)


def _test_rows(
    logits: Any, labels: Any, mask: Any, weights: Any, random: np.random.Generator
) -> Examples | None:
    if all(array is None for array in (logits, labels, mask, weights)):
        return None
    if logits is None or labels is None:
        raise ValueError("test_logits and test_labels must be given together")
    try:
        return sample(_valid_rows(logits, labels, mask, weights), random)
    except ValueError as error:
        raise ValueError(f"in the test rows, {error}") from None


@jax.jit(static_argnums=3)
def _score(logits: jax.Array, labels: jax.Array, weights: jax.Array, num_bins: int) -> tuple:
    scores = {
        "accuracy": accuracy(logits, labels, weights=weights),
        "brier": brier_score(logits, labels, weights=weights),
        "ece": expected_calibration_error(logits, labels, weights=weights, num_bins=num_bins),
    }
    bins = reliability_bins(logits, labels, weights=weights, num_bins=num_bins)
    return softmax_cross_entropy(logits, labels), scores, bins

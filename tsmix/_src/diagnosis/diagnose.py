"""Answers whether one temperature is enough for a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import prepare
from tsmix._src.diagnosis import held_out
from tsmix._src.diagnosis.confusions import Confusion, as_interval, find_confusions
from tsmix._src.diagnosis.held_out import Labelled
from tsmix._src.diagnosis.verdict import Verdict, decide, too_few
from tsmix._src.losses import softmax_cross_entropy
from tsmix._src.metrics.binned import expected_calibration_error
from tsmix._src.metrics.bins import ReliabilityBins, reliability_bins
from tsmix._src.metrics.intervals import Interval
from tsmix._src.metrics.scores import accuracy, brier_score
from tsmix._src.temperature import TemperatureFit, fit_temperature

# More rows than this would sharpen no verdict, and only take longer.
_MAX_VALUES, _ALWAYS_USED_ROWS = 2_000_000, 50_000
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
      fit: The temperature of all calibration rows.
      candidates: By name: `"raw"`, each calibrator, and `"class_frequencies"`. Empty if there are
        too few rows or mistakes to fit to.
      confusions: The most frequent mistakes first.
    """

    verdict: Verdict = dataclasses.field(metadata=_STATIC)
    reason: str = dataclasses.field(metadata=_STATIC)
    method: str | None = dataclasses.field(metadata=_STATIC)
    n: int
    fit: TemperatureFit
    candidates: dict[str, Candidate]
    confusions: tuple[Confusion, ...]


def diagnose(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    test_logits: ArrayLike | None = None,
    test_labels: ArrayLike | None = None,
    min_gain: float = 0.01,
    num_bins: int = 15,
    seed: int = 0,
    on_progress: Callable[[float], None] | None = None,
) -> Diagnosis:
    """Compares the raw model, every calibrator and the class frequencies on held-out rows.

    It runs on the host and cannot be jitted. Of a large input it takes a random 50,000 rows, or
    2,000,000 values if that is more. Matrix scaling is left out above 200 classes.

    Args:
      logits: `[..., K]`, of rows that the model was not trained on.
      labels: Integers `[...]` or soft labels `[..., K]`.
      test_logits: Rows to score on. Without them, five-fold cross-validation is used.
      test_labels: Their labels.
      min_gain: The fall in NLL that matters, in nats; or 5% of the NLL, if that is less.
      num_bins: For the ECE and the diagrams, which do not affect the verdict.
      seed: For the folds.
      on_progress: Called with the share of the work that is done.

    >>> import tsmix
    >>> tsmix.diagnose([[2.0, 0.0], [0.0, 1.0]], [0, 0]).verdict
    'too_few_rows'
    """
    min_gain = float(arguments.positive_scalar("min_gain", min_gain))
    arguments.require_int("num_bins", num_bins, 1)
    if (test_logits is None) != (test_labels is None):
        raise ValueError("test_logits and test_labels must be given together")
    random = np.random.default_rng(arguments.require_int("seed", seed, 0))
    fit, data = fit_temperature(logits, labels), _sample(logits, labels, random)
    test, num_classes = None, data[0].shape[1]
    if test_logits is not None and test_labels is not None:
        try:
            fit_temperature(test_logits, test_labels)  # names any bad row
        except ValueError as error:
            raise ValueError(f"in the test rows, {error}") from None
        test = _sample(test_logits, test_labels, random)
        if test[0].shape[1] != num_classes:
            raise ValueError(f"test_logits has {test[0].shape[1]} classes, not {num_classes}")
    raw, truth = test or data
    for rows in filter(None, (data, test)):
        mistakes = round(len(rows[1]) * (1 - float(accuracy(*rows))), 2)
        if early := too_few(len(rows[1]), num_classes, mistakes):
            return Diagnosis(early[0], early[2], None, len(raw), fit, {}, ())

    names, report = held_out.candidates(num_classes), on_progress or (lambda _: None)
    losses: dict[str, np.ndarray] = {}
    scored: dict[str, dict[str, Any]] = {}
    for index, name in enumerate(names):
        predictions, converged = held_out.predict_held_out(
            name,
            data,
            test,
            lambda share, done=index: report((done + share) / len(names)),  # type: ignore[misc]
        )
        row_losses, scores, bins = _score(predictions, truth, num_bins)
        losses[name] = np.asarray(row_losses, np.float64)
        scored[name] = {key: float(value) for key, value in scores.items()}
        scored[name] |= {"bins": bins, "converged": converged}
        if name == "temperature":
            confusions = find_confusions(raw, predictions, truth)
        report((index + 1) / len(names))
    candidates = {
        name: Candidate(
            nll=float(losses[name].mean()),
            gain=as_interval(losses["temperature"] - losses[name]),
            **scored[name],
        )
        for name in names
    }
    decision, method, reason = decide(losses, min_gain)
    return Diagnosis(decision, reason, method, len(raw), fit, candidates, confusions)


def _sample(logits: ArrayLike, labels: ArrayLike, random: np.random.Generator) -> Labelled:
    flat = prepare(logits, labels).flat()
    count = len(flat.scores)
    used = min(count, max(_ALWAYS_USED_ROWS, _MAX_VALUES // flat.num_classes))
    rows = random.choice(count, used, replace=False)
    truth = np.asarray(flat.labels)[rows]
    truth = truth.astype(arguments.wide_dtype(truth) if truth.ndim > 1 else np.int32)
    return np.asarray(flat.scores)[rows].astype(arguments.wide_dtype(flat.scores)), truth


@jax.jit(static_argnums=2)
def _score(logits: jax.Array, labels: jax.Array, num_bins: int) -> tuple:
    scores = {
        "accuracy": accuracy(logits, labels),
        "brier": brier_score(logits, labels),
        "ece": expected_calibration_error(logits, labels, num_bins=num_bins),
    }
    bins = reliability_bins(logits, labels, num_bins=num_bins)
    return softmax_cross_entropy(logits, labels), scores, bins

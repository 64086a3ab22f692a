"""The numbers that answer whether one temperature is enough for a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tsmix._src.analysis import benefits
from tsmix._src.analysis.audit import AuditOptions, score_questions, summarise
from tsmix._src.analysis.confusions import Confusion, Mistakes
from tsmix._src.analysis.held_out import BASELINE, FREQUENCIES, RAW, Trial, thinned
from tsmix._src.analysis.verdict import Grounds, Verdict, decide, too_few
from tsmix._src.calibrators import fitting, multilabel
from tsmix._src.calibrators.folds import deal
from tsmix._src.calibrators.sample import Sample, Settings
from tsmix._src.calibrators.terms.fitting import MAX_CLASSES
from tsmix._src.calibrators.terms.inputs import Extra
from tsmix._src.core.observations import Observations
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import STATIC, pytree
from tsmix._src.metrics.bins import tally
from tsmix._src.metrics.errors import ReliabilityBins, diagram
from tsmix._src.metrics.figures import ScoredRows, score_rows
from tsmix._src.metrics.intervals import Interval, mean_difference
from tsmix._src.metrics.table import ERRORS
from tsmix._src.temperature.fit import TemperatureFit


@pytree
@dataclasses.dataclass(frozen=True)
class Candidate:
    """One predictor's scores on the held-out rows.

    Attributes:
      accuracy: As `tsmix.accuracy`.
      nll: Likewise.
      brier: Likewise.
      ece: Likewise, in the diagnosis's `mode`.
      gain: How much lower its NLL is than temperature scaling's, with a paired 95% interval.
      bins: Its reliability diagram.
      converged: Whether all of its fits found a finite optimum.
      event_ece: The ECE of the event's own forecasts, if there is an event.
    """

    accuracy: float
    nll: float
    brier: float
    ece: float
    gain: Interval
    bins: ReliabilityBins
    converged: bool
    event_ece: float | None = None


@pytree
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
      overlap_confusions: Both directions of the first ten of those pairs.
      summary: One plain sentence on what the raw model's probabilities are worth.
      before: The raw model's figures on the held-out rows, as `audit` gives them.
      after: The same under `method`, if there is one. Its `groups` say which groups are left
        `miscalibrated`.
      decisions: What `method` changes at a `threshold`: the `share` of rows at or above it, their
        `precision` and the `recall`, `before` and `after`; and in `same_share`, the calibrated
        threshold that takes as many rows as before.
      classes: The names of the classes or labels.
      positive_class: The class that is the event, if there is one.
      mode: Whose calibration errors and diagrams these are: `"top_label"` or `"positive_class"`.
      claim: The numbers of `summary`: what the model `says`, and what is `observed`.
      uses: Under `"raw"` and `"calibrated"`: the `risk_coverage` curve, the mean `set_sizes` at
        three coverages, and an event's `auc` and `average_precision`. None with several labels.
      by_class: Each class's `rate`, `mean_forecast`, `recall` and `precision`, under `method`.
      inputs: For `"features"`, `"groups"` and `"members"`, if given: how much lower the held-out
        NLL of `auto` is with that input than without it.
      grounds: The numbers of `reason`. Their layout is private.
    """

    verdict: Verdict = dataclasses.field(metadata=STATIC)
    reason: str = dataclasses.field(metadata=STATIC)
    method: str | None = dataclasses.field(metadata=STATIC)
    n: int
    fit: TemperatureFit
    candidates: dict[str, Candidate]
    confusions: tuple[Confusion, ...]
    overlaps: tuple[tuple[int, int], ...] = dataclasses.field(default=(), metadata=STATIC)
    overlap_confusions: tuple[tuple[Confusion, Confusion], ...] = ()
    summary: str = dataclasses.field(default="", metadata=STATIC)
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None
    decisions: dict[str, Any] | None = None
    classes: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    positive_class: int | None = dataclasses.field(default=None, metadata=STATIC)
    mode: str = dataclasses.field(default="top_label", metadata=STATIC)
    claim: dict[str, float] | None = None
    uses: dict[str, Any] | None = None
    by_class: dict[str, Any] | None = None
    inputs: dict[str, Interval] = dataclasses.field(default_factory=dict)
    grounds: Grounds | None = dataclasses.field(default=None, metadata=STATIC, repr=False)


def find_diagnosis(
    rows: Predictions,
    test: Predictions | None,
    options: AuditOptions,
    threshold: float | None,
    min_gain: float,
    seed: int,
    on_progress: Callable[[float], None],
) -> Diagnosis:
    """For admitted rows. Its sentences are left empty."""
    random = np.random.default_rng(seed)
    some, test = thinned(rows, random), test and thinned(test, random)
    trial = Trial(some, deal(some, seed), test)
    grounds = too_few(some) or (None if test is None else too_few(test))
    scored = test or some
    found: dict[str, Any] = {"candidates": {}, "confusions": ()}
    if grounds is None:
        scored = trial.scored
        grounds, found = _try_candidates(trial, options, min_gain, on_progress)
        found["inputs"] = _gains_of_inputs(some, None if test else trial, seed)

    raw = score_questions(scored, options)
    before, after, changes = summarise(scored, raw, options, seed), None, None
    models, best = {"raw": (scored, raw[0])}, scored
    if grounds.method is not None:
        best, _ = trial.predict(grounds.method)
        calibrated = score_questions(best, options)
        after = summarise(scored, calibrated, options, seed)
        changes = benefits.changes(raw, calibrated, threshold)
        models["calibrated"] = best, calibrated[0]
    if not rows.multilabel:
        with np.errstate(all="ignore"):
            found["uses"] = {name: benefits.uses(*model) for name, model in models.items()}
            found["by_class"] = benefits.by_class(best)
    for figures in filter(None, (before, after)):
        figures.get("event", {}).pop("class", None)  # a pytree's leaves are numbers
    return Diagnosis(
        grounds.verdict,
        "",
        grounds.method,
        int(scored.weights.sum()) if scored.counts else len(scored.scores),
        _temperature(rows, trial.sample if some is rows else None),
        before=before,
        after=after,
        decisions=changes,
        classes=rows.class_names,
        positive_class=None if rows.multilabel else options.event,
        mode=options.mode,
        claim=benefits.typical_claim(raw),
        grounds=grounds,
        **found,
    )


def _gains_of_inputs(rows: Predictions, trial: Trial | None, seed: int) -> dict[str, Interval]:
    """By cross-validation on `rows`. `trial` is that of their logits alone, if it has been made."""
    given = [name for name in Extra._fields if getattr(rows, name) is not None]
    if not given or rows.multilabel or rows.num_classes > MAX_CLASSES:
        return {}

    def losses(trial: Trial) -> np.ndarray:
        return score_rows(trial.predict("auto")[0], None).scores["nll"]

    shares, gains = deal(rows, seed), {}
    trial = trial or Trial(rows, shares)
    plain, observations = losses(trial), Observations.of(trial.scored)
    for name in given:
        without: dict[str, Any] = {other: None for other in given if other != name}
        alone = dataclasses.replace(rows, **without)
        with_input = Trial(fitting.terms_of(alone).held_out, shares)
        gains[name] = mean_difference(plain, losses(with_input), observations)
    return gains


@np.errstate(all="ignore")
def _temperature(rows: Predictions, sample: Sample | None) -> TemperatureFit:
    """`sample` is that of all the rows, if it has been made."""
    if sample is None:
        sample, _ = fitting.sample_of(rows, Settings())
    if rows.multilabel:
        cells = multilabel.pooled_cells(sample.rows, sampled=False)
        sample, _ = fitting.sample_of(cells, Settings())
    return sample.temperature


def _try_candidates(
    trial: Trial, options: AuditOptions, min_gain: float, on_progress: Callable[[float], None]
) -> tuple[Grounds, dict[str, Any]]:
    """The verdict; and the candidates' scores, with what a temperature leaves wrong."""
    rows, names = trial.scored, [RAW, *trial.methods, FREQUENCIES]
    observations, (weights, _) = Observations.of(rows), fitting.worth_of(rows, rows.scores)
    losses: dict[str, np.ndarray] = {}
    scores: dict[str, Any] = {}
    found: dict[str, Any] = {"confusions": ()}
    for done, name in enumerate(names, 1):
        predictions, converged = trial.predict(name)
        questions = score_questions(predictions, options, np.float32)
        losses[name] = np.mean([x.scores["nll"] for x in questions], axis=0, dtype=float)
        scores[name] = _scores(questions, weights, options) | {"converged": converged}
        if name == BASELINE and not rows.multilabel:
            mistakes = Mistakes(rows, weights, predictions.scores)
            overlaps = mistakes.overlaps()
            found = {"confusions": mistakes.most_frequent(), "overlaps": overlaps}
            found["overlap_confusions"] = mistakes.both_ways(overlaps)
        on_progress(done / len(names))
    found["candidates"] = {
        name: Candidate(
            gain=mean_difference(losses[BASELINE], losses[name], observations), **scores[name]
        )
        for name in names
    }
    return decide(losses, observations, min_gain), found


def _scores(
    questions: list[ScoredRows], weights: np.ndarray, options: AuditOptions
) -> dict[str, Any]:
    """Of several labels: the means, and the diagram of all their cells."""

    def ece(mode: str) -> float:
        each = (benefits.pooled([question], mode) for question in questions)
        sums = (tally(x, "equal_width", options.num_bins, x.residual) for x in each)
        return float(np.mean([ERRORS["ece"].summary(*x) for x in sums]))

    def mean(key: str) -> float:
        return float(np.mean([np.average(x.scores[key], weights=weights) for x in questions]))

    cells = benefits.pooled(questions, options.mode)
    cells = cells._replace(weights=np.tile(weights, len(questions)))
    return {key: mean(key) for key in ("accuracy", "nll", "brier")} | {
        "ece": ece(options.mode),
        "event_ece": None if options.event is None else ece("positive_class"),
        "bins": diagram(cells, options.num_bins, "equal_width"),
    }

"""What `diagnose` returns."""

import dataclasses
from typing import Any

import jax

from tsmix._src.diagnosis.confusions import Confusion
from tsmix._src.diagnosis.verdict import Verdict
from tsmix._src.metrics.bins import ReliabilityBins
from tsmix._src.metrics.intervals import Interval
from tsmix._src.temperature import TemperatureFit

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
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
    """

    verdict: Verdict = dataclasses.field(metadata=_STATIC)
    reason: str = dataclasses.field(metadata=_STATIC)
    method: str | None = dataclasses.field(metadata=_STATIC)
    n: int
    fit: TemperatureFit
    candidates: dict[str, Candidate]
    confusions: tuple[Confusion, ...]
    overlaps: tuple[tuple[int, int], ...] = dataclasses.field(default=(), metadata=_STATIC)
    overlap_confusions: tuple[tuple[Confusion, Confusion], ...] = ()
    summary: str = dataclasses.field(default="", metadata=_STATIC)
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None
    decisions: dict[str, Any] | None = None
    classes: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    positive_class: int | None = dataclasses.field(default=None, metadata=_STATIC)
    mode: str = dataclasses.field(default="top_label", metadata=_STATIC)

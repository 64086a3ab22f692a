"""The confidence from which to answer, by Learn then Test (Angelopoulos et al., 2021).

Thresholds are tried from a strict one down, each with a binomial test, until one fails. Tests in a
fixed order share one chance of error. The order comes from the rows that fitted the calibrator. It
starts where the test has most power, since a stricter threshold answers too few rows to pass.
"""

import math
from typing import NamedTuple

import numpy as np

from tsmix._src.core.observations import Observations
from tsmix._src.core.predictions import Predictions
from tsmix._src.decisions.sets import below_rounding

CONFIDENCE = 0.9
_THRESHOLDS = 400
_LIKELY_TO_PASS = 2.12  # standard errors under the limit, at which 4 tests in 5 pass


class Answers(NamedTuple):
    """At each of some thresholds: the observations that are answered, and the share of mistakes."""

    number: np.ndarray
    error: np.ndarray
    expected_error: np.ndarray

    @classmethod
    def at(cls, thresholds: np.ndarray, rows: Predictions, probs: np.ndarray) -> "Answers":
        """`thresholds` fall. A case counts once, since its mistakes may all come together."""
        observations, confidence = Observations.of(rows), probs.max(1)
        first_reached = np.searchsorted(-thresholds, -confidence)
        total, shared, wrong, expected = (
            np.bincount(first_reached, observations.weights * x, len(thresholds) + 1).cumsum()[:-1]
            for x in (1, observations.shared_weights(), mistakes(rows, probs), 1 - confidence)
        )
        some = np.maximum(total, 1e-150)
        return cls(total**2 / np.maximum(shared, 1e-300), wrong / some, expected / some)

    def lead(self, error: np.ndarray, max_error: float) -> np.ndarray:
        """How many standard errors `error` lies under the limit."""
        return (max_error - error) * np.sqrt(self.number / (max_error * (1 - max_error)))


def mistakes(rows: Predictions, scores: np.ndarray) -> np.ndarray:
    """The share of each row's label that is not on the class of its largest score."""
    predicted = scores.argmax(1)
    if rows.labels.ndim == 1:
        return predicted != rows.labels
    return 1 - rows.labels[np.arange(len(predicted)), predicted]


def thresholds_to_try(rows: Predictions, probs: np.ndarray, max_error: float) -> tuple:
    """From the rows that the calibrator was fitted to: falling ones, and which to try first."""
    confidences, places = np.unique(probs.max(1), return_inverse=True)
    reached = np.cumsum(np.bincount(places, rows.weights))
    steps = np.searchsorted(reached, np.linspace(0, reached[-1], _THRESHOLDS, endpoint=False))
    thresholds = np.unique([0, *below_rounding(confidences[steps])])[::-1]
    answers = Answers.at(thresholds, rows, probs)
    lead = answers.lead(np.maximum(answers.error, answers.expected_error), max_error)
    return thresholds, int(np.where(answers.number > 0, lead, -np.inf).argmax())


def last_to_pass(answers: Answers, first: int, max_error: float) -> int | None:
    """Which threshold comes before the first that fails; None if that is the first of all."""
    passed = None
    for index in range(first, len(answers.number)):
        count = answers.number[index]
        if binomial_tail(count * answers.error[index], count, max_error) > 1 - CONFIDENCE:
            break
        passed = index
    return passed


def fewest_answers(max_error: float) -> int:
    """So many pass the test if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def growth_needed(answers: Answers, max_error: float) -> float:
    """How many times these rows would probably pass; infinity if they are too often wrong."""
    lead = answers.lead(answers.error, max_error).max()
    return max((_LIKELY_TO_PASS / lead) ** 2, 1.5) if lead > 0 else math.inf


def binomial_tail(wrong: float, count: float, rate: float) -> float:
    """The chance of at most `wrong` mistakes, rounded up; or 1 if that is not under the mean."""
    most = max(math.ceil(wrong - 1e-6), 0)
    if most >= count * rate:
        return 1
    log_term = math.lgamma(count + 1) - math.lgamma(most + 1) - math.lgamma(count - most + 1)
    log_term += most * math.log(rate) + (count - most) * math.log1p(-rate)
    # The terms fall away within a few standard deviations.
    fewer = np.arange(most, max(most - 10 * math.sqrt(most) - 50, 0), -1)
    ratios = fewer / (count - fewer + 1) * (1 - rate) / rate
    return math.exp(log_term) * (1 + np.cumprod(ratios).sum())

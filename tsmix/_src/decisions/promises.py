"""A promise needs rows that the calibrator has not seen. This sets them aside, and uses them."""

import dataclasses
import math
import zlib
from collections.abc import Callable

import numpy as np

from tsmix._src.core.arrays import Params
from tsmix._src.core.predictions import Predictions
from tsmix._src.decisions import abstention, sets
from tsmix._src.decisions.rules import CLASS_THRESHOLDS, MIN_CONFIDENCE, SET_THRESHOLD, Rules

_SPARED = 2 / 3  # the share of the observations that set the thresholds
# One threshold for all sets needs only so many misses. Past them it takes a smaller share.
_AMPLE_MISSES, _LEAST_SPARED = 150, 1 / 4
Probabilities = Callable[[Predictions], np.ndarray]  # some rows', once they are calibrated


class Promises:
    """Admitted rows, split at random and by whole observations into `fitted` and `spare`."""

    def __init__(self, rows: Predictions, rules: Rules) -> None:
        self._rules, self._unit = rules, "rows" if rows.cases is None else "cases"
        rows = _renumbered(rows)
        self._count = len(rows.scores) if rows.cases is None else int(rows.cases.max()) + 1
        if rows.counts:
            self._count = int(rows.weights.sum())
        self._is_uneven = rows.cases is not None or rows.weights is not None
        spared = self._spared()
        # With a fixed seed, files that are sorted by score would all be lopsided in the same way.
        classes = rows.labels if rows.labels.ndim == 1 else rows.labels.argmax(1)
        random = np.random.default_rng(zlib.crc32(classes.astype("<i4").tobytes()))
        if rows.counts:
            taken = random.binomial(rows.weights.astype(np.int64), spared / self._count).astype(
                float
            )
            parts = [dataclasses.replace(rows, weights=x) for x in (rows.weights - taken, taken)]
            self.fitted, self.spare = (part.take(part.weights > 0) for part in parts)
        else:
            is_spare = random.permutation(self._count) < spared
            is_spare = is_spare if rows.cases is None else is_spare[rows.cases]
            self.fitted, self.spare = (_renumbered(rows.take(x)) for x in (~is_spare, is_spare))
        if not (len(self.fitted.scores) and len(self.spare.scores)):
            raise self._too_few("a promise", 2 * self._count + 2)

    def keep(self, probabilities: Probabilities, weighted: Callable) -> tuple[Rules, Params]:
        """The rules, with the classes that they pool; and their thresholds.

        `weighted` gives some of the rows the weights that they have among new ones.
        """
        rules, spare = self._rules, weighted(self.spare)
        found: Params = {}
        probs = probabilities(spare)
        if rules.coverage is not None:
            truths = sets.Truths.of(spare, probs)
            found[SET_THRESHOLD] = self._set_threshold(truths, rules.coverage)
            if rules.per_class:
                thresholds, pooled = sets.class_thresholds(truths, rules.coverage, probs.shape[1])
                rules = dataclasses.replace(rules, pooled=pooled)
                found = {CLASS_THRESHOLDS: thresholds}
        if rules.max_error is not None:
            fitted, limit = weighted(self.fitted), rules.max_error
            tried, first = abstention.thresholds_to_try(fitted, probabilities(fitted), limit)
            answers = abstention.Answers.at(tried, spare, probs)
            found[MIN_CONFIDENCE] = tried[self._last_to_pass(answers, first, limit)]
        return rules, found

    def _spared(self) -> int:
        rules, spared = self._rules, int(_SPARED * self._count + 1e-6)
        fewest = {}
        if rules.coverage is not None:
            fewest[f"`coverage={rules.coverage}`"] = sets.fewest_observations(rules.coverage)
        if rules.max_error is not None:
            fewest[f"`max_error={rules.max_error}`"] = abstention.fewest_answers(rules.max_error)
        asked = max(fewest, key=fewest.__getitem__)
        if spared < fewest[asked]:
            raise self._too_few(asked, fewest[asked] / _SPARED)
        if rules.coverage is None or rules.per_class or rules.max_error or self._is_uneven:
            return spared
        ample = max(_AMPLE_MISSES / (1 - rules.coverage), _LEAST_SPARED * self._count)
        return sets.exact_size(min(spared, round(ample)), rules.coverage)

    def _set_threshold(self, truths: sets.Truths, coverage: float) -> float:
        threshold = sets.set_threshold(truths, coverage)
        if threshold is None:
            growth = sets.fewest_observations(coverage) / max(truths.worth, 1)
            asked = f"with {self._unit} that weigh so unequally, `coverage={coverage}`"
            raise self._too_few(asked, max(growth, 1.1) * self._count)
        return threshold

    def _last_to_pass(self, answers: abstention.Answers, first: int, max_error: float) -> int:
        last = abstention.last_to_pass(answers, first, max_error)
        if last is not None:
            return last
        asked, growth = f"`max_error={max_error}`", abstention.growth_needed(answers, max_error)
        if growth < math.inf:
            raise self._too_few(f"for this model, {asked} probably", growth * self._count)
        raise ValueError(
            f"{asked} cannot be promised: at any confidence, at least "
            f"{answers.error[answers.number > 0].min():.1%} of the answers are wrong. It needs "
            f"{abstention.fewest_answers(max_error):,} sure {self._unit} with no mistake; raise "
            "it, or improve the model"
        )

    def _too_few(self, asked: str, needed: float) -> ValueError:
        return ValueError(
            f"{asked} needs at least {math.ceil(needed - 1e-6):,} {self._unit}, and there are "
            f"{self._count:,}; label more, or promise less"
        )


def _renumbered(rows: Predictions) -> Predictions:
    if rows.cases is None:
        return rows
    return dataclasses.replace(rows, cases=np.unique(rows.cases, return_inverse=True)[1])

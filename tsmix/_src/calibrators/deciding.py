"""A calibrator with rules: how it is fitted, and `decide`.

A promise needs rows that the calibrator has not seen. The fit sets them aside, and uses them.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tsmix._src.calibrators.calibrator import (
    Calibrator,
    apply_calibrator,
    apply_to_rows,
    by_rows,
    class_order,
    gathered_for,
    require_calibrator,
)
from tsmix._src.calibrators.rates import NewRates, with_rates
from tsmix._src.core import arguments, intake
from tsmix._src.core.arrays import Array, Params
from tsmix._src.core.dispatch import array_function, arrays_of, is_jax, to_host
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.decisions import abstention, rules as decisions, sets
from tsmix._src.decisions.rules import Decisions, Rules, apply_rules, for_columns, probabilities

_SPARED = 2 / 3  # the share of the observations that set the thresholds
# One threshold for all sets needs only so many misses. Past them it takes a smaller share.
_AMPLE_MISSES, _LEAST_SPARED = 150, 1 / 4


def decide(
    calibrator: Calibrator,
    logits: Scores,
    *,
    classes: Sequence[object] | None = None,
    features: Any = None,
    groups: Any = None,
) -> Decisions:
    """Calibrates logits, and applies the calibrator's rules. It works under `jit` and `vmap`.

    Args:
      calibrator: From a fit with `coverage`, `max_error` or `costs`.
      logits, classes, features, groups: The raw model's, as for `apply_calibrator`.

    Returns:
      The `Decisions`. Their classes are in the order of the caller's columns.

    Raises:
      ValueError: If the calibrator has no rule, and as for `apply_calibrator`.

    Example:
      >>> import tsmix
      >>> logits, labels = [[9.0, 0.0]] * 400, [0, 0, 0, 1] * 100
      >>> calibrator = tsmix.fit_calibrator(logits, labels, coverage=0.9, costs=[[0, 1], [5, 0]])
      >>> decisions = tsmix.decide(calibrator, [9.0, 0.0])
      >>> decisions.sets.tolist(), int(decisions.predicted), int(decisions.action)
      ([True, True], 0, 1)
    """
    require_calibrator(calibrator)
    require_rules(calibrator)
    given = gathered_for(calibrator, logits, classes=classes, features=features, groups=groups)
    return decide_calibrated(calibrator, apply_calibrator(calibrator, given))


def decide_calibrated(calibrator: Calibrator, calibrated: Predictions) -> Decisions:
    """For what `apply_calibrator` gave."""
    order = class_order(calibrator, intake.as_names(calibrated.classes, calibrated.num_classes))
    params = {name: x for name, x in calibrator.params.items() if name in decisions.ARRAYS}
    params = params if is_jax(calibrated.scores) else to_host(params)
    if order is not None:
        params = for_columns(arrays_of(*params.values()), params, np.argsort(order))
    return _decide(params, calibrated.scores, calibrator.multilabel)


def require_rules(calibrator: Calibrator) -> None:
    if calibrator.rules is None:
        raise ValueError(
            "the calibrator has no rule; fit it with `coverage`, `max_error` or `costs`"
        )


@array_function(like=lambda params, calibrated, multilabel: calibrated, static_argnums=2)
def _decide(params: Params, calibrated: Array, multilabel: bool) -> Decisions:
    xp = arrays_of(calibrated)
    params = {name: xp.astype(value, calibrated.dtype) for name, value in params.items()}
    return by_rows(xp, lambda block: apply_rules(xp, params, block, multilabel), calibrated)


def fit_with_rules(
    fit: Callable[[Predictions], Calibrator],
    rows: Predictions,
    rules: Rules | None,
    costs: Params,
    real: NewRates | None,
) -> tuple[Calibrator, Predictions | None]:
    """For admitted rows. With the calibrator come the rows that were kept from its fit, if any."""
    promises = _Promises(rows, rules) if rules and rules.has_promise else None
    calibrator = fit(promises.fitted if promises else rows)
    thresholds: Params = {}
    if real is not None:
        calibrator = with_rates(calibrator, real.rates)
    if promises:
        rules, thresholds = promises.keep(calibrator, real)
    dtype = arguments.wide_dtype(*calibrator.params.values())
    arrays = {name: np.asarray(value, dtype) for name, value in (costs | thresholds).items()}
    calibrator = dataclasses.replace(calibrator, params=calibrator.params | arrays, rules=rules)
    return calibrator, promises.spare if promises else None


class _Promises:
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
            taken = random.binomial(rows.weights.astype(np.int64), spared / self._count)
            counts = rows.weights - taken, taken.astype(float)
            parts = [dataclasses.replace(rows, weights=x) for x in counts]
            self.fitted, self.spare = (part.take(part.weights > 0) for part in parts)
        else:
            is_spare = random.permutation(self._count) < spared
            is_spare = is_spare if rows.cases is None else is_spare[rows.cases]
            self.fitted, self.spare = (_renumbered(rows.take(x)) for x in (~is_spare, is_spare))
        if not (len(self.fitted.scores) and len(self.spare.scores)):
            raise self._too_few("a promise", 2 * self._count + 2)

    def keep(self, calibrator: Calibrator, real: NewRates | None) -> tuple[Rules, Params]:
        """The rules, with the classes that they pool; and their thresholds.

        `real` gives the rows the weights that they have among new ones.
        """
        rules, spare = self._rules, real.weighted(self.spare) if real else self.spare
        found: Params = {}
        probs = _probabilities(calibrator, spare)
        if rules.coverage is not None:
            truths = sets.Truths.of(spare, probs)
            found[decisions.SET_THRESHOLD] = self._set_threshold(truths, rules.coverage)
            if rules.per_class:
                thresholds, pooled = sets.class_thresholds(truths, rules.coverage, probs.shape[1])
                rules = dataclasses.replace(rules, pooled=pooled)
                found = {decisions.CLASS_THRESHOLDS: thresholds}
        if rules.max_error is not None:
            fitted, limit = real.weighted(self.fitted) if real else self.fitted, rules.max_error
            own = _probabilities(calibrator, fitted)
            tried, first = abstention.thresholds_to_try(fitted, own, limit)
            answers = abstention.Answers.at(tried, spare, probs)
            found[decisions.MIN_CONFIDENCE] = tried[self._last_to_pass(answers, first, limit)]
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


def _probabilities(calibrator: Calibrator, rows: Predictions) -> np.ndarray:
    with np.errstate(all="ignore"):
        of_block = functools.partial(probabilities, NUMPY, multilabel=rows.multilabel)
        return NUMPY.map_rows(of_block, apply_to_rows(calibrator, rows).scores)

"""Cross-validation of methods, and of chains of them, on the host."""

import numpy as np

from tsmix._src.calibrators.method import Chain, Fit, among_offered
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.observations import fingerprints
from tsmix._src.core.predictions import Predictions

FOLDS = 5
# With fewer observations, one fold's rows sway the priors too much for a fold to keep them.
_ENOUGH_TO_REFIT = 1500


def deal(rows: Predictions, seed: int = 0, keys: np.ndarray | None = None) -> list[np.ndarray]:
    """For each fold, the share that it holds of each row's weight.

    An observation stays whole: a row, a case, or one of a row's count. The folds do not depend on
    the rows' order, since the rows are dealt in the order of `keys`, by default their own values.
    Nor are they stratified: a class that is rarer in a fold would then be commoner in the rest.
    """
    keys = fingerprints(rows.scores, rows.labels) if keys is None else keys
    random = np.random.default_rng(seed)
    if rows.counts:
        order, counts = np.argsort(keys), np.empty((len(keys), FOLDS))
        counts[order] = random.multinomial(
            rows.weights[order].astype(np.int64), [1 / FOLDS] * FOLDS
        )
        return list(counts.T / rows.weights)
    if rows.weights is not None:
        keys = keys + rows.weights / rows.weights.max()
    keys = keys if rows.cases is None else np.bincount(rows.cases, keys)
    folds = np.empty(len(keys), np.int8)
    folds[np.argsort(keys)] = random.permutation(len(keys)) % FOLDS
    folds = folds if rows.cases is None else folds[rows.cases]
    return [folds == fold for fold in range(FOLDS)]


def first_folds(shares: list[np.ndarray], weights: np.ndarray, enough: float, fewest: int) -> list:
    """As many folds as hold `enough` weight. One with none of the rows, or all, is of no use."""
    useful = [share for share in shares if share.any() and not (share == 1).all()]
    reached = np.cumsum([share @ weights for share in useful])
    return useful[: max(int(np.searchsorted(reached, enough)) + 1, fewest)]


class CrossValidation:
    """A sample with some of its folds. Each fit is made once."""

    def __init__(self, sample: Sample, shares: list[np.ndarray]) -> None:
        self.sample, self.numbers = sample, range(len(shares))
        self.held = [sample.part(share.astype(sample.dtype)) for share in shares]
        self._kept = [1 - share.astype(sample.dtype) for share in shares]
        self._fits: dict[tuple[Chain, int | None], Fit] = {}
        self._at_labels: dict[tuple[Chain, int], np.ndarray] = {}
        # What the next method of a chain starts from. Only the latest are kept: they are large.
        self._inputs: dict[int | None, tuple[Chain, Sample]] = {}
        self._held_inputs: dict[int, tuple[Chain, np.ndarray]] = {}

    def sample_without(self, fold: int | None) -> Sample:
        return self.sample if fold is None else self.sample.part(self._kept[fold])

    def fit(self, chain: Chain, without: int | None) -> Fit:
        """That of the chain's last method, to all the rows or without one fold."""
        if (chain, without) in self._fits:
            return self._fits[chain, without]
        method = find_method(chain[-1])
        if method.blend is not None:
            fits = {without: method.fit(self, without)}
        elif self.sample.total < _ENOUGH_TO_REFIT:
            fits = {without: method.fit(self._input(chain[:-1], without))}
        else:
            fits = self._fit_every_fold(chain)
        for fold, found in fits.items():  # a refit holds arrays as large as the logits
            self._fits[chain, fold] = Fit(method.compact(found.params), found.status)
        return self._fits[chain, without]

    def held_out(self, chain: Chain, fold: int) -> np.ndarray:
        """The chain's logits for a fold's rows, which it was not fitted to."""
        if not chain:
            return self.held[fold].rows.scores
        known, logits = self._held_inputs.get(fold, ((), None))
        if known == chain and logits is not None:
            return logits
        logits = self.predict(chain, fold, self.held_out(chain[:-1], fold))
        if len(chain) == 1:
            self._held_inputs[fold] = chain, logits
        return logits

    def at_labels(self, chain: Chain, fold: int) -> np.ndarray:
        """The held-out probability of each entry of a fold's labels, among the seen classes."""

        def of_block(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
            log_probs = NUMPY.log_softmax(self.sample.among_seen(logits))
            return NUMPY.take_along_axis(log_probs, labels, axis=1)

        if (chain, fold) not in self._at_labels:
            labels, _ = self.held[fold].entries
            logits = among_offered(NUMPY, self.held_out(chain, fold), self.held[fold].rows.offered)
            log_probs = NUMPY.map_rows(of_block, logits, labels)
            self._at_labels[chain, fold] = np.exp(log_probs, dtype=float).ravel()
        return self._at_labels[chain, fold]

    def predict(self, chain: Chain, without: int | None, logits: np.ndarray) -> np.ndarray:
        """The chain's last method, on the logits that those before it give."""
        method, params = find_method(chain[-1]), self.fit(chain, without).params
        return NUMPY.map_rows(lambda block: method.apply(NUMPY, params, block), logits)

    def _fit_every_fold(self, chain: Chain) -> dict[int | None, Fit]:
        method, sample = find_method(chain[-1]), self._input(chain[:-1], None)
        whole = method.fit(sample)
        fits: dict[int | None, Fit] = {None: whole}
        for fold, kept in enumerate(self._kept):
            if whole.refit is None:
                fits[fold] = method.fit(sample.part(kept))
            else:
                fits[fold] = Fit(whole.refit(kept), whole.status)
        return fits

    def _input(self, chain: Chain, without: int | None) -> Sample:
        known, sample = self._inputs.get(without, ((), None))
        if known != chain or sample is None:
            if chain:
                before = self._input(chain[:-1], without)
                sample = before.with_logits(self.predict(chain, without, before.rows.scores))
            else:
                sample = self.sample_without(without)
            self._inputs[without] = chain, sample
        return sample

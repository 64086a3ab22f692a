import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.calibrators import calibrated, intervals
from tsmix import fit_calibrator


@pytest.mark.parametrize("method", ["overlap", "auto"])
@pytest.mark.parametrize(("classes", "rows"), [(4, 200), (256, 5120)])
def test_it_mends_the_papers_intervals(method, classes, rows):
    logits, labels, posterior = intervals(classes, rows + 4000)
    calibrator = fit_calibrator(logits[:rows], labels[:rows], method=method)
    oracle = reference.temperature(logits[rows:], posterior[rows:])
    assert reference.kl(logits[rows:] / oracle, posterior[rows:]) > 0.5
    assert reference.kl(tsmix.apply_calibrator(calibrator, logits[rows:]), posterior[rows:]) < 0.2
    assert "overlap" in next(iter(calibrator.blend)) or classes == 4


def test_it_is_a_sparse_stochastic_matrix_on_tempered_probabilities():
    logits, labels, _ = intervals(256, 9120)
    calibrator = fit_calibrator(logits[:5120], labels[:5120], method="overlap")
    params = {name: np.asarray(value) for name, value in calibrator.params.items()}
    assert_array_equal(params["partners"][:, 0], np.arange(256) ^ 1)
    assert params["partners"].shape[1] <= 2

    matrix = np.outer(params["spread"], np.ones(256)) * (1 - np.eye(256)) / 255
    np.add.at(matrix, (np.arange(256)[:, None], params["partners"]), params["shares"])
    matrix += np.diag(1 - matrix.sum(1))
    new = np.random.default_rng(0).normal(0, 9, (4000, 256)).astype(np.float32)
    expected = reference.softmax(new / params["unit"]) @ matrix
    assert_allclose(calibrated(calibrator, new), expected, atol=1e-5)


def test_it_learns_a_one_way_confusion():
    random = np.random.default_rng(0)
    guesses = np.arange(200) % 4
    labels = np.int32(np.where((guesses == 0) & (random.random(200) < 0.5), 3, guesses))
    logits = np.float32(20 * np.eye(4)[guesses])
    probs = calibrated(fit_calibrator(logits, labels, method="overlap"), logits)
    assert probs[0, 3] == pytest.approx(np.mean(labels[guesses == 0] == 3), abs=0.07)
    assert probs[3, 3] > 0.95

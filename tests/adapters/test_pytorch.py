"""Tensors give what their values give as NumPy arrays, and what PyTorch itself computes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.pages import run_page

torch = pytest.importorskip("torch")
F = torch.nn.functional


def tensors(dtype=torch.float32):
    logits, labels = reference.predictions(0)
    return torch.tensor(logits, dtype=dtype, requires_grad=True), torch.tensor(labels).long()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_a_fit_and_a_metric(dtype):
    logits, labels = tensors(dtype)
    mask = (torch.arange(200) % 3 > 0).long()
    kept = logits.detach().double()[mask == 1], labels[mask == 1]
    nll = tsmix.negative_log_likelihood(logits, labels, mask=mask)
    assert_allclose(nll, F.cross_entropy(*kept), rtol=1e-6)
    if dtype != torch.bfloat16:  # which would only compile the fit once more
        fit = tsmix.fit_temperature(logits, labels, mask=mask.float())
        assert_allclose(fit.temperature, reference.temperature(*kept), rtol=1e-5)


def test_weights_probabilities_and_lists_of_rows():
    logits, labels = tensors()
    weights = torch.linspace(0, 1, 200, requires_grad=True)
    losses = F.cross_entropy(logits, labels, reduction="none")
    nll = tsmix.negative_log_likelihood(list(logits), list(labels), weights=weights)
    assert_allclose(nll, (losses @ weights / weights.sum()).item(), rtol=1e-6)
    logs = tsmix.logits_from_probs(logits.bfloat16().softmax(-1))
    assert_allclose(np.exp(logs), logits.softmax(-1).detach(), atol=0.02)


def test_a_tensor_may_be_reused_as_soon_as_a_call_returns():
    """JAX would read it in place, after the call."""
    logits = torch.ones(2000, 1000)
    for _ in range(3):
        scaled = tsmix.apply_temperature(logits.fill_(1), 2.0)
        logits.zero_()
        assert float(np.min(scaled)) == 0.5


def test_neighbours():
    logits, labels = tensors()
    found, rows = tsmix.find_neighbors(logits, labels, num_neighbors=3), torch.arange(5)
    assert_array_equal(found.indices, torch.cdist(logits, logits).argsort()[:, 1:4])
    mixed, _ = tsmix.neighbor_mixup(jax.random.key(0), found[rows], labels[:5], num_classes=4, d=0)
    assert_array_equal(mixed, logits[:5].detach())


def test_a_tensor_without_values():
    with pytest.raises(TypeError, match="logits is a tensor whose values cannot be read"):
        tsmix.accuracy(torch.empty(3, 2, device="meta"), [0, 1, 0])


def test_rows_of_batches_are_those_of_cross_entropy():
    torch.manual_seed(0)
    logits = [torch.randn(2, 4, *size, requires_grad=True) for size in ((4, 5), (8, 10))]
    labels = [torch.randint(0, 5, x[:, 0].shape, dtype=torch.uint8) for x in logits]
    labels = [y.masked_fill(y == 4, 255) for y in labels]
    rows = tsmix.as_rows(logits, labels, class_axis=1, ignore_label=255)
    expected = [
        F.cross_entropy(x, y.long(), ignore_index=255, reduction="none").detach().flatten()
        for x, y in zip(logits, labels, strict=True)
    ]
    assert_allclose(tsmix.softmax_cross_entropy(**rows), torch.cat(expected), atol=1e-6)
    narrow = tsmix.as_rows([x.bfloat16() for x in logits], labels, class_axis=1)["logits"]
    assert_array_equal(narrow, rows["logits"].astype(jax.numpy.bfloat16))


def test_what_needs_as_rows_says_so():
    with pytest.raises(ValueError, match=r"axis 1, use tsmix\.as_rows"):
        tsmix.accuracy(torch.zeros(2, 4, 5, 6), torch.zeros(2, 5, 6).long())
    with pytest.raises(ValueError, match="as_rows joins a list of batches"):
        tsmix.accuracy([torch.zeros(3, 4), torch.zeros(2, 4)], [0] * 5)


def test_the_page():
    names = run_page("pytorch")
    assert names["temperature"] == pytest.approx(3, rel=0.05)
    assert names["ece"] > 0.1

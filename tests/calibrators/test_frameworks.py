"""Every calibrator on a mesh, exported, differentiated, and fitted to PyTorch's tensors."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

from tests.support import reference
from tests.support.calibrators import biased, calibrated, every_method, fitted
from tsmix import apply_calibrator, fit_calibrator, negative_log_likelihood


@every_method
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_sharded_batch_gives_the_one_device_answer(method, kind):
    by_rows = NamedSharding(jax.make_mesh((2,), ("rows",), (kind,)), PartitionSpec("rows"))
    logits, labels, new = jax.device_put((*biased(0), biased(1)[0]), by_rows)
    found = apply_calibrator(fit_calibrator(logits, labels, method=method), new)
    assert found.sharding.is_equivalent_to(by_rows, 2)
    assert_allclose(reference.softmax(found), calibrated(fitted(method), new), atol=2e-4)


@every_method
def test_one_export_serves_every_batch_size(method):
    new, _ = biased(1)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32)
    calibrator = fitted(method)
    exported = jax.export.export(jax.jit(lambda logits: apply_calibrator(calibrator, logits)))(
        shape
    )
    assert_allclose(reference.softmax(exported.call(new)), calibrated(calibrator, new), atol=1e-6)


@every_method
def test_tensors_are_fitted_as_their_values_are(method):
    torch = pytest.importorskip("torch")
    (logits, labels), mask = biased(0), np.arange(200) % 5 > 0
    tensor = torch.tensor(logits, dtype=torch.bfloat16, requires_grad=True)
    found = fit_calibrator(
        tensor, torch.tensor(labels).long(), method=method, mask=torch.tensor(mask).long()
    )
    values = tensor.detach().float().numpy()
    chex.assert_trees_all_close(found, fit_calibrator(values, labels, method=method, mask=mask))


@pytest.mark.parametrize("method", ["temperature_bias", "vector", "matrix"])
def test_the_gradient_through_a_linear_fit_is_its_finite_difference(method):
    (logits, labels), (new, truth) = biased(0), biased(1)
    logits[labels == 1, 2] = new[:5, 0] = -np.inf
    random = np.random.default_rng(0)
    arrays = logits, np.float32(random.uniform(0.5, 1.5, 200)), new

    def loss(logits, weights, new):
        calibrator = fit_calibrator(logits, labels, method=method, weights=weights)
        return negative_log_likelihood(apply_calibrator(calibrator, new), truth)

    for index, gradient in enumerate(jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays)):
        step = np.float32(0.005 * (np.sign(gradient) + random.standard_normal(gradient.shape)))
        up, down = (
            loss(*(x + sign * step if at == index else x for at, x in enumerate(arrays)))
            for sign in (1, -1)
        )
        assert np.sum(np.asarray(gradient) * step) == pytest.approx(float(up - down) / 2, rel=0.01)

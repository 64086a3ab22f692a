"""Agreement with PyTorch, where the extra "speed" has installed it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments._study.protocols import paper_temperature
from tests.support import reference
from tsmix.models import ResNeXt

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0, 30.0])
def test_the_paper_fit_is_torchs_lbfgs(temperature):
    logits, labels = reference.predictions(0, temperature=temperature)
    value = torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([value], lr=0.01, max_iter=20)

    def closure():
        optimizer.zero_grad()
        scaled = torch.tensor(logits).double() / value
        loss = torch.nn.functional.cross_entropy(scaled, torch.tensor(labels).long())
        loss.backward()
        return loss

    optimizer.step(closure)
    assert paper_temperature(logits, labels) == pytest.approx(value.item(), abs=1e-10)


def test_the_benchmarks_torch_network_is_ours():
    from experiments._speed.torch_resnext import torch_resnext

    model = ResNeXt(3, depths=(2, 2), groups=4, stem_width=8)
    images = np.random.default_rng(0).standard_normal((16, 13, 10, 3), np.float32)
    variables = jax.jit(model.init)(jax.random.key(0), images)
    ours, _ = jax.jit(lambda v: model.apply(v, images, train=True, mutable="batch_stats"))(
        variables
    )
    peer = torch_resnext(variables["params"])
    assert_allclose(ours, peer(torch.tensor(images).permute(0, 3, 1, 2)).detach(), atol=1e-5)

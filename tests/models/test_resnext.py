import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from tsmix._src.models import layers
from tsmix._src.models.layers import ExamplesLastBatchNorm
from tsmix.models import MLP, ResNeXt

WIDE = {"depths": (2, 2, 2, 2)}  # every shape of layer that ResNeXt-50 has
SMALL = {"groups": 4, "group_width": 2, "stem_width": 4}


def random_variables(model, images):
    """Not the initial ones: scales of 1 and biases of 0 would hide mistakes."""
    random = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key == "kernel":
            return random.standard_normal(leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        return random.uniform(0.5, 1.5, leaf.shape) - (path[-1].key in ("bias", "mean"))

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), images))


def outputs_and_gradients(model, variables, images):
    def loss(params, images):
        logits, updates = model.apply(
            variables | {"params": params}, images, train=True, mutable="batch_stats"
        )
        return jnp.sin(logits).sum(), (logits, updates)

    differentiate = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    return differentiate(variables["params"], images), jax.jit(model.apply)(variables, images)


def test_resnext50_has_the_standard_parameters_in_both_formulations():
    shapes = [
        jax.eval_shape(
            ResNeXt(10, convolutions=kind).init, jax.random.key(0), np.ones((1, 9, 9, 3))
        )
        for kind in ("matmul", "native")
    ]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes[0]["params"])) == 23_000_394
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((10, 10), WIDE),
        ((32, 32), SMALL | {"depths": (1, 1, 1, 1)}),
        # Later stages would only repeat the sizes of map that the others have.
        ((7, 13), SMALL | {"depths": (1, 1, 1)}),
        ((45, 37), SMALL | {"depths": (1, 1, 1)}),
        ((1, 5), SMALL | {"depths": (1, 1)}),
    ],
)
def test_tuned_model_equals_the_feature_group_count_model(size, options):
    """In float64, where no ReLU flips by rounding and the agreement can be held tight."""
    images = np.random.default_rng(0).standard_normal((3 if options is WIDE else 6, *size, 3))
    models = [ResNeXt(3, convolutions=kind, **options) for kind in ("matmul", "native")]
    with jax.enable_x64():
        variables = random_variables(models[0], images)
        tuned, plain = (outputs_and_gradients(model, variables, images) for model in models)
    for ours, theirs in zip(jax.tree.leaves(tuned), jax.tree.leaves(plain), strict=True):
        assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7 * np.abs(theirs).max())


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (8, 8), (9, 14)])
@pytest.mark.parametrize(("taps", "stride", "groups"), [(1, 2, 1), (3, 1, 2), (3, 2, 4), (7, 2, 1)])
def test_each_formulation_equals_xlas_convolution_in_float32(size, taps, stride, groups):
    random = np.random.default_rng(0)
    maps = random.standard_normal((8, *size, 3), np.float32)
    kernel = random.standard_normal((taps, taps, 8 // groups, 12), np.float32)
    expected = jax.lax.conv_general_dilated(
        maps,
        kernel,
        (stride, stride),
        [(taps // 2, taps // 2)] * 2,
        dimension_numbers=("CHWN", "HWIO", "CHWN"),
        feature_group_count=groups,
    )
    convolve = jax.jit(layers.convolve, static_argnames=("stride", "groups"))
    assert_allclose(convolve(maps, kernel, stride=stride, groups=groups), expected, atol=1e-4)


def test_weights_start_as_pytorchs_do_in_both_formulations():
    tuned, plain = (
        jax.jit(ResNeXt(3, depths=(1,), convolutions=kind).init)(
            jax.random.key(0), np.ones((1, 9, 9, 3))
        )
        for kind in ("matmul", "native")
    )
    chex.assert_trees_all_equal(tuned, plain)
    kernel = tuned["params"]["stage1_block1"]["grouped"]["conv"]["kernel"]
    assert_allclose((kernel.min(), kernel.max(), kernel.std()), (-1 / 6, 1 / 6, 108**-0.5), 0.03)


def test_mlp_is_relu_layers_on_the_flattened_input():
    images = np.random.default_rng(0).standard_normal((5, 2, 3), np.float32)
    model = MLP(3, widths=(4,))
    variables = jax.tree.map(np.float32, random_variables(model, images))
    first, head = variables["params"]["hidden1"], variables["params"]["head"]
    hidden = np.maximum(images.reshape(5, 6) @ first["kernel"] + first["bias"], 0)
    assert_allclose(model.apply(variables, images), hidden @ head["kernel"] + head["bias"], 1e-5)


@pytest.mark.parametrize(
    "model",
    [ResNeXt(3, depths=(1,), convolutions=kind, **SMALL) for kind in ("matmul", "native")]
    + [MLP(3)],
)
def test_bfloat16_keeps_parameters_statistics_and_logits_in_float32(model):
    images = np.random.default_rng(0).standard_normal((64, 10, 10, 3), np.float32)
    variables = jax.tree.map(np.float32, random_variables(model, images))
    narrow = model.clone(dtype=jnp.bfloat16)
    assert jax.eval_shape(narrow.init, jax.random.key(0), images) == jax.eval_shape(
        model.init, jax.random.key(0), images
    )
    ours, exact = (outputs_and_gradients(x, variables, images) for x in (narrow, model))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(ours)} == {"float32"}
    for part in (lambda x: x[0][0][0], lambda x: x[0][1], lambda x: x[1]):
        found, wanted = (ravel_pytree(part(x))[0] for x in (ours, exact))
        assert 1e-5 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.2


def test_batch_norms_gradient_stays_accurate_far_from_zero():
    random = np.random.default_rng(0)
    maps = 100 + random.standard_normal((4, 8, 8, 500), np.float32)
    cotangent = 0.5 + random.standard_normal(maps.shape, np.float32) + (maps - 100)
    norm = ExamplesLastBatchNorm(use_running_average=False)
    variables = norm.init(jax.random.key(0), maps)
    _, pull_back = jax.vjp(
        lambda v, x: norm.apply(v, x, mutable=True)[0].compute(), variables, maps
    )
    by_variables, by_maps = pull_back(cotangent)

    x, g = (array.reshape(4, -1).astype(np.float64) for array in (maps, cotangent))
    std = np.sqrt(x.var(1, keepdims=True) + 1e-5)
    unit = (x - x.mean(1, keepdims=True)) / std
    expected = (g - g.mean(1, keepdims=True) - unit * (g * unit).mean(1, keepdims=True)) / std
    assert_allclose(by_variables["params"]["scale"], (g * unit).sum(1), rtol=2e-4)
    assert_allclose(by_maps.reshape(4, -1), expected, atol=1e-3)


def test_the_backward_pass_keeps_the_convolutions_outputs_and_each_blocks_own():
    """XLA is apt to keep what is meant to be computed again, and batch norm's centred rows too."""
    images = jax.ShapeDtypeStruct((500, 8, 8, 3), np.float32)

    def work_space(depth):
        model = ResNeXt(3, depths=(depth,), convolutions="matmul")
        variables = jax.eval_shape(model.init, jax.random.key(0), images)
        gradient = jax.grad(lambda v, x: model.apply(v, x, train=True, mutable=True)[0].sum())
        compiled = jax.jit(gradient).lower(variables, images).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    needed = (128 + 128 + 256 + 256) * 2 * 2 * 500 * 4
    assert (work_space(5) - work_space(2)) / 3 < 1.15 * needed


def test_forward_mode_and_second_derivatives_equal_the_plain_models():
    images = np.random.default_rng(0).standard_normal((4, 14, 14, 3))
    tuned, plain = (ResNeXt(3, (1,), convolutions=kind, **SMALL) for kind in ("matmul", "native"))

    @jax.jit(static_argnums=0)
    def derivatives(model, variables):
        def loss(images):
            return jnp.sin(model.apply(variables, images, train=True, mutable=True)[0]).sum()

        tangents = jnp.stack([images[::-1], images**2])
        both = jax.value_and_grad(loss)
        return jax.vmap(lambda tangent: jax.jvp(both, [images], [tangent])[1])(tangents)

    with jax.enable_x64():
        variables = random_variables(tuned, images)
        found, wanted = (derivatives(model, variables) for model in (tuned, plain))
        chex.assert_trees_all_close(found, wanted, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("size", [(1, 2), (5, 4), (6, 3)])
def test_pooling_is_flaxs_and_keeps_a_nan(size):
    maps = np.random.default_rng(0).normal(size=(2, *size, 3)).astype(np.float32)
    expected = nn.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))
    assert_allclose(layers.max_pool(maps), expected)
    maps[0, 0, 0, 0] = np.nan
    assert np.isnan(layers.max_pool(maps)[0, 0, 0, 0])

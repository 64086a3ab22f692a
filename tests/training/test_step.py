import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import tsmix
from tests.support.own_model import ADAM, OwnModel, blobs, focal
from tsmix import training
from tsmix.models import ResNeXt

SGD = optax.sgd(0.1)  # Adam would hide a gradient that is off by the number of devices

WEIGHTS = np.arange(10, dtype=np.float32).reshape(5, 2) / 10


def linear(variables, inputs, forward):
    return inputs @ variables["params"], {}


def linear_step(batch=None, model=linear, **options):
    """The loss of a batch, and the weights after one step on it."""
    step = training.make_train_step(model, SGD, num_classes=2, **options)
    state = training.TrainState.create({"params": WEIGHTS}, SGD)
    state, metrics = step(state, batch or blobs(21), jax.random.key(0))
    return jax.device_get((metrics["loss"], state.variables["params"]))


def take_steps(model, optimizer, batches, devices, **options):
    key = jax.random.key(0)
    step = training.make_train_step(
        model, optimizer, num_classes=2, devices=jax.devices()[:devices], **options
    )
    state, losses = training.init_state(key, model, optimizer, batches[0][0]), []
    for batch in batches:
        state, metrics = step(state, batch, key)
        losses.append(metrics["loss"])
    return jax.device_get((state.variables, losses))


# With d = 5 a step has one branch, and with alpha = 1 no gamma sampler: both are slow to compile.
@pytest.mark.parametrize(
    ("optimizer", "options"), [(SGD, {"d": 5}), (ADAM, {"d": 5, "regmixup": True, "alpha": 1})]
)
def test_one_two_and_eight_devices_agree_on_a_users_model(optimizer, options):
    batches = [blobs(500, 0), blobs(500, 1), blobs(3)]  # the last leaves devices with no row
    one, *others = (take_steps(OwnModel(), optimizer, batches, n, **options) for n in (1, 2, 8))
    for other in others:
        chex.assert_trees_all_close(one, other, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("convolutions", ["matmul", "native"])
def test_one_two_and_eight_devices_agree_on_resnext(convolutions):
    model = ResNeXt(2, (1,), groups=2, group_width=2, stem_width=2, convolutions=convolutions)
    images = np.random.default_rng(0).standard_normal((52, 10, 10, 3), np.float32)
    batches = [(images, blobs(52)[1])] * 2
    one, *others = (take_steps(model, SGD, batches, n, d=5) for n in (1, 2, 8))
    for other in others:
        chex.assert_trees_all_close(one, other, rtol=1e-4, atol=2e-5)


def linear_in_x(variables, inputs, forward):
    return linear(variables, inputs["x"], forward)


@pytest.mark.parametrize(
    "options",
    [
        {"d": 0},
        {"d": 3},
        {"d": 7, "alpha": 0.3, "per_example": True, "label_smoothing": 0.1},
        {"regmixup": True, "alpha": 1},
    ],
)
def test_a_step_is_gradient_descent_on_mixup_loss(options):
    x, y = blobs(21)
    found = linear_step(({"x": x}, y), linear_in_x, **options)

    def loss(weights, key):
        key = jax.random.split(jax.random.fold_in(key, 0))[0]
        return tsmix.mixup_loss(key, lambda x: x @ weights, x, y, num_classes=2, **options)

    expected, gradient = jax.jit(jax.value_and_grad(loss))(WEIGHTS, jax.random.key(0))
    assert_allclose(found[0], expected, rtol=1e-5)
    assert_allclose(found[1], WEIGHTS - 0.1 * gradient, atol=1e-6)


@pytest.mark.parametrize(("regmixup", "alpha"), [(False, 1), (True, 10)])
def test_the_default_alpha_is_that_of_mixup_loss(regmixup, alpha):
    default, given = (
        training.make_train_step(linear, SGD, num_classes=2, regmixup=regmixup, alpha=value)
        for value in (None, alpha)
    )
    assert default.tsmix_recipe == given.tsmix_recipe


def test_an_objective_made_of_mixup_is_the_built_in_one():
    x, y = blobs(21)
    objective = training.Objective(functools.partial(tsmix.mixup, num_classes=2, d=3))
    own, ours = (
        linear_step(({"x": x}, y), linear_in_x, **options)
        for options in ({"objective": objective}, {"d": 3})
    )
    chex.assert_trees_all_close(own, ours, rtol=1e-6)


def mirrored(key, inputs, soft_labels):
    return jnp.vstack([inputs, -inputs[:4]]), jnp.vstack([soft_labels, soft_labels[:4, ::-1]])


def class_balanced_focal(logits, soft_labels):
    """Each row's weight depends on the whole batch, where padding would show."""
    return focal(logits, soft_labels) / (soft_labels @ soft_labels.mean(0))


@pytest.mark.parametrize("devices", [1, 8])
def test_a_step_descends_the_mean_loss_of_the_transformed_rows(devices):
    x, y = blobs(21)
    x, y = np.float64([*x, *-x[:4]]), np.array([*y, *1 - y[:4]])

    def loss(weights):
        log_p = log_softmax(x @ weights, axis=1)[np.arange(25), y]
        return np.mean(-((1 - np.exp(log_p)) ** 2) * log_p / (np.bincount(y)[y] / 25))

    nudges = 1e-6 * np.eye(10).reshape(10, 5, 2)
    gradient = np.reshape([(loss(WEIGHTS + h) - loss(WEIGHTS - h)) / 2e-6 for h in nudges], (5, 2))
    objective = training.Objective(mirrored, class_balanced_focal)
    found = linear_step(objective=objective, devices=jax.devices()[:devices])
    assert_allclose(found[0], loss(WEIGHTS), rtol=1e-5)
    assert_allclose(found[1], WEIGHTS - 0.1 * gradient, atol=1e-6)


def test_a_loss_without_a_hash_works_and_is_traced_anew_for_each_step_made():
    @dataclasses.dataclass
    class Scaled:
        factor: float

        def __call__(self, logits, soft_labels):
            return self.factor * logits[:, 0]

    loss = Scaled(1)
    options = {"objective": training.Objective(loss=loss), "devices": jax.devices()[:1]}
    before, loss.factor = linear_step(**options)[0], 2
    assert_array_equal(linear_step(**options)[0], 2 * before)
    x, y = blobs(21)
    y[3] = 2  # a bad label shows, though this loss never looks at it
    assert np.isnan(linear_step((x, y), **options)[0])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"loss": lambda z, y: focal(z, y).mean()}, r"one loss a row, of shape \(21,\), not \(\)"),
        ({"loss": lambda z, y: z * y}, r"one loss a row.*not \(21, 2\)"),
        ({"loss": lambda z, y: (z[:, 0], {})}, "one loss a row"),
        ({"transform": lambda key, x, y: x}, r"transform must return.*\(21, 5\)"),
        ({"transform": lambda key, x, y: (x[:9], y)}, r"\(9, 5\), \(21, 2\)"),
        ({"transform": lambda key, x, y: (x, y.argmax(1))}, r"soft labels \[M, 2\]"),
        ({"transform": lambda key, x, y: (x[:0], y[:0])}, "M > 0"),
    ],
)
def test_an_objective_of_the_wrong_shape_is_named(parts, message):
    with pytest.raises(ValueError, match=message):
        linear_step(objective=training.Objective(**parts))


def test_logits_are_never_broadcast_against_the_labels():
    def one_logit(*arguments):
        return linear(*arguments)[0][:, :1], {}

    with pytest.raises(ValueError, match=r"logits must have shape \(21, 2\)"):
        linear_step(model=one_logit, objective=training.Objective(loss=focal))


@pytest.mark.parametrize(
    "option",
    [{"d": 0}, {"d": 1}, {"alpha": 2}, {"per_example": 1}, {"regmixup": 1}, {"label_smoothing": 1}],
)
def test_an_objective_excludes_the_mixing_keywords(option):
    with pytest.raises(ValueError, match="`objective` replaces"):
        linear_step(objective=training.Objective(), **option)


def test_a_bare_function_or_a_name_is_no_objective():
    with pytest.raises(TypeError, match=r"must be a tsmix\.training\.Objective"):
        linear_step(objective=focal)
    with pytest.raises(TypeError, match="must be functions"):
        training.Objective(loss="focal")


class Shifted(nn.BatchNorm):
    def __call__(self, x):
        return super().__call__(x + 1)


class ManyNorms(nn.Module):
    """Batch norm as users have it: from setup, twice, subclassed, lifted, masked and named."""

    def setup(self):
        self.shared, self.shifted = nn.BatchNorm(False, axis_name="mine"), Shifted(False)
        self.lifted, self.masked = nn.remat(nn.BatchNorm)(False), nn.BatchNorm(False)

    def __call__(self, x):
        hidden = self.shifted(jnp.tanh(self.shared(jnp.sin(self.shared(x)))))
        return self.masked(self.lifted(hidden**3), mask=x[:, :1] > 0)[:, :2]


@pytest.mark.parametrize("rows", [16, 21])
def test_batch_norm_is_synchronised_however_a_module_holds_it(rows):
    options = {"objective": training.Objective()}
    one, eight = (take_steps(ManyNorms(), SGD, [blobs(rows)] * 2, n, **options) for n in (1, 8))
    chex.assert_trees_all_close(one, eight, rtol=1e-4, atol=1e-5)


def test_the_state_is_donated_and_the_papers_methods_share_one_trace():
    traces = []

    def apply_fn(variables, inputs, forward):
        traces.append(forward.mode)
        return inputs @ variables["params"], {}

    state = training.TrainState.create({"params": jnp.ones((5, 2))}, SGD)
    for d in (0, 1, 2, 4):
        step = training.make_train_step(apply_fn, SGD, num_classes=2, d=d)
        old, (state, _) = state, step(state, blobs(16), jax.random.key(0))
    assert old.variables["params"].is_deleted()
    assert (traces, state.step) == (["train"], 4)


def test_unmixed_tokens_stay_integers():
    def apply_fn(variables, tokens, forward):
        return variables["params"][tokens], {}

    step = training.make_train_step(apply_fn, SGD, num_classes=2, d=0)
    state = training.TrainState.create({"params": jnp.zeros((2, 2))}, SGD)
    state, _ = step(state, (np.arange(2), np.arange(2)), jax.random.key(0))
    assert_allclose(state.variables["params"], 0.05 * (np.eye(2) - 0.5), rtol=1e-6)


def test_a_label_for_each_token_is_a_row_of_its_own():
    x, y = blobs(21)
    tokens = linear_step((x.reshape(7, 3, 5), y.reshape(7, 3)), d=0)
    chex.assert_trees_all_close(tokens, linear_step(objective=training.Objective()), rtol=1e-5)

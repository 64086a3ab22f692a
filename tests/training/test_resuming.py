import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.support.own_model import blobs, focal, with_noisy_copies
from tsmix._src.training import resuming
from tsmix.training import Objective

PARAMS = {"bias": np.zeros(7, np.float32), "kernel": np.zeros((5, 7), np.float32)}


def recipe(rate=1e-3, clip=1.0, decay=1e-4, **options):
    adamw = optax.adamw(rate, weight_decay=decay, **options)
    return optax.chain(optax.clip_by_global_norm(clip), adamw)


def probe(optimizer, steps=20_000):
    found = resuming.probe_optimizer(optimizer, PARAMS, steps)
    return json.loads(json.dumps(found, allow_nan=False))


def drop_at(step):
    return optax.piecewise_constant_schedule(1e-3, {step: 0.1})


def alike(found):
    pairs = itertools.combinations(found, 2)
    return [(a, b) for a, b in pairs if resuming.agree(found[a], found[b])]


def test_each_setting_of_an_optimiser_shows():
    changes = [
        {},
        {"rate": 1.01e-3},
        {"rate": drop_at(15_000)},
        {"rate": drop_at(15_500)},
        {"b1": 0.89},
        {"b2": 0.9995},
        {"eps": 1e-7},
        {"decay": 1.1e-4},
        {"mask": {"bias": False, "kernel": True}},
        {"clip": 2.0},
        {"nesterov": True},
    ]
    assert alike({str(change): probe(recipe(**change)) for change in changes}) == []


def test_a_longer_run_may_change_its_schedule_only_past_the_old_end():
    saved = probe(optax.sgd(1e-3), steps=100)
    assert resuming.agree(saved, probe(optax.sgd(drop_at(100)), steps=200))
    assert not resuming.agree(saved, probe(optax.sgd(drop_at(99)), steps=200))


def test_rounding_at_the_end_of_a_cosine_is_no_change():
    def in_another_form(step):
        return jnp.cos(jnp.pi / 2 * jnp.minimum(step / 100, 1)) ** 2

    ours, theirs = optax.cosine_decay_schedule(1.0, 100), in_another_form
    assert resuming.agree(probe(optax.sgd(ours), 200), probe(optax.sgd(theirs), 200))


def test_an_optimiser_whose_update_is_a_difference_is_known_again():
    """Fused and unfused arithmetic round differently, as two backends do."""
    optimizer = optax.contrib.schedule_free_adamw(1e-4)
    with jax.disable_jit():
        unfused = probe(optimizer, 10)
    assert resuming.agree(unfused, probe(optimizer, 10))
    assert not resuming.agree(unfused, probe(optax.contrib.schedule_free_adamw(2e-4), 10))


def test_an_optimiser_that_needs_the_real_shapes():
    def pruned(rate):
        keep = optax.stateless(lambda g, _: g | {"kernel": g["kernel"] * np.eye(5, 7)})
        return optax.chain(keep, optax.sgd(rate))

    assert not resuming.agree(probe(pruned(0.1), 5), probe(pruned(0.2), 5))


def test_each_part_of_an_objective_shows():
    def weighted(logits, soft_labels):
        return focal(logits, soft_labels) * (1 + soft_labels[:, -1])  # the last of 100 classes

    def same_values(logits, soft_labels):
        return jax.lax.stop_gradient(focal(logits, soft_labels))

    def smoothed(key, inputs, soft_labels):
        return inputs, optax.smooth_labels(soft_labels, 0.01)

    objectives = {
        "focal": Objective(loss=focal),
        "gamma": Objective(loss=functools.partial(focal, gamma=2.1)),
        "weighted": Objective(loss=weighted),
        "gradient": Objective(loss=same_values),
        "smoothed": Objective(smoothed, focal),
        "noise": Objective(with_noisy_copies, focal),
        "more noise": Objective(functools.partial(with_noisy_copies, spread=0.31), focal),
        "focal again": Objective(lambda key, x, y: (x, y), lambda z, y: focal(z + 1, y)),
    }
    key, inputs = jax.random.key(0), blobs(25)[0]
    found = {name: resuming.probe_objective(x, key, inputs, 100) for name, x in objectives.items()}
    assert alike(found) == [("focal", "focal again")]

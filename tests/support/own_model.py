"""A user's model, which knows nothing of tsmix, and data for it."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from tsmix import training

ADAM = optax.adam(1e-2)


class OwnModel(nn.Module):
    dropout: float = 0.0
    width: int = 8

    @nn.compact
    def __call__(self, x, training):
        x = nn.Dropout(self.dropout, deterministic=not training)(x)
        x = nn.Dense(self.width, use_bias=False)(x)
        x = nn.BatchNorm(use_running_average=not training)(x)
        return nn.Dense(2)(nn.relu(x))


def blobs(rows, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=rows, dtype=np.int32)
    return np.float32(random.standard_normal((rows, 5)) + 2 * labels[:, None]), labels


def focal(logits, soft_labels, gamma=2.0):
    log_p = jax.nn.log_softmax(logits)
    return -(soft_labels * (1 - jax.numpy.exp(log_p)) ** gamma * log_p).sum(-1)


def with_noisy_copies(key, inputs, soft_labels, spread=0.3):
    """The batch, and its first three rows again."""
    noisy = inputs[:3] + spread * jax.random.normal(key, inputs[:3].shape)
    return jax.numpy.vstack([inputs, noisy]), jax.numpy.vstack([soft_labels, soft_labels[:3]])


# Options of `fit`. Each set is one compiled program on each number of devices.
OWN_OBJECTIVE = {
    "objective": training.Objective(with_noisy_copies, focal),
    "model": OwnModel(),
    "batch_size": 25,
}


@functools.cache
def _first_state(width, optimizer):
    model = OwnModel(width=width)
    return jax.device_get(training.init_state(jax.random.key(0), model, optimizer, blobs(1)[0]))


def first_state(optimizer=ADAM, width=8):
    return jax.tree.map(jax.numpy.array, _first_state(width, optimizer))


def fit(
    *,
    model=None,
    optimizer=ADAM,
    objective=None,
    data=None,
    d=2,
    devices=1,
    seed=0,
    epochs=4,
    batch_size=20,
    wrap=lambda step: step,
    **options,
):
    model, method = model or OwnModel(0.1), {"objective": objective} if objective else {"d": d}
    step = training.make_train_step(
        model, optimizer, num_classes=2, devices=jax.devices()[:devices], **method
    )
    start = jax.random.key(seed), wrap(step), first_state(optimizer, model.width)
    return training.train(
        *start, *data or blobs(50), epochs=epochs, batch_size=batch_size, **options
    )


class _StopError(Exception):
    pass


def fit_until(step, folder, **options):
    def stop(progress):
        if progress.step > step:
            raise _StopError

    with pytest.raises(_StopError):
        fit(checkpoint_dir=folder, checkpoint_seconds=0, on_progress=stop, **options)


def resume(folder, **options):
    """The final state, and the numbers of the steps that were taken."""
    seen = []
    state = fit(checkpoint_dir=folder, on_progress=seen.append, **options)
    return jax.device_get(state), [progress.step for progress in seen]

"""A user's model, which knows nothing of tsmix, and data for it."""

import flax.linen as nn
import jax
import numpy as np
import optax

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


def fit(*, model=None, data=None, d=2, devices=1, seed=0, epochs=4, batch_size=20, **options):
    model, data, key = model or OwnModel(0.1), data or blobs(50), jax.random.key(seed)
    step = training.make_train_step(
        model, ADAM, num_classes=2, d=d, devices=jax.devices()[:devices]
    )
    state = training.init_state(key, model, ADAM, data[0])
    return training.train(key, step, state, *data, epochs=epochs, batch_size=batch_size, **options)

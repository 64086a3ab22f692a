"""Random crops and flips, before whatever a method does to the batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import tsmix
from tsmix import training

_STREAM = 2**32 - 1  # a step folds its number into the same key


def augmenting(step: Callable[..., Any], kinds: tuple[str, ...]) -> Callable[..., Any]:
    @functools.wraps(step)
    def augmented_step(state: training.TrainState, batch: tuple[Any, Any], key: jax.Array) -> Any:
        return step(state, (_augment_batch(key, state.step, batch[0], kinds), batch[1]), key)

    return augmented_step


@functools.partial(jax.jit, static_argnums=3)
def _augment_batch(key: jax.Array, number: jax.Array, inputs: Any, kinds: tuple[str, ...]) -> Any:
    key = jax.random.fold_in(jax.random.fold_in(key, _STREAM), number)
    change = functools.partial(augment, key, kinds=kinds)
    if not isinstance(inputs, tsmix.Neighborhoods):
        return change(inputs)
    # Neighbours are moved as their row is, or they would be near it no longer.
    neighbors = jax.vmap(change, in_axes=1, out_axes=1)(inputs.neighbor_inputs)
    return dataclasses.replace(inputs, inputs=change(inputs.inputs), neighbor_inputs=neighbors)


def augment(key: jax.Array, images: jax.Array, kinds: tuple[str, ...]) -> jax.Array:
    """Shifts each image by up to an eighth of its size, over zeros, and mirrors half of them."""
    count, height, width, _ = images.shape
    crop_key, flip_key = jax.random.split(key)
    if "crop" in kinds:
        margins = [max(1, side // 8) for side in (height, width)]
        padded = jnp.pad(images, [(0, 0), *((x, x) for x in margins), (0, 0)])
        corners = jax.random.randint(crop_key, (count, 3), 0, 2 * jnp.array([[*margins, 0]]) + 1)
        crop = functools.partial(jax.lax.dynamic_slice, slice_sizes=images.shape[1:])
        images = jax.vmap(crop)(padded, corners)
    if "flip" in kinds:
        flipped = jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1))
        images = jnp.where(flipped, images[:, :, ::-1], images)
    return images

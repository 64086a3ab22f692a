"""What a study's settings stand for: the model, the optimiser, and each method's step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import tsmix
from experiments._study import own_code
from experiments._study.problems import Problem
from experiments._study.settings import MODELS, Config, Method, is_reference, steps_per_epoch
from tsmix import models, training

_MOMENTUM = 0.9
_AUGMENT_STREAM = 2**32 - 1  # a step folds its number into the same key


def build_model(config: Config, problem: Problem) -> own_code.Module:
    num_classes = problem.num_classes
    if is_reference(config["model"]):
        return own_code.load_model(config["model"], num_classes, problem.train[0].shape[1:])
    kind, attributes = MODELS[config["model"]]
    return getattr(models, kind)(num_classes, dtype=config["precision"], **attributes)


def first_state(
    key: jax.Array, config: Config, problem: Problem, optimizer: optax.GradientTransformation
) -> training.TrainState:
    model, inputs = build_model(config, problem), problem.train[0]
    if isinstance(model, nnx.Module):
        model = own_code.new_model(config["model"], problem.num_classes, inputs.shape[1:], key)
    return training.init_state(key, model, optimizer, inputs)


def adam(learning_rate: float) -> optax.GradientTransformation:
    return _optimizer("adam", learning_rate, 0.0, None)


def build_optimizer(config: Config) -> optax.GradientTransformation:
    steps = config["epochs"] * steps_per_epoch(config) if config["schedule"] == "cosine" else None
    return _optimizer(config["optimizer"], config["learning_rate"], config["weight_decay"], steps)


@functools.cache  # one object, so that runs share their compiled step
def _optimizer(
    name: str, learning_rate: float, weight_decay: float, decay_steps: int | None
) -> optax.GradientTransformation:
    rate = optax.cosine_decay_schedule(learning_rate, decay_steps) if decay_steps else learning_rate
    if name == "sgd":
        return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(rate, _MOMENTUM))
    return optax.adamw(rate, weight_decay=weight_decay) if weight_decay else optax.adam(rate)


def build_step(
    config: Config,
    method: Method,
    model: own_code.Module,
    optimizer: optax.GradientTransformation,
    num_classes: int,
) -> Any:
    keywords: dict[str, Any]
    match method.family:
        case "own":
            keywords = {"objective": own_code.load_objective(method.name)}
        case "focal":
            keywords = {"objective": _focal(config["focal_gamma"])}
        case "nn-mixup" | "cutmix":
            mix = tsmix.cutmix if method.family == "cutmix" else tsmix.neighbor_mixup
            keywords = {"objective": _mixing(mix, num_classes, method.d, config["alpha"])}
        case "label-smoothing":
            keywords = {"d": 0, "label_smoothing": config["label_smoothing"]}
        case "regmixup":
            keywords = {"d": method.d, "alpha": config["regmixup_alpha"], "regmixup": True}
        case _:
            keywords = {"d": method.d, "alpha": config["alpha"]}
    step = training.make_train_step(
        model, optimizer, num_classes=num_classes, devices=jax.devices(), **keywords
    )
    return augmenting(step, tuple(config["augment"])) if config["augment"] else step


@functools.cache
def _mixing(mix: Callable[..., Any], num_classes: int, d: int, alpha: float) -> training.Objective:
    return training.Objective(functools.partial(mix, num_classes=num_classes, d=d, alpha=alpha))


@functools.cache
def _focal(gamma: float) -> training.Objective:
    """-(1 - p)^γ log p, of the label's probability p (Lin et al., arXiv 1708.02002)."""

    def loss(logits: jax.Array, soft_labels: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(logits)
        miss = jnp.maximum(-jnp.expm1(log_p), 1e-12)  # at 0, a γ below 1 has no finite slope
        return -(soft_labels * miss**gamma * log_p).sum(-1)

    return training.Objective(loss=loss)


def augmenting(step: Callable[..., Any], kinds: tuple[str, ...]) -> Callable[..., Any]:
    """Random crops and flips, before whatever a method does to the batch."""

    @functools.wraps(step)
    def augmented_step(state: training.TrainState, batch: tuple[Any, Any], key: jax.Array) -> Any:
        return step(state, (_augment_batch(key, state.step, batch[0], kinds), batch[1]), key)

    return augmented_step


@functools.partial(jax.jit, static_argnums=3)
def _augment_batch(key: jax.Array, number: jax.Array, inputs: Any, kinds: tuple[str, ...]) -> Any:
    key = jax.random.fold_in(jax.random.fold_in(key, _AUGMENT_STREAM), number)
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
        down, across = max(1, height // 8), max(1, width // 8)
        padded = jnp.pad(images, [(0, 0), (down, down), (across, across), (0, 0)])
        corners = jax.random.randint(
            crop_key, (count, 3), 0, 2 * jnp.array([[down, across, 0]]) + 1
        )
        crop = functools.partial(jax.lax.dynamic_slice, slice_sizes=images.shape[1:])
        images = jax.vmap(crop)(padded, corners)
    if "flip" in kinds:
        flipped = jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1))
        images = jnp.where(flipped, images[:, :, ::-1], images)
    return images

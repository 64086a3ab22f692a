"""What a study's settings stand for: the model, the optimiser, and each method's step."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import tsmix
from experiments._study import own_code
from experiments._study.augment import augmenting
from experiments._study.methods import Method, is_reference
from experiments._study.options import MODELS, Training
from tsmix import models, training

_MOMENTUM = 0.9


def build_model(name: str, num_classes: int, precision: str) -> nn.Module:
    if is_reference(name):
        return own_code.load_model(name, num_classes)
    kind, attributes = MODELS[name]
    return getattr(models, kind)(num_classes, dtype=precision, **attributes)


def adam(learning_rate: float) -> optax.GradientTransformation:
    return _optimizer("adam", learning_rate, 0.0, None)


def build_optimizer(settings: Training, rows: int) -> optax.GradientTransformation:
    steps = settings.epochs * -(-rows // settings.batch_size)
    decay_steps = steps if settings.schedule == "cosine" else None
    return _optimizer(
        settings.optimizer, settings.learning_rate, settings.weight_decay, decay_steps
    )


@functools.cache  # one object, so that runs share their compiled step
def _optimizer(
    name: str, learning_rate: float, weight_decay: float, decay_steps: int | None
) -> optax.GradientTransformation:
    rate = optax.cosine_decay_schedule(learning_rate, decay_steps) if decay_steps else learning_rate
    if name == "sgd":
        return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(rate, _MOMENTUM))
    return optax.adamw(rate, weight_decay=weight_decay) if weight_decay else optax.adam(rate)


def build_step(
    settings: Training,
    method: Method,
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    num_classes: int,
) -> Any:
    keywords: dict[str, Any]
    match method.family:
        case "own":
            keywords = {"objective": own_code.load_objective(method.reference)}
        case "focal":
            keywords = {"objective": _focal(settings.focal_gamma)}
        case "nn-mixup":
            keywords = {"objective": _neighbor_mixup(num_classes, method.d, settings.alpha)}
        case "label-smoothing":
            keywords = {"d": 0, "label_smoothing": settings.label_smoothing}
        case "regmixup":
            alpha = settings.regmixup_alpha or settings.alpha
            keywords = {"d": method.d, "alpha": alpha, "regmixup": True}
        case _:
            keywords = {"d": method.d, "alpha": settings.alpha}
    step = training.make_train_step(
        model, optimizer, num_classes=num_classes, devices=jax.devices(), **keywords
    )
    return augmenting(step, settings.augment) if settings.augment else step


def training_inputs(settings: Training, method: Method, inputs: Any, labels: Any) -> Any:
    if method.family == "nn-mixup":
        return tsmix.find_neighbors(inputs, labels, num_neighbors=settings.neighbors)
    return inputs


@functools.cache
def _neighbor_mixup(num_classes: int, d: int, alpha: float) -> training.Objective:
    mix = functools.partial(tsmix.neighbor_mixup, num_classes=num_classes, d=d, alpha=alpha)
    return training.Objective(mix)


@functools.cache
def _focal(gamma: float) -> training.Objective:
    """-(1 - p)^γ log p, of the label's probability p (Lin et al., arXiv 1708.02002)."""

    def loss(logits: jax.Array, soft_labels: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(logits)
        miss = jnp.maximum(-jnp.expm1(log_p), 1e-12)  # at 0, a γ below 1 has no finite slope
        return -(soft_labels * miss**gamma * log_p).sum(-1)

    return training.Objective(loss=loss)

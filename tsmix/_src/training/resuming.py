"""What must not change between a checkpoint and its resumption.

Functions cannot be compared, so probes record what an optimiser or an objective does. Checkpoints
store those numbers: a change to how they are made refuses every stored run.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tsmix._src.mixing.losses import Objective, row_losses, transformed
from tsmix._src.mixing.mixup import as_targets
from tsmix._src.training.batches import count_rows, take_rows
from tsmix._src.training.checkpoints import Settings
from tsmix._src.training.step import Recipe, TrainState

Probe = dict[str, list[float]]

CHANGEABLE = {
    "optimizer": "learning rate, schedule or other setting of the optimizer",
    "objective": "objective",
}
_KEYWORDS = ("d", "alpha", "per_example", "regmixup", "label_smoothing")
_TRIALS = 32
_PARTS = ("inputs", "labels", "losses", "gradients")
_TOLERANCE = 5e-4  # one bit of 0.999 ** step moves Adam's first update by 3e-5
# The share of a series' largest value that is rounding, as where a cosine schedule nears zero.
_NOISE = {"rule": 0, "schedule": 1e-6} | dict.fromkeys(_PARTS, 1e-4)


def describe_run(
    key: jax.Array,
    recipe: Recipe | None,
    state: TrainState,
    inputs: Any,
    labels: np.ndarray,
    batch_size: int,
    steps: int,
) -> Settings:
    def sample(count: int) -> Any:
        return take_rows(inputs, np.linspace(0, len(labels) - 1, count).astype(int))

    checksum = 0
    for array in (labels, *jax.tree.leaves(sample(16))):
        checksum = zlib.crc32(np.asarray(array, "<f4").tobytes(), checksum)
    settings = {
        "key": np.asarray(jax.random.key_data(key)).tolist(),
        "batch_size": int(batch_size),
        "data checksum": checksum,
    }
    if recipe is None:
        return settings
    settings |= {"num_classes": recipe.num_classes, **recipe.keywords}
    if not recipe.keywords:
        batch = sample(min(batch_size, len(labels)))
        settings["objective"] = probe_objective(recipe.objective, key, batch, recipe.num_classes)
    params = state.variables["params"]
    return settings | {"optimizer": probe_optimizer(recipe.optimizer, params, steps)}


def admit(
    folder: Path,
    state: TrainState,
    saved: Settings,
    fresh: TrainState,
    settings: Settings,
    may_change: Collection[str],
) -> TrainState:
    """The saved state, if it is of this run. What only one side states cannot be compared."""
    changes = {}
    for name, new in settings.items():
        old = saved.get(name)
        if old is None:
            continue
        if name in CHANGEABLE:
            if not agree(old, new):
                changes[name] = CHANGEABLE[name]
        elif old != new:
            changes["objective" if name in _KEYWORDS else name] = f"{name} ({old}, not {new})"
    if {"d", "objective"} <= {*saved, *settings}:
        changes["objective"] = "objective"  # one is built in, and the other is not

    for name, what in changes.items():
        if name not in may_change:
            remedy = f', or pass `may_change=["{name}"]` to go on with the new one'
            raise ValueError(
                f"{folder} holds a run with another {what}; use a new checkpoint folder"
                + (remedy if name in CHANGEABLE else "")
            )
    return _with_hyperparameters(state, fresh) if "optimizer" in changes else state


def _with_hyperparameters(state: TrainState, fresh: TrainState) -> TrainState:
    """`optax.inject_hyperparams` keeps the rate in the state, so the saved one would win."""

    def holds_some(node: Any) -> bool:
        return hasattr(node, "hyperparams")

    def renew(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if holds_some(old) else old

    opt_state = jax.tree.map(renew, state.opt_state, fresh.opt_state, is_leaf=holds_some)
    return dataclasses.replace(state, opt_state=opt_state)


def agree(saved: Probe, now: Probe) -> bool:
    """Schedules are compared as far as both go, so that a run can be given more epochs."""
    for name, values in now.items():
        length = min(len(values), len(saved[name]))
        old, new = saved[name][:length], values[:length]
        if not np.allclose(old, new, _TOLERANCE, _NOISE[name] * np.abs(old).max()):
            return False
    return True


@jax.default_matmul_precision("highest")
def probe_optimizer(optimizer: optax.GradientTransformation, params: Any, steps: int) -> Probe:
    """The sizes of its updates to made-up parameters, in a run of so many steps."""
    try:
        return _probe_optimizer(optimizer, params, steps, lambda size: min(size, 2))
    except Exception:  # it needs the real shapes, and says so in its own way
        return _probe_optimizer(optimizer, params, steps, int)


def _probe_optimizer(
    optimizer: optax.GradientTransformation, params: Any, steps: int, shrink: Callable[[int], int]
) -> Probe:
    random = np.random.RandomState(0)  # a frozen stream

    def draw(leaf: jax.Array) -> jax.Array:
        return jnp.asarray(random.normal(size=[shrink(size) for size in leaf.shape]), "f4")

    trees = [jax.tree.map(draw, params) for _ in range(3)]  # a point and two gradients

    def sizes(trials: Iterable[tuple[int, float, float, float]]) -> np.ndarray:
        """A trial is a step number, and a scale for each of the trees."""
        # Some optimisers subtract the point that they began at: were it near, rounding would rule.
        state = optimizer.init(jax.tree.map(jnp.zeros_like, trees[0]))
        done, rows = 0, []
        for count, *scales in trials:
            counts = np.array([done, count], np.int32)
            state, row = _update(optimizer, state, trees, counts, np.array(scales, np.float32))
            done = count + 1
            rows.append(row)
        return np.array(rows, np.float64)

    # No gradient shows weight decay, tiny ones an epsilon, huge ones clipping, and turns momentum.
    scales = [0.0] * 4 + list(np.geomspace(1e-9, 1e4, _TRIALS - 4))
    rule = sizes((i, 10 ** (i % 4), x, x * np.cos(2 * i)) for i, x in enumerate(scales))
    schedule = sizes((count, 0.01, 1, 0) for count in _probed_steps(steps))
    return {
        "rule": _as_list([*rule.sum(1), *rule[:4].sum(0), *rule.sum(0)]),
        "schedule": _as_list(schedule.sum(1)),
    }


def _probed_steps(steps: int) -> Iterator[int]:
    """Each of the first 100, then steps 1% apart."""
    count = 0
    while count < steps:
        yield count
        count += 1 + count // 100


@functools.partial(jax.jit, static_argnums=0)
def _update(
    optimizer: optax.GradientTransformation,
    state: optax.OptState,
    trees: list[Any],
    counts: jax.Array,
    scales: jax.Array,
) -> tuple[optax.OptState, jax.Array]:
    """The size of each parameter's update, once the step counters have skipped ahead."""

    def skip(leaf: jax.Array) -> jax.Array:
        is_counter = leaf.shape == () and leaf.dtype == counts.dtype
        return jnp.where(leaf == counts[0], counts[1], leaf) if is_counter else leaf

    params = jax.tree.map(lambda x: scales[0] * x, trees[0])
    gradients = jax.tree.map(lambda x, y: scales[1] * x + scales[2] * y, *trees[1:])
    changes, state = optimizer.update(gradients, jax.tree.map(skip, state), params)
    return state, jnp.stack([jnp.abs(leaf).sum() for leaf in jax.tree.leaves(changes)])


@jax.default_matmul_precision("highest")
def probe_objective(objective: Objective, key: jax.Array, inputs: Any, num_classes: int) -> Probe:
    """Random sums of what it makes of a batch of real inputs, with made-up labels and logits."""
    random = np.random.RandomState(0)
    weights = random.normal(size=4099)

    def random_sum(tree: Any) -> float:
        leaves = [np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)]
        return sum(float(x @ np.resize(weights, len(x))) for x in leaves)

    count = count_rows(inputs)
    sums = []
    for trial in range(_TRIALS):
        labels = random.permutation(np.arange(trial * count, (trial + 1) * count) % num_classes)
        changed, targets = _transform(objective, num_classes, key, trial, inputs, np.int32(labels))
        logits = random.normal(0, 2 ** (trial % 4), targets.shape).astype(np.float32)
        losses, gradients = _loss(objective, logits, targets)
        sums.append([random_sum(part) for part in (changed, targets, losses, gradients)])
    return dict(zip(_PARTS, map(_as_list, np.transpose(sums)), strict=True))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _transform(
    objective: Objective, classes: int, key: jax.Array, trial: int, inputs: Any, labels: jax.Array
) -> tuple[Any, jax.Array]:
    key = jax.random.fold_in(key, trial)
    return transformed(objective, key, inputs, as_targets(labels, classes))


@functools.partial(jax.jit, static_argnums=0)
def _loss(objective: Objective, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
    losses, pull_back = jax.vjp(lambda x: row_losses(objective, x, targets), logits)
    return losses, pull_back(jnp.ones_like(losses))


def _as_list(values: Any) -> list[float]:
    return [float(f"{x:.6g}") for x in np.nan_to_num(values, posinf=0, neginf=0)]

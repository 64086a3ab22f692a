"""What must not change between a checkpoint and its resumption."""

import dataclasses
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tsmix._src.training import probes
from tsmix._src.training.batches import take_rows
from tsmix._src.training.checkpoints import Settings
from tsmix._src.training.state import TrainState
from tsmix._src.training.step import Recipe

CHANGEABLE = {
    "optimizer": "learning rate, schedule or other setting of the optimizer",
    "objective": "objective",
}
_KEYWORDS = ("d", "alpha", "per_example", "regmixup", "label_smoothing")


def describe_run(
    key: jax.Array,
    recipe: Recipe | None,
    state: TrainState,
    data: tuple[Any, np.ndarray],
    batch_size: int,
    steps: int,
) -> Settings:
    (inputs, labels), checksum = data, 0

    def sample(count: int) -> Any:
        return take_rows(inputs, np.linspace(0, len(labels) - 1, count).astype(int))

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
        settings["objective"] = probes.probe_objective(
            recipe.objective, key, batch, recipe.num_classes
        )
    params = state.variables["params"]
    return settings | {"optimizer": probes.probe_optimizer(recipe.optimizer, params, steps)}


def admit(
    folder: Path,
    fresh: TrainState,
    settings: Settings,
    may_change: Collection[str],
    state: TrainState,
    saved: Settings,
) -> TrainState:
    """The saved state, if it is of this run. What only one side states cannot be compared."""
    changes = {}
    for name in (name for name in settings if name in saved):
        old, new = saved[name], settings[name]
        if name in CHANGEABLE:
            if not probes.agree(old, new):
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

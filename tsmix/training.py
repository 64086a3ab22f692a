"""Data-parallel training of any Flax model, with Mixup or your own objective, and checkpoints."""

from tsmix._src.mixing.losses import Objective
from tsmix._src.training.batch_stats import reestimate_batch_stats
from tsmix._src.training.checkpoints import load_variables, save_variables
from tsmix._src.training.devices import Team
from tsmix._src.training.forward import as_apply_fn, predict
from tsmix._src.training.loop import DivergenceError, Progress, train
from tsmix._src.training.passes import ForwardPass
from tsmix._src.training.step import TrainState, init_state, make_train_step

__all__ = [
    "DivergenceError",
    "ForwardPass",
    "Objective",
    "Progress",
    "Team",
    "TrainState",
    "as_apply_fn",
    "init_state",
    "load_variables",
    "make_train_step",
    "predict",
    "reestimate_batch_stats",
    "save_variables",
    "train",
]

"""The training loop."""

import collections
import contextlib
import dataclasses
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.faults import checked
from tsmix._src.core.intake import as_labels
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.storage import locked
from tsmix._src.training import checkpoints
from tsmix._src.training.batch_stats import CleanStats, has_batch_stats
from tsmix._src.training.batches import count_rows, make_feed
from tsmix._src.training.devices import (
    Team,
    as_devices,
    from_leader,
    is_alone,
    largest,
    outside_mesh,
)
from tsmix._src.training.resuming import CHANGEABLE, admit, describe_run
from tsmix._src.training.step import Step, TrainState, recipe_of

_ACCELERATOR_LEAD = 64  # steps that the host may queue before it waits for one
_BATCHES_EACH_EPOCH = 10  # that give `on_epoch` its statistics
_EPOCH_LOSSES = "epoch losses"  # in a checkpoint, so that a resumed epoch has the same mean


class DivergenceError(FloatingPointError):
    """The loss or the variables stopped being finite."""


@dataclasses.dataclass(frozen=True)
class Progress:
    """What `train` reports of a finished step.

    Attributes:
      step: Its number, from 1.
      total_steps: The number of the run's last step.
      epoch: Its epoch, from 1.
      loss: The loss of its batch; for `on_epoch`, the mean over the epoch's batches.
    """

    step: int
    total_steps: int
    epoch: int
    loss: float


@outside_mesh
def train(
    key: jax.Array,
    step: Step,
    state: TrainState,
    inputs: Any,
    labels: Any,
    *,
    epochs: int,
    batch_size: int = 500,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 120.0,
    on_progress: Callable[[Progress], None] | None = None,
    data_on_device: bool | None = None,
    may_change: Collection[str] = (),
    on_epoch: Callable[[Progress, TrainState], bool | None] | None = None,
    batch_stats: Literal["clean", "running"] = "clean",
) -> TrainState:
    """Takes steps until `state.step` has covered `epochs` passes over the data.

    Each epoch is shuffled anew and sees every row once; its last batch may be short. All
    randomness comes from `key` and the step number, so a resumed run ends where an undisturbed
    one does.

    If the objective changes the inputs, as Mixup does, batch norm's running averages do not suit
    clean ones. The statistics are then measured on `inputs`: on all of them for the final state,
    and on ten batches for `on_epoch`. Training itself and its checkpoints keep the averages.

    Args:
      key: A random key.
      step: From `make_train_step`, or any function of that form. Wrap ours with
        `functools.wraps`, so that its devices, optimiser and objective stay known.
      state: The state to start from. It is donated.
      inputs: An array `[N, ...]` or a pytree of them. A memory map is read a batch at a time.
      labels: Integers `[N]` or soft labels `[N, K]`.
      epochs: Passes over the data, counted from step 0.
      batch_size: Rows per step, over all devices together.
      checkpoint_dir: A folder for the two newest checkpoints. If it holds one, training goes on
        from there; one of another run is refused. Ctrl-C and SIGTERM wait for a last save. Of
        several processes, only the first uses the folder.
      checkpoint_seconds: The time between checkpoints. One is also saved at the end.
      on_progress: Called once for each step, a little after it.
      data_on_device: Whether to copy all the data to the devices first. By default that is done
        on an accelerator, for arrays that take at most a quarter of its memory.
      may_change: `"optimizer"`, `"objective"` or both, to go on from a checkpoint though these
        differ from its own, as with a lower learning rate. The optimiser's state is kept.
      on_epoch: Called at the end of each epoch, before its checkpoint, with the mean loss of its
        batches and the state, which is valid only during the call. If it returns True, training
        saves and stops there. Of several processes, all must return the same.
      batch_stats: `"running"` hands out the running averages, for those who measure the
        statistics themselves.

    Returns:
      The final state.

    Raises:
      DivergenceError: If the loss stops being finite. No such state is saved.
      ValueError: For bad data, or a checkpoint with another model, key, data, batch size,
        objective or optimiser. After the first step, if statistics are to be measured on inputs
        that the model does not take as they are.
      OSError: If the folder is in use, or a checkpoint cannot be written or read just now.

    Example:
      >>> import jax, numpy as np, optax
      >>> from tsmix import models, training
      >>> key, x, y = jax.random.key(0), np.eye(4), np.array([0, 1, 0, 1])
      >>> model, sgd = models.MLP(2, widths=()), optax.sgd(0.1)
      >>> step = training.make_train_step(model, sgd, num_classes=2, objective=training.Objective())
      >>> state = training.init_state(key, model, sgd, x)
      >>> int(training.train(key, step, state, x, y, epochs=3, batch_size=2).step)
      6
    """
    arguments.require_int("epochs", epochs, 1)
    arguments.require_int("batch_size", batch_size, 1)
    if not checkpoint_seconds >= 0:
        raise ValueError(f"checkpoint_seconds must not be negative, not {checkpoint_seconds}")
    may_change = [may_change] if isinstance(may_change, str) else list(may_change)
    for name in may_change:
        arguments.require_choice("may_change", name, CHANGEABLE)
    arguments.require_choice("batch_stats", batch_stats, ("clean", "running"))
    labels = np.asarray(labels)
    count = count_rows((inputs, labels))
    recipe = recipe_of(step)
    if recipe:
        _require_valid_labels(labels, recipe.num_classes)
    devices = recipe.devices if recipe else as_devices(None)
    team = Team(devices)
    steps_per_epoch = math.ceil(count / batch_size)
    total = epochs * steps_per_epoch
    order_key, step_key = jax.random.split(key)
    lead = 1 if devices[0].platform == "cpu" else _ACCELERATOR_LEAD
    losses = _Losses(total, steps_per_epoch, on_progress)
    feed = make_feed((inputs, labels), devices, data_on_device)
    is_wanted = batch_stats == "clean" and has_batch_stats(state.variables)
    stats = CleanStats(step, inputs, batch_size, is_wanted=is_wanted)

    with contextlib.ExitStack() as stack:
        saver = None
        if checkpoint_dir is not None:
            settings = describe_run(key, recipe, state, inputs, labels, batch_size, total)
            saver = _Saver(Path(checkpoint_dir), settings, checkpoint_seconds, team)
            state, losses.of_epoch = saver.resume(state, may_change, stack)
        if int(state.step) > total:
            raise ValueError(f"the run is at step {int(state.step)}, past its {epochs} epochs")

        for number, rows in _schedule(order_key, count, batch_size, int(state.step), total):
            state, metrics = stats.step(state, feed(rows), step_key)
            losses.add(number, metrics["loss"], lead)
            is_last = number == total
            if on_epoch is not None and number % steps_per_epoch == 0:
                progress = losses.close_epoch(number)
                is_last |= bool(on_epoch(progress, stats.renew(state, _BATCHES_EACH_EPOCH)))
            may_ask = is_alone(team) or number % lead == 0  # asking the others empties the queue
            if (saver and may_ask and saver.is_due()) or is_last:
                losses.report(0)
                _require_finite(state)
                if saver:
                    saver.save(state, losses.of_epoch)
            if is_last:
                break
    if stats.awaits_a_step:  # the run was over already, so a copy takes one
        first_batch = feed(np.arange(min(batch_size, count)))
        stats.step(jax.tree.map(jax.numpy.copy, state), first_batch, step_key)
    return stats.renew(state)


@dataclasses.dataclass
class _Losses:
    """Reads each loss some steps late, so that the devices always have work queued."""

    total_steps: int
    steps_per_epoch: int
    on_progress: Callable[[Progress], None] | None
    of_epoch: tuple[float, int] = (0.0, 0)  # their sum and their number, so far
    waiting: collections.deque = dataclasses.field(default_factory=collections.deque)

    def add(self, number: int, loss: jax.Array, lead: int) -> None:
        self.waiting.append((number, loss))
        self.report(lead)

    def report(self, left: int) -> None:
        while len(self.waiting) > left:
            number, loss = self.waiting.popleft()
            epoch = math.ceil(number / self.steps_per_epoch)
            progress = Progress(number, self.total_steps, epoch, float(loss))
            if not math.isfinite(progress.loss):
                raise DivergenceError(
                    f"the loss became {progress.loss} at step {number} (epoch {epoch}); "
                    "lower the learning rate, and check that the inputs are finite"
                )
            total, count = self.of_epoch if (number - 1) % self.steps_per_epoch else (0.0, 0)
            self.of_epoch = total + progress.loss, count + 1
            if self.on_progress is not None:
                self.on_progress(progress)

    def close_epoch(self, number: int) -> Progress:
        self.report(0)
        total, count = self.of_epoch
        return Progress(number, self.total_steps, number // self.steps_per_epoch, total / count)


@dataclasses.dataclass
class _Saver:
    """Keeps a run in its folder. Ctrl-C and SIGTERM wait for a save, unless a second one comes."""

    folder: Path
    settings: checkpoints.Settings
    seconds: float
    team: Team
    last_save: float = 0.0
    own_signal: int = 0
    team_signal: int = 0  # what any process had received, when they last compared
    old_handlers: dict[int, Any] = dataclasses.field(default_factory=dict)

    def resume(
        self, state: TrainState, may_change: Collection[str], stack: contextlib.ExitStack
    ) -> tuple[TrainState, tuple[float, int]]:
        """The newest saved state, if any, and its epoch's losses. `stack` keeps the lock."""

        def restore() -> tuple[int, list[float]]:
            nonlocal state
            stack.enter_context(locked(self.folder))
            saved, settings = checkpoints.restore_state(self.folder, state)
            state = admit(self.folder, saved, settings, state, self.settings, may_change)
            return int(state.step), settings.get(_EPOCH_LOSSES, [0.0, 0])

        done, losses = self.team.decide(restore)
        if done:
            state = from_leader(self.team, state)
        stack.enter_context(self._holding_signals())
        self.last_save = time.monotonic()
        return state, tuple(losses)

    def is_due(self) -> bool:
        is_overdue = self.team.leads and time.monotonic() - self.last_save >= self.seconds
        self.team_signal, due = largest(self.team, self.own_signal, is_overdue)
        return bool(due or self.team_signal)

    def save(self, state: TrainState, epoch_losses: tuple[float, int]) -> None:
        settings = self.settings | {_EPOCH_LOSSES: list(epoch_losses)}
        self.team.decide(lambda: checkpoints.save_state(self.folder, state, settings))
        if self.team_signal:
            self._deliver(self.team_signal)
        self.last_save = time.monotonic()

    @contextlib.contextmanager
    def _holding_signals(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.old_handlers[number] = signal.signal(number, self._receive)
        try:
            yield
        finally:
            self._restore_handlers()
        if self.own_signal:
            self._deliver(self.own_signal)

    def _receive(self, number: int, _: object) -> None:
        self.own_signal = number
        self._restore_handlers()

    def _deliver(self, number: int) -> None:
        """Runs the handler that was there before. If that lets the program go on, so be it."""
        self._restore_handlers()
        self.own_signal = self.team_signal = 0
        signal.raise_signal(number)

    def _restore_handlers(self) -> None:
        while self.old_handlers:
            signal.signal(*self.old_handlers.popitem())


def _schedule(
    key: jax.Array, count: int, batch_size: int, done: int, total: int
) -> Iterator[tuple[int, np.ndarray]]:
    """The number and rows of each step after `done`. Shuffling on the host waits for no step."""
    seed = np.asarray(jax.random.key_data(key)).tolist()
    for index in range(done, total):
        epoch, batch = divmod(index, math.ceil(count / batch_size))
        if batch == 0 or index == done:
            order = np.random.RandomState([*seed, epoch]).permutation(count)  # a frozen stream
        yield index + 1, order[batch * batch_size : (batch + 1) * batch_size]


def _require_valid_labels(labels: np.ndarray, num_classes: int) -> None:
    logits = np.broadcast_to(np.float32(0), (len(labels), num_classes))  # only their shape is used
    converted = as_labels(labels, logits.shape, "(rows, num_classes)")
    valid = validity.valid_labels(converted, num_classes).all()
    checked((None, valid), Predictions(logits, converted))


def _require_finite(state: TrainState) -> None:
    changing = state.variables | {"constants": None}  # an attention mask may hold -inf
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(changing)):
        raise DivergenceError(
            f"the model's variables are not finite after step {int(state.step)}; "
            "lower the learning rate, and check the scale of the inputs"
        )

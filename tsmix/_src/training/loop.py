"""The training loop."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal, Self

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
from tsmix._src.training.step import Recipe, Step, TrainState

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
    folder, labels = None if checkpoint_dir is None else Path(checkpoint_dir), np.asarray(labels)
    count = count_rows((inputs, labels))
    recipe: Recipe | None = getattr(step, "tsmix_recipe", None)
    if recipe:
        _require_valid_labels(labels, recipe.num_classes)
    steps_per_epoch = -(-count // batch_size)
    total = epochs * steps_per_epoch
    order_key, step_key = jax.random.split(key)

    devices = recipe.devices if recipe else as_devices(None)
    team, lead = Team(devices), 1 if devices[0].platform == "cpu" else _ACCELERATOR_LEAD
    losses = _Losses(total, steps_per_epoch, on_progress)
    feed = make_feed((inputs, labels), devices, data_on_device)
    is_wanted = batch_stats == "clean" and has_batch_stats(state.variables)
    stats = CleanStats(step, inputs, batch_size, is_wanted=is_wanted)

    with contextlib.ExitStack() as stack:
        stop = _DeferredStop()
        if folder is not None:
            settings = describe_run(key, recipe, state, (inputs, labels), batch_size, total)
            check = functools.partial(admit, folder, state, settings, may_change)
            state, losses.of_epoch = _resume(folder, state, check, team, stack)
            stack.enter_context(stop)
        if int(state.step) > total:
            raise ValueError(f"the run is at step {int(state.step)}, past its {epochs} epochs")

        last_save = time.monotonic()
        for number, rows in _schedule(order_key, count, batch_size, int(state.step), total):
            state, metrics = stats.step(state, feed(rows), step_key)
            losses.add(number, metrics["loss"], lead)
            last = number == total
            if on_epoch is not None and number % steps_per_epoch == 0:
                progress = losses.close_epoch(number)
                last |= bool(on_epoch(progress, stats.renew(state, _BATCHES_EACH_EPOCH)))
            received, due = 0, int(last)
            if folder is not None and (is_alone(team) or number % lead == 0):
                overdue = team.leads and time.monotonic() - last_save >= checkpoint_seconds
                received, due = largest(team, stop.received, due or overdue)
            if received or due:
                losses.report(0)
                _require_finite(state)
                if folder is not None:
                    saved = settings | {_EPOCH_LOSSES: losses.of_epoch}
                    team.decide(functools.partial(checkpoints.save_state, folder, state, saved))
                    if received:
                        stop.deliver(received)
                last_save = time.monotonic()
            if last:
                break
    if stats.awaits_a_step:  # the run was over already, so a copy takes one
        copy, rows = jax.tree.map(jax.numpy.copy, state), np.arange(min(batch_size, count))
        stats.step(copy, feed(rows), step_key)
    return stats.renew(state)


class _Losses:
    """Reads each loss some steps late, so that the devices always have work queued."""

    def __init__(
        self, total: int, steps_per_epoch: int, on_progress: Callable[[Progress], None] | None
    ) -> None:
        self._total, self._steps_per_epoch, self._on_progress = total, steps_per_epoch, on_progress
        self._waiting: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self.of_epoch = [0.0, 0]  # their sum and their number, so far

    def add(self, number: int, loss: jax.Array, lead: int) -> None:
        self._waiting.append((number, loss))
        self.report(lead)

    def report(self, left: int) -> None:
        while len(self._waiting) > left:
            number, loss = self._waiting.popleft()
            epoch = -(-number // self._steps_per_epoch)
            progress = Progress(number, self._total, epoch, float(loss))
            if not math.isfinite(progress.loss):
                raise DivergenceError(
                    f"the loss became {progress.loss} at step {number} (epoch {epoch}); "
                    "lower the learning rate, and check that the inputs are finite"
                )
            total, count = self.of_epoch if (number - 1) % self._steps_per_epoch else (0.0, 0)
            self.of_epoch = [total + progress.loss, count + 1]
            if self._on_progress is not None:
                self._on_progress(progress)

    def close_epoch(self, number: int) -> Progress:
        self.report(0)
        total, count = self.of_epoch
        return Progress(number, self._total, number // self._steps_per_epoch, total / count)


def _resume(
    folder: Path,
    state: TrainState,
    check: Callable[[TrainState, checkpoints.Settings], TrainState],
    team: Team,
    stack: contextlib.ExitStack,
) -> tuple[TrainState, list[float]]:
    """The newest saved state, if there is one, and its epoch's losses. `stack` keeps the lock."""

    def restore() -> tuple[int, list[float]]:
        nonlocal state
        stack.enter_context(locked(folder))
        state, settings = checkpoints.restore_state(folder, state, check)
        return int(state.step), settings.get(_EPOCH_LOSSES, [0.0, 0])

    resumed, losses = team.decide(restore)
    return from_leader(team, state) if resumed else state, losses


def _schedule(
    key: jax.Array, count: int, batch_size: int, done: int, total: int
) -> Iterator[tuple[int, np.ndarray]]:
    """The number and rows of each step after `done`. Shuffling on the host waits for no step."""
    seed = np.asarray(jax.random.key_data(key)).tolist()
    for index in range(done, total):
        epoch, batch = divmod(index, -(-count // batch_size))
        if batch == 0 or index == done:
            order = np.random.RandomState([*seed, epoch]).permutation(count)  # a frozen stream
        yield index + 1, order[batch * batch_size : (batch + 1) * batch_size]


def _require_valid_labels(labels: np.ndarray, num_classes: int) -> None:
    shape = len(labels), num_classes
    converted = as_labels(labels, shape, "(rows, num_classes)")
    valid = validity.valid_labels(jax.numpy.asarray(converted), num_classes).all()
    if not valid:
        logits = np.broadcast_to(np.float32(0), shape)
        checked((None, valid), Predictions(logits, converted, None, None, "logits"))


def _require_finite(state: TrainState) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.variables)):
        raise DivergenceError(
            f"the model's variables are not finite after step {int(state.step)}; "
            "lower the learning rate, and check the scale of the inputs"
        )


class _DeferredStop:
    """Holds Ctrl-C and SIGTERM back until the block ends. A second one is delivered at once."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.received and error_type is None:
            self.deliver(self.received)
        self._restore()

    def deliver(self, number: int) -> None:
        """Runs the handler that was there before. If that lets the program go on, so be it."""
        self._restore()
        self.received = 0
        signal.raise_signal(number)

    def _receive(self, number: int, _: object) -> None:
        self.received = number
        self._restore()

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

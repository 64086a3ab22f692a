import dataclasses
import functools
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
from filelock import FileLock

from tests.support.own_model import ADAM, OWN_OBJECTIVE, OwnModel, blobs, fit, fit_until, resume
from tsmix import training
from tsmix._src.training import loop
from tsmix._src.training.batches import make_feed
from tsmix.data import NormalizedImages


def test_each_epoch_sees_every_row_once_in_a_new_order():
    batches = []

    def step(state, batch, key):
        batches.append(batch[0])
        return dataclasses.replace(state, step=state.step + 1), {"loss": 0.0}

    state = training.TrainState.create({"params": np.zeros(1)}, ADAM)
    rows = np.arange(50)
    training.train(jax.random.key(0), step, state, rows, rows, epochs=2, batch_size=20)
    assert [len(batch) for batch in batches] == [20, 20, 10] * 2
    first, second = np.concatenate(batches).reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(rows) and first != second


def test_epochs_are_reported_with_their_mean_loss_also_across_a_resume(tmp_path):
    seen, rows = [], np.arange(50)

    def step(state, batch, key):
        if state.step == stop_at:
            raise KeyboardInterrupt
        return dataclasses.replace(state, step=state.step + 1), {"loss": state.step**2}

    def on_epoch(at, state):
        seen.append((at.epoch, int(state.step), at.loss))
        return at.epoch == 3

    def run():
        state = training.TrainState.create({"params": np.zeros(1)}, ADAM)
        options = {"checkpoint_dir": tmp_path, "checkpoint_seconds": 0, "on_epoch": on_epoch}
        key = jax.random.key(0)
        return training.train(key, step, state, rows, rows, epochs=9, batch_size=25, **options)

    stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        run()
    stop_at = None
    assert run().step == 6 and (tmp_path / "step-6").exists()
    assert seen == [(1, 2, (0 + 1) / 2), (2, 4, (4 + 9) / 2), (3, 6, (16 + 25) / 2)]


def test_training_learns():
    variables = fit(epochs=30).variables
    inputs, labels = blobs(300, seed=1)
    assert np.mean(training.predict(OwnModel(), variables, inputs).argmax(1) == labels) > 0.9


def test_a_run_resumed_within_an_epoch_ends_as_an_undisturbed_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_until(5, "relative")
    (tmp_path / "relative" / "step-6.orbax-checkpoint-tmp").mkdir()  # as a killed save leaves
    state, steps = resume("relative")
    assert steps == list(range(6, 13))
    chex.assert_trees_all_equal(state, jax.device_get(fit()))
    assert {path.name for path in Path("relative").glob("step*")} == {"step-5", "step-12"}
    assert resume("relative")[1] == []


def test_resume_on_another_number_of_devices(tmp_path):
    fit_until(3, tmp_path, devices=8, **OWN_OBJECTIVE)
    state, steps = resume(tmp_path, devices=1, **OWN_OBJECTIVE)
    assert steps == list(range(4, 9))
    chex.assert_trees_all_close(state, jax.device_get(fit(**OWN_OBJECTIVE)), atol=1e-5)


def test_a_wrapped_step_trains_and_resumes_as_the_step_does(tmp_path):
    def wrap(step):
        return lambda *arguments: step(*arguments)

    fit_until(2, tmp_path, wrap=wrap)
    chex.assert_trees_all_equal(resume(tmp_path)[0], jax.device_get(fit()))
    assert resume(tmp_path, wrap=wrap)[1] == []
    with pytest.raises(ValueError, match="another d"):
        fit(checkpoint_dir=tmp_path, d=1, wrap=lambda step: functools.wraps(step)(wrap(step)))


def test_a_folder_in_use_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(OSError, match="in use"):
        fit(checkpoint_dir=tmp_path)


def test_divergence_ends_the_run_and_is_not_saved(tmp_path):
    inputs, labels = blobs(50)
    inputs[7] = np.inf
    with pytest.raises(training.DivergenceError, match=r"loss became nan at step \d \(epoch 1\)"):
        fit(data=(inputs, labels), checkpoint_dir=tmp_path, checkpoint_seconds=0)
    for path in tmp_path.glob("step-*"):
        chex.assert_tree_all_finite(training.load_variables(path))


def test_bad_data_is_refused_before_training():
    inputs, labels = blobs(50)
    with pytest.raises(ValueError, match=r"lengths \[50, 49\]"):
        fit(data=(inputs, labels[1:]))
    labels[31] = 2
    with pytest.raises(ValueError, match="label 2 in row 31"):
        fit(data=(inputs, labels))


def test_data_on_the_device_gives_the_same_run():
    on_host, resident = (
        fit(devices=8, data_on_device=flag, **OWN_OBJECTIVE) for flag in (False, True)
    )
    chex.assert_trees_all_equal(jax.device_get(on_host), jax.device_get(resident))
    images = np.random.default_rng(0).integers(256, size=(9, 2, 2, 3), dtype=np.uint8)
    view, rows = NormalizedImages(images, rows=[8, 1, 5, 3]), np.array([2, 0])
    (batch,) = make_feed([view], tuple(jax.devices()), True)(rows)
    np.testing.assert_allclose(batch, view[rows], atol=1e-6)


def test_on_an_accelerator_the_host_runs_ahead_of_the_losses(monkeypatch):
    monkeypatch.setattr(
        loop, "as_devices", lambda _: [SimpleNamespace(platform="gpu", process_index=0)]
    )
    queued, leads = [], []

    def step(state, batch, key):
        queued.append(batch)
        return state, {"loss": 0.0}

    state, rows = training.TrainState.create({"params": np.zeros(1)}, ADAM), np.arange(100)
    options = {"epochs": 1, "batch_size": 1, "data_on_device": False}
    options["on_progress"] = lambda progress: leads.append(len(queued) - progress.step)
    training.train(jax.random.key(0), step, state, rows, rows, **options)
    assert leads == [64] * 36 + list(range(63, -1, -1))

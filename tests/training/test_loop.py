import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
from filelock import FileLock

from tests.support.own_model import ADAM, OwnModel, blobs, fit
from tsmix import training
from tsmix._src.training import loop
from tsmix._src.training.feed import make_feed
from tsmix.data import NormalizedImages

FIXTURES = Path(__file__).parent.parent / "fixtures"


class StopError(Exception):
    pass


def stop_after(last):
    def on_progress(progress):
        if progress.step > last:
            raise StopError

    return on_progress


def fit_until(step, folder, **options):
    with pytest.raises(StopError):
        fit(checkpoint_dir=folder, checkpoint_seconds=0, on_progress=stop_after(step), **options)


def resume(folder, **options):
    seen = []
    state = fit(checkpoint_dir=folder, on_progress=seen.append, **options)
    return jax.device_get(state), [progress.step for progress in seen]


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
    fit_until(4, tmp_path, model=OwnModel(), devices=2)
    state, _ = resume(tmp_path, model=OwnModel(), devices=1)
    chex.assert_trees_all_close(state, jax.device_get(fit(model=OwnModel())), atol=1e-5)


def test_a_damaged_checkpoint_falls_back_on_the_one_before(tmp_path):
    fit_until(5, tmp_path)
    shutil.rmtree(tmp_path / "step-5" / "state")
    with pytest.warns(UserWarning, match="step-5 cannot be read.*step-4"):
        assert resume(tmp_path)[1][0] == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d": 1}, "another d"),
        ({"seed": 1}, "another key"),
        ({"batch_size": 10}, "another batch_size"),
        ({"data": blobs(50, seed=1)}, "another data checksum"),
        ({"model": OwnModel(width=9)}, "another model"),
        ({"epochs": 1}, "past its 1 epochs"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(tmp_path, change, message):
    fit(checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=message):
        fit(checkpoint_dir=tmp_path, **change)
    assert resume(tmp_path)[1] == []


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


def test_variables_come_back_exactly_and_are_never_overwritten(tmp_path):
    variables = jax.device_get(fit().variables)
    training.save_variables(tmp_path / "weights", variables)
    chex.assert_trees_all_equal(training.load_variables(tmp_path / "weights"), variables)
    with pytest.raises(FileExistsError):
        training.save_variables(tmp_path / "weights", variables)


def test_format_1_opens_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-format-1", tmp_path / "copy")
    recorded = json.loads((folder / "expected.json").read_text())
    variables = training.load_variables(folder / "step-3")
    assert jax.tree.map(np.ndarray.tolist, variables) == recorded
    assert resume(folder, epochs=2)[1] == [4, 5, 6]


def test_data_on_the_device_gives_the_same_run():
    on_host, resident = (fit(devices=2, data_on_device=flag) for flag in (False, True))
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

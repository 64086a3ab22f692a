import errno
import json
import os
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as orbax

from tests.support.own_model import OWN_OBJECTIVE, OwnModel, blobs, fit, fit_until, focal, resume
from tsmix import training

FIXTURES = Path(__file__).parent.parent / "fixtures"
SLOWER = optax.adam(1e-3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit_until(5, folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """A run that was stopped with checkpoints of steps 4 and 5."""
    return shutil.copytree(saved, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("step*/**/*") if path.is_file()}


def cut(path):
    path.write_bytes(path.read_bytes()[:50])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "spoil"),
    [
        ("state", shutil.rmtree),
        ("_CHECKPOINT_METADATA", Path.unlink),
        ("state/_METADATA", cut),
        ("state/manifest.ocdbt", flip),
        ("state/d/*", Path.unlink),
        ("state/d/*", cut),
    ],
)
def test_a_damaged_checkpoint_falls_back_on_the_one_before(folder, pattern, spoil):
    spoil(*(folder / "step-5").glob(pattern))
    with pytest.warns(UserWarning, match="step-5 cannot be read.*step-4"):
        assert resume(folder)[1][0] == 5
    assert (folder / "step-5.damaged").is_dir()


def caused_by(cause):
    error = Exception("Encountered error while reading array index")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        *(OSError(code, os.strerror(code)) for code in (errno.EIO, errno.EMFILE, errno.ESTALE)),
        TimeoutError(),
        MemoryError(),
        RuntimeError("can't start new thread"),
        ValueError("PERMISSION_DENIED: Failed to open: Permission denied [os_error_code='13']"),
        ValueError("DEADLINE_EXCEEDED: Error reading local file"),
        caused_by(ValueError("NOT_FOUND: Error reading: No such device [os_error_code='19']")),
        caused_by(ValueError("ZSTD_decompressStream() failed: Allocation error")),
    ],
    ids=repr,
)
def test_a_passing_error_in_orbax_costs_no_checkpoint(folder, monkeypatch, error):
    def load(path):
        if path.name == "step-5":
            raise error
        return real(path)

    real, before = orbax.load, contents(folder)
    monkeypatch.setattr(orbax, "load", load)
    with pytest.raises(MemoryError if isinstance(error, MemoryError) else OSError):
        resume(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("pattern", ["_CHECKPOINT_METADATA", "state/_METADATA", "state/d/*"])
def test_a_file_that_will_not_open_costs_no_checkpoint(folder, pattern):
    """A link to itself fails in the system, for any user, as a bad disk or mount does."""
    (path,) = (folder / "step-5").glob(pattern)
    aside = path.rename(folder / "aside")
    path.symlink_to(path)
    with pytest.raises(OSError, match=rf"step-5 \({os.strerror(errno.ELOOP)}\).*kept"):
        resume(folder)
    aside.replace(path)
    assert resume(folder)[1][0] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d": 1}, "another d"),
        ({"seed": 1}, "another key"),
        ({"batch_size": 10}, "another batch_size"),
        ({"data": blobs(50, seed=1)}, "another data checksum"),
        ({"model": OwnModel(width=9)}, "another model"),
        ({"epochs": 1}, "past its 1 epochs"),
        ({"optimizer": SLOWER}, r'another learning rate.*may_change=\["optimizer"\]'),
        ({"optimizer": SLOWER, "may_change": ["objective"]}, "another learning rate"),
        ({"objective": OWN_OBJECTIVE["objective"]}, "another objective"),
        ({"seed": 1, "may_change": ["key"]}, "may_change must be one of"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(folder, change, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        fit(checkpoint_dir=folder, **change)
    assert contents(folder) == before
    assert resume(folder)[1][0] == 6


def test_a_users_objective_resumes_exactly_and_only_as_itself(tmp_path):
    fit_until(3, tmp_path, **OWN_OBJECTIVE)
    other = OWN_OBJECTIVE | {"objective": training.Objective(loss=focal)}
    for options in (other, OWN_OBJECTIVE | {"objective": None}):
        with pytest.raises(ValueError, match=r'another objective.*may_change=\["objective"\]'):
            resume(tmp_path, **options)
    state, steps = resume(tmp_path, **OWN_OBJECTIVE)
    assert steps == list(range(4, 9))
    chex.assert_trees_all_equal(state, jax.device_get(fit(**OWN_OBJECTIVE)))
    assert resume(tmp_path, may_change=["objective"], **other)[1] == []


@pytest.mark.parametrize("sgd", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_the_rate_can_be_changed_on_purpose(tmp_path, sgd):
    def apply_fn(variables, inputs, forward):
        return inputs * variables["params"], {}

    def run(rate, epochs, **options):
        optimizer, ones = sgd(rate), np.ones((1, 2), np.float32)
        objective = training.Objective(loss=slope_of_one)
        step = training.make_train_step(
            apply_fn, optimizer, num_classes=2, objective=objective, devices=jax.devices()[:1]
        )
        state = training.TrainState.create({"params": np.float32(0)}, optimizer)
        options |= {"epochs": epochs, "checkpoint_dir": tmp_path}
        state = training.train(jax.random.key(0), step, state, ones, [0], **options)
        return state.variables["params"]

    assert run(1.0, 2) == -2
    with pytest.raises(ValueError, match="another learning rate"):
        run(0.25, 3)
    assert run(0.25, 3, may_change=["optimizer"]) == -2.25
    assert run(0.25, 3) == -2.25


def slope_of_one(logits, soft_labels):
    return logits[:, 0]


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
    with pytest.raises(ValueError, match="another objective"):
        resume(folder, objective=OWN_OBJECTIVE["objective"])
    assert resume(folder, epochs=2)[1] == [4, 5, 6]


def test_another_process_knows_a_stored_optimiser_and_objective_again(tmp_path):
    """It was saved after one epoch, on one device, with JAX 0.10."""
    folder = shutil.copytree(FIXTURES / "checkpoint-format-1-probes", tmp_path / "copy")
    with pytest.raises(ValueError, match="another learning rate"):
        resume(folder, optimizer=SLOWER, **OWN_OBJECTIVE)
    assert resume(folder, epochs=2, devices=8, **OWN_OBJECTIVE)[1] == [3, 4]

"""The baselines, and the flags that change how a model is trained."""

import argparse
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from experiments import gaussian
from experiments._study import recipes, runs, settings
from experiments._study.recipes import augment, augmenting
from experiments._study.runs import Plan
from experiments._study.settings import parse_method
from tests.support import reference
from tsmix import models, training

COMMAND = [gaussian, "--mu", "0.1", "--model", "mlp"]
METHODS = ["erm", "early-stopping", "label-smoothing", "focal", "2-nn-mixup", "2-cutmix"]
EPOCHS = 7
STUDY = [*COMMAND, "--epochs", EPOCHS, "--patience", 2, "--methods", *METHODS]


def results(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


def pick(items, method, **keys):
    return next(x for x in items if (keys | {"method": method}).items() <= x.items())


def config_of(*flags, dataset=""):
    parser = argparse.ArgumentParser()
    settings.add_preset_flags(parser, "")
    settings.add_training_flags(parser, ["erm"])
    parsed = parser.parse_args(list(map(str, flags)), argparse.Namespace(dataset=dataset))
    return settings.training_config(parsed, quick={"epochs": 4})


@pytest.fixture(scope="module")
def finished(call, tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    run = call(*STUDY, "--out", folder)
    assert run.returncode == 0, run.stderr
    return folder


def test_each_run_has_its_curve_which_ends_at_its_saved_predictions(finished):
    for method in {*METHODS} - {"early-stopping"}:
        curve = pick(results(finished)["curves"], method)
        assert curve["epoch"] == list(range(1, EPOCHS + 1)) and curve["loss"][-1] < curve["loss"][0]
        held = np.load(finished / f"runs/mu0.1-{method}-seed0/calibration-standard.npz")
        logits, labels = held["logits"], held["labels"]
        assert curve["held_out_nll"][-1] == pytest.approx(reference.nll(logits, labels), rel=1e-5)
        assert curve["held_out_accuracy"][-1] == np.mean(logits.argmax(1) == labels)
    assert (finished / "curves" / "mu0.1.png").exists()


def test_early_stopping_is_erms_run_at_its_best_epoch(finished):
    erm, early = (pick(results(finished)["curves"], x)["held_out_nll"] for x in METHODS[:2])
    best = int(np.argmin(erm)) + 1
    assert early == erm[: best + 2] and len(early) < EPOCHS
    assert pick(results(finished)["rows"], "early-stopping")["epochs"] == best
    held = np.load(finished / "runs/mu0.1-early-stopping-seed0/calibration-standard.npz")
    assert reference.nll(held["logits"], held["labels"]) == pytest.approx(min(erm), rel=1e-5)


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000])
def test_early_stopping_resumes_after_its_best_epoch(
    finished, call, tmp_path, monkeypatch, checkpoint_seconds
):
    """With rare checkpoints, the plan is far ahead of them."""
    last = len(pick(results(finished)["curves"], "early-stopping")["epoch"])
    command = [*STUDY, "--methods", "early-stopping", "--out", tmp_path]
    measure = runs._point

    def stop_at_the_end(at, *rest):
        if at.epoch == last:
            raise KeyboardInterrupt
        return measure(at, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "_point", stop_at_the_end)
        assert call(*command, "--checkpoint-seconds", checkpoint_seconds).returncode == 130
    assert call(*command).returncode == 0
    for key in ("rows", "curves"):
        ours, theirs = (pick(results(x)[key], "early-stopping") for x in (tmp_path, finished))
        assert ours == theirs


def test_a_format_1_plan_with_best_weights_opens(tmp_path):
    fixture = Path(__file__).parent.parent / "fixtures" / "early-stopping-format-1"
    plan = Plan(shutil.copytree(fixture, tmp_path / "checkpoints"), code={})
    plan.open(99)
    assert (plan.epochs, plan.best_epoch) == (5, 1)
    assert_array_equal(plan.load_best({"params": {"bias": None}})["params"]["bias"], [1, 2])


def test_calibrators_and_logs_are_added_without_training(finished, call, tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    folder = shutil.copytree(finished, tmp_path / "out")
    flags = ["--methods", "erm", "--calibrators", "temperature_bias", "--tensorboard"]
    for _ in range(2):
        run = call(*STUDY, *flags, "--out", folder)
        assert "of which 1 are finished" in run.stderr and "ERM + temperature_bias" in run.stdout
    rows = results(folder)["rows"]
    (row,) = (x for x in rows if x not in results(finished)["rows"])
    test, held = (
        np.load(folder / f"runs/mu0.1-erm-seed0/{x}-standard.npz") for x in ("test", "calibration")
    )
    fitted = tsmix.fit_calibrator(held["logits"], held["labels"], method="temperature_bias")
    expected = reference.nll(tsmix.apply_calibrator(fitted, test["logits"]), test["labels"])
    assert row["nll"] == pytest.approx(expected, rel=1e-5) and row["epochs"] == EPOCHS

    (file,) = (folder / "tensorboard" / "mu0.1-erm-seed0").iterdir()
    content, logged = file.read_bytes(), []
    while content:  # a length, its checksum, the event, and that one's checksum
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = event_pb2.Event.FromString(content[12:end]), content[end + 4 :]
        logged += [(event.step, x.simple_value) for x in event.summary.value if x.tag == "loss"]
    curve = pick(results(folder)["curves"], "erm")
    assert_allclose(logged, np.transpose([curve["epoch"], curve["loss"]]), rtol=1e-6)


def test_until_fit_gives_every_method_erms_epochs_in_one_shard(call, tmp_path):
    flags = ["--until-fit", "--epochs", 50, "--methods", "mixup", "--seeds", 2, "--shard", "1/2"]
    assert call(*COMMAND, *flags, "--out", tmp_path).returncode == 0
    erm, mixup = (pick(results(tmp_path)["rows"], x, seed=1) for x in ("erm", "mixup"))
    assert erm["epochs"] == mixup["epochs"] < 50 and erm["train_accuracy"] >= 0.99
    assert pick(results(tmp_path)["curves"], "erm")["train_accuracy"][-3] < 0.99


@pytest.mark.parametrize(
    ("flags", "formula"),
    [
        (["label-smoothing"], lambda p, own: -(0.9 * np.log(own) + 0.1 * np.log(p).mean(1))),
        (["focal"], lambda _, own: -((1 - own) ** 3) * np.log(own)),
        (["focal", "--focal-gamma", 0.5], lambda _, own: -np.sqrt(1 - own) * np.log(own)),
    ],
)
def test_a_baselines_loss_is_its_formula(flags, formula):
    logits, labels = np.float32([[2, 0, -1], [0, 1, 0], [40, 0, 0]]), np.array([1, 1, 0])
    config = config_of("--methods", *flags)
    model, sgd = models.MLP(3, ()), recipes.adam(1.0)
    params = {"head": {"kernel": np.eye(3, dtype="f4"), "bias": np.zeros(3, "f4")}}
    step = recipes.build_step(config, parse_method(flags[0]), model, sgd, 3)
    state = training.TrainState.create({"params": params}, sgd)
    state, metrics = step(state, (logits, labels), jax.random.key(0))
    probs = reference.softmax(logits)
    expected = formula(probs, probs[np.arange(3), labels]).mean()
    assert float(metrics["loss"]) == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(state.variables["params"]["head"]["kernel"]).all()


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_the_optimisers_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    config = config_of("--optimizer", name, "--weight-decay", 0.3, "--schedule", "cosine")
    optimizer, ours = recipes.build_optimizer(config | {"train_size": 501}), np.float32([1, -2])
    state, theirs = optimizer.init(ours), torch.tensor(ours, requires_grad=True)
    peer = torch.optim.AdamW([theirs], 0.001, weight_decay=0.3)
    if name == "sgd":
        peer = torch.optim.SGD([theirs], 0.1, momentum=0.9, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, T_max=4 * 2)
    for gradient in np.random.default_rng(0).normal(size=(8, 2)).astype("f4"):
        change, state = optimizer.update(gradient, state, ours)
        ours, theirs.grad = ours + change, torch.tensor(gradient)
        peer.step()
        schedule.step()
    assert_allclose(ours, theirs.detach(), atol=2e-6)
    assert config["erm_max_epochs"] == 4


def test_augmenting_draws_every_shift_and_both_sides():
    image = np.arange(1, 8 * 16 * 2 + 1, dtype="f4").reshape(8, 16, 2)
    padded = np.pad(image, [(1, 1), (2, 2), (0, 0)])
    crops = [padded[y : y + 8, x : x + 16] for y in range(3) for x in range(5)]
    for kinds, expected in (
        (("crop",), crops),
        (("flip",), [image, image[:, ::-1]]),
        (("crop", "flip"), crops + [x[:, ::-1] for x in crops]),
    ):
        drawn = np.asarray(augment(jax.random.key(0), np.stack([image] * 400), kinds))
        assert {x.tobytes() for x in drawn} == {x.tobytes() for x in expected}


def test_each_step_is_augmented_anew_and_neighbours_move_with_their_row():
    images = np.stack([np.arange(64, dtype="f4").reshape(8, 8, 1)] * 6)
    near = tsmix.find_neighbors(images, np.arange(6), num_neighbors=2)[:]
    step = augmenting(lambda state, batch, key: batch[0], ("crop", "flip"))
    first, second = (
        step(training.TrainState(np.int32(number), {}, ()), (near, None), jax.random.key(0))
        for number in (0, 1)
    )
    assert (first.inputs != second.inputs).any()
    assert_array_equal(first.neighbor_inputs, np.stack([first.inputs] * 2, axis=1))


def test_new_settings_train_and_are_named_in_the_folder_and_the_caption(
    call, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = ["--optimizer", "sgd", "--schedule", "cosine", "--weight-decay", 0.01, "--augment"]
    run = call(*COMMAND, "--epochs", 2, "--methods", "nn-mixup", *flags, devices=2)
    (folder,) = tmp_path.glob("runs/*")
    assert folder.name.endswith("2epochs-learningrate0.1-sgd-cosine-weightdecay0.01-crop-flip")
    assert "augment crop and flip (paper: none)" in " ".join(run.stdout.split())
    assert results(folder)["config"].keys() >= settings.DEFAULTS.keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods 11-nn-mixup", "needs --neighbors from 11"),
        ("--methods nn-mixup --neighbors 3600", "to 3599"),
        ("--calibrators platt", "unknown calibrator 'platt'"),
    ],
)
def test_settings_that_cannot_work_are_refused_first(flags, message, call, tmp_path):
    run = call(*COMMAND, *flags.split(), "--out", tmp_path / "out")
    assert run.returncode == 2 and message in run.stderr and not (tmp_path / "out").exists()


def test_names_are_parsed_back_in_the_tables_order():
    names = [*METHODS[:4], "mixup", "10-mixup", "regmixup", "nn-mixup", "2-nn-mixup", "a.b:C"]
    assert [x.name for x in sorted(map(parse_method, reversed(names)))] == names
    assert parse_method("1-NN-Mixup") == parse_method("nn-mixup")


@pytest.mark.parametrize(
    ("dataset", "kinds"),
    [("svhn", ("crop",)), ("svhn_cropped", ("crop",)), ("fashion_mnist", ("crop", "flip"))],
)
def test_digits_are_not_mirrored(dataset, kinds):
    assert config_of("--augment", dataset=dataset)["augment"] == list(kinds)

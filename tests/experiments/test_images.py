import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from experiments import benchmarks, logit_gap
from experiments._gap import mean_gaps
from experiments._study.problems import image_problem, seed_key
from tests.support import archives, reference
from tsmix import data

pytest.importorskip("array_record")

FIXTURE = Path(__file__).parent.parent / "fixtures" / "benchmarks-format-1"
TRIAL = ["--dataset", "$toy$", "--model", "mlp", "--batch-size", "60"]
SIZES = {"train_size": 150, "calibration_size": 50, "test_labels": "clean"}


def results(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    archives.write_npz(folder, "$toy$", *archives.learnable_splits())
    return folder


@pytest.fixture(scope="module")
def command(source):
    return [*TRIAL, "--source", str(source), "--data-dir", str(source / "tfds")]


@pytest.fixture(scope="module")
def finished(call, command, source):
    flags = [*command, "--noise", "0", "0.5", "--out", source / "out"]
    run = call(benchmarks, *flags, renders=True)
    assert run.returncode == 0, run.stderr
    return source / "out", run


def test_erm_learns_and_fits_even_noisy_labels(finished):
    rows = [row for row in results(finished[0])["rows"] if row["method"] == "erm"]
    assert len(rows) == 2 * 2 * 2 and all(row["train_accuracy"] >= 0.99 for row in rows)
    assert all(row["accuracy"] > 0.9 for row in rows if row["noise"] == 0)
    assert all(row["accuracy"] < 0.8 for row in rows if row["noise"] == 0.5)


def test_every_output_says_that_the_data_is_not_official(finished):
    folder, run = finished
    assert not any(row["official"] for row in results(folder)["rows"])
    for text in (run.stdout, run.stderr, (folder / "table.md").read_text(encoding="utf-8")):
        assert "not the official set" in text and "WARNING" not in text
    assert max(map(len, run.stdout.splitlines())) <= 100 and "$toy$" in run.stdout
    assert len(list(folder.glob("figures/*.png"))) == 4


def test_noise_reaches_calibration_labels_unless_they_are_kept_clean(source):
    dataset = data.load_images("$toy$", source=source, data_dir=source / "tfds")
    plain, noisy, clean = (
        image_problem(dataset, SIZES | {"clean_calibration": keep}, noise, 0)
        for keep, noise in ((False, 0), (False, 0.5), (True, 0.5))
    )
    for split in ("train", "calibration"):
        assert 0.3 < np.mean(getattr(noisy, split)[1] != getattr(plain, split)[1]) < 0.7
    assert_array_equal(clean.train[1], noisy.train[1])
    assert_array_equal(clean.calibration[1], plain.calibration[1])
    assert_array_equal(noisy.test[1], dataset.test_labels)
    used = np.concatenate([noisy.train[0][:], noisy.calibration[0][:]]).reshape(200, -1)
    assert len(np.unique(used, axis=0)) == 200


def test_clean_calibration_changes_only_the_temperature(finished, command, call, tmp_path):
    flags = ["--noise", "0.5", "--methods", "erm", "--clean-calibration", "--out", tmp_path]
    assert call(benchmarks, *command, *flags).returncode == 0
    plain, scaled = results(tmp_path)["rows"][:2]
    before = [row for row in results(finished[0])["rows"] if row["noise"] == 0.5]
    assert plain == before[0] and scaled["temperature"] != before[1]["temperature"]
    assert scaled["nll"] == before[1]["by_calibration_labels"]["clean"]["nll"]
    held = np.load(tmp_path / "runs" / "noise0.5-erm-seed0" / "calibration-standard.npz")
    expected = reference.temperature(held["logits"], held["labels"])
    assert scaled["temperature"] == pytest.approx(expected, rel=1e-4)


def test_noisy_test_labels_have_the_training_labels_partners_and_their_own_flips(source):
    dataset = data.load_images("$toy$", source=source, data_dir=source / "tfds")
    config = SIZES | {"clean_calibration": False, "test_labels": "noisy"}
    clean, noisy = (image_problem(dataset, config, x, 0) for x in (0, 0.5))

    def moves(split):
        before, after = (getattr(problem, split)[1] for problem in (clean, noisy))
        return {(a, b) for a, b in zip(before, after, strict=True) if a != b}

    assert moves("test") == moves("train")
    flipped = noisy.test[1] != dataset.test_labels
    assert 0.3 < flipped.mean() < 0.7
    key = seed_key(0, "noise")
    same_flips = data.paired_label_noise(key, dataset.test_labels, num_classes=9, rate=0.5)
    assert (flipped != (same_flips != dataset.test_labels)).any()


def test_either_kind_of_test_labels_shows_the_other_too(finished, command, call, tmp_path):
    flags = ["--noise", "0.5", "--methods", "erm", "--test-labels", "noisy", "--out", tmp_path]
    run = call(benchmarks, *command, *flags)
    assert "test images (noisy labels)" in " ".join(run.stdout.split())
    assert "On clean and on noisy test labels" in run.stdout
    noisy = results(tmp_path)["rows"][1]
    clean = [row for row in results(finished[0])["rows"] if row["noise"] == 0.5][1]
    assert noisy["by_test_labels"] == clean["by_test_labels"] and noisy["nll"] != clean["nll"]
    for name, row in (("noisy", noisy), ("clean", clean)):
        assert row["nll"] == row["by_test_labels"][name]["nll"]


def test_erm_goes_on_only_while_it_does_not_fit(command, call, tmp_path):
    flags = ["--noise", "0.5", "--learning-rate", "1e-6", "--out", str(tmp_path)]
    run = call(benchmarks, *command, *flags)
    assert run.returncode == 0
    epochs = {row["method"]: row.get("epochs") for row in results(tmp_path)["rows"]}
    assert epochs == {"erm": 48, "mixup": 16, "uniform": None}
    assert "ERM fits under 99% of its training labels" in run.stdout


def test_the_paper_preset_prints_its_cost_first_and_a_process_logs_no_noise(
    command, python, tmp_path
):
    flags = ["--preset", "paper", "--epochs", "1", "--seeds", "1", "--noise", "0"]
    flags += ["--methods", "erm", "--data-dir", tmp_path / "tfds", "--out", tmp_path / "out"]
    run = python("-m", "experiments.benchmarks", *command, *flags)
    assert run.returncode == 0 and "WARNING" not in run.stdout + run.stderr
    assert 0 < run.stderr.index("Estimated cost here") < run.stderr.index("epoch 1/1")


def test_gaps_are_taken_on_spheres():
    def predict(inputs):
        distance = np.linalg.norm((inputs - 2).reshape(len(inputs), -1), axis=1)
        return np.stack([0 * distance - 50, 9 - distance, distance], axis=1)

    gaps = mean_gaps(predict, np.full((4, 4, 3), 2.0), 1, [0, 1, 7], 700, np.random.default_rng(0))
    assert_allclose(gaps, [9, 7, -5], atol=1e-5)


def test_the_gap_comes_from_the_saved_weights(finished, source, call, tmp_path):
    flags = ["--points", 180, "--samples", 4, "--radii", 100, "--data-dir", source / "tfds"]
    run = call(logit_gap, finished[0], *flags, "--out", tmp_path, renders=True)
    assert run.returncode == 0, run.stderr
    centre, far = results(tmp_path)["rows"]
    erm = results(finished[0])["rows"][0]
    assert erm["train_accuracy"] == 1 and far["gap"] < centre["gap"]
    table_1 = erm["train_max_logit"] - erm["train_second_logit"]
    assert centre["gap"] == pytest.approx(table_1, rel=1e-4)
    assert (tmp_path / "figures" / "logit-gap.png").exists()


def test_a_format_1_study_goes_on(call, with_calibrators, tmp_path):
    """It holds a finished run, and the plan of one that was stopped while ERM trained on."""
    folder = shutil.copytree(FIXTURE / "out", tmp_path / "out")
    flags = ["--source", FIXTURE, "--data-dir", tmp_path, "--noise", 0, "--methods", "erm"]
    run = call(benchmarks, *TRIAL, *flags, "--dataset", "tiny", "--seeds", 2, "--out", folder)
    assert "of which 1 are finished" in run.stderr and run.returncode == 0
    rows = results(folder)["rows"]
    assert rows[:6] == with_calibrators(results(FIXTURE / "out")["rows"])
    assert rows[6]["epochs"] == 28


def test_bad_input_is_one_line(finished, command, tmp_path, capsys):
    out = ["--out", str(tmp_path / "out")]
    for main, flags, message in [
        (benchmarks.main, ["--dataset", "nothing", "--data-dir", str(tmp_path)], "unknown data"),
        (benchmarks.main, [*command, "--source", str(tmp_path)], "must hold"),
        (logit_gap.main, [str(tmp_path)], "not an output folder"),
        (logit_gap.main, [str(finished[0]), "--seed", "3"], "no finished run"),
    ]:
        assert main([*flags, *out]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and not (tmp_path / "out").exists()

import json
import shutil
from unittest import mock

import numpy as np
import pytest

from experiments import theory
from experiments._theory import Cell, untrained_rows
from experiments._theory_report import known_answer

FLAGS = ["--dims", "1", "--k", "4", "32", "--alpha", "0.25", "--trained-k", "4", "--seeds", "1"]


@pytest.fixture(scope="module")
def finished(call, tmp_path_factory):
    folder = tmp_path_factory.mktemp("theory")
    with mock.patch("experiments._theory.STEPS", 300):  # enough at four classes
        run = call(theory, *FLAGS, "--out", folder, renders=True)
    assert run.returncode == 0, run.stderr
    return folder, run


def rows_of(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)["rows"]


def test_the_known_answer_is_measured(finished):
    kl = {(row["method"], row["k"]): row["kl"] for row in rows_of(finished[0])}
    assert known_answer(np.array([4, 32]), 0.25) == pytest.approx([0.554, 1.429], abs=5e-4)
    assert [kl["erm_oracle", k] for k in (4, 32)] == pytest.approx([0.554, 1.429], abs=0.04)
    assert kl["uniform", 32] == pytest.approx(np.log(32) - 0.75 * np.log(2), abs=0.02)
    assert max(kl["erm_overlap", k] for k in (4, 32)) < 0.2
    assert kl["mixup_trained", 4] < kl["erm_trained", 4] < kl["uniform", 4]


def test_only_a_temperatures_sets_grow_with_k(finished):
    rows = {(x["method"], x["k"]): x for x in rows_of(finished[0]) if "set_size" in x}
    assert [rows["sets_temperature", k]["set_size"] for k in (4, 32)] == [4, 32]
    assert max(rows["sets_auto", k]["set_size"] for k in (4, 32)) <= 2.1
    assert min(row["coverage"] for row in rows.values()) > 0.93


def test_outputs(finished):
    folder, run = finished
    assert all({"dim", "k", "alpha", "seed", "method", "kl"} <= set(row) for row in rows_of(folder))
    assert next(x for x in rows_of(folder) if x["method"] == "erm_trained")["interpolated"] >= 0.99
    assert len(list(folder.glob("figures/*.png"))) == 6
    assert max(map(len, run.stdout.splitlines())) <= 100 and "Slope" in run.stdout


@pytest.mark.parametrize("dim", [1, 3])
def test_only_erm_grows_with_k(dim):
    few, many = (
        [row["kl"] for row in untrained_rows(Cell(100, dim, k, 0.25, 0))] for k in (32, 1024)
    )
    assert many[0] - few[0] > 1 and abs(many[1] - few[1]) < 0.06


def test_a_folder_without_the_overlap_map_gains_only_that(finished, call, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "out")
    results = json.loads((out / "results.json").read_text())
    results["rows"] = [row for row in results["rows"] if row["method"] != "erm_overlap"]
    (out / "results.json").write_text(json.dumps(results))
    assert "trained on 0" in call(theory, *FLAGS, "--out", out).stderr
    assert sorted(rows_of(out), key=str) == sorted(rows_of(finished[0]), key=str)


def test_a_rerun_skips_and_another_grid_is_refused(finished, call, tmp_path):
    out = ["--out", shutil.copytree(finished[0], tmp_path / "out")]
    again, other = call(theory, *FLAGS, *out), call(theory, *FLAGS, "--alpha", 0.5, *out)
    assert again.returncode == 0 and "0 data sets to go" in again.stderr
    assert other.returncode == 2 and "alpha is [0.25] there" in other.stderr
    assert rows_of(tmp_path / "out") == rows_of(finished[0])

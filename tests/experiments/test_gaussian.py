import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tsmix
from experiments import gaussian
from experiments._study import protocols
from experiments._study.problems import gaussian_problem
from experiments._study.protocols import paper_temperature
from tests.support import reference
from tsmix import data

TRIAL = ["--mu", "0.05", "--model", "mlp", "--epochs", "5"]
COMMAND = [gaussian, *TRIAL]
KEYS = "n accuracy nll brier ece adaptive_ce average_ce maximum_ce smooth_ce kl"


def results(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(call, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaussian") / "out"
    run = call(*COMMAND, "--out", folder, renders=True)
    assert run.returncode == 0, run.stderr
    return folder, run


def test_data_and_posterior_are_section_5_1s():
    inputs, labels = map(np.asarray, data.sample_gaussians(jax.random.key(0), 4000, mu=0.25))
    found = (
        labels.mean(),
        inputs[labels == 0].mean(),
        inputs[labels == 1].mean(),
        inputs.std(1).mean(),
    )
    assert_allclose(found, (0.5, 0, 0.25, 1), atol=0.02)
    log_odds = (stats.norm(0.25).logpdf(inputs) - stats.norm().logpdf(inputs)).sum(1)
    assert_allclose(data.gaussian_posterior_logits(inputs, mu=0.25)[:, 1], log_odds, atol=1e-4)
    problem = gaussian_problem(0.25, 0)
    splits = problem.train, problem.calibration, problem.test
    assert [x.shape for x, _ in splits] == [(n, 10, 10, 3) for n in (3600, 400, 1000)]
    assert (
        len(np.unique(np.concatenate([x.reshape(len(x), -1) for x, _ in splits]), axis=0)) == 5000
    )


def test_rows_follow_from_the_saved_predictions(finished):
    folder, _ = finished
    rows = results(folder)["rows"]
    assert len(rows) == 4 * 2 * 2 + 2 * 2
    posterior = reference.softmax(gaussian_problem(0.05, 0).posterior_logits)
    for row in rows:
        assert {"mu", "method", "seed", "protocol", "scaled", *KEYS.split()} <= row.keys()
        if row["method"] in ("uniform", "bayes"):
            logits = np.log(posterior) * (row["method"] == "bayes")
            assert_allclose(row["kl"], reference.kl(logits, posterior), atol=1e-6)
            continue
        run = folder / "runs" / f"mu0.05-{row['method']}-seed0"
        test, held = (np.load(run / f"{x}-{row['protocol']}.npz") for x in ("test", "calibration"))
        paper = row["protocol"] == "paper"
        fit = paper_temperature if paper else reference.temperature
        temperature = fit(held["logits"], held["labels"]) if row["scaled"] else 1
        logits, labels = test["logits"] / temperature, test["labels"]
        mode = "positive_class" if paper else "top_label"
        expected = {
            "n": 1000,
            "temperature": temperature,
            "nll": reference.nll(logits, labels),
            "ece": reference.binned("expected", logits, labels, mode),
            "kl": reference.kl(logits, posterior),
            "oracle_temperature": reference.temperature(test["logits"], posterior),
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_new_metric_reaches_the_rows(monkeypatch):
    monkeypatch.setattr(tsmix, "evaluate", lambda *_, **__: {"new": 0.5, "kl": 0.7})
    row = protocols.score("standard", np.zeros((4, 2)), np.zeros(4, int), None)
    assert row["new"] == 0.5 and row["kl"] is None


def test_diagrams_hold_the_bins_of_their_rows(finished):
    saved = results(finished[0])
    assert len(saved["diagrams"]) == 4 * 2
    for diagram in saved["diagrams"]:
        keys = {key: diagram[key] for key in ("mu", "method", "seed", "protocol", "scaled")}
        (row,) = (row for row in saved["rows"] if keys.items() <= row.items())
        count, confidence, accuracy = (
            np.array(diagram[key], float) for key in ("count", "confidence", "accuracy")
        )
        assert count.sum() == 1000 and diagram["scaled"] == (diagram["method"] == "erm")
        assert np.nansum(count * abs(confidence - accuracy)) / 1000 == pytest.approx(
            row["ece"], abs=1e-5
        )


def test_the_report(finished):
    folder, run = finished
    assert max(map(len, run.stdout.splitlines())) <= 100
    assert "Runs: 4" in run.stderr and "\x1b" not in run.stderr + run.stdout
    for text in (run.stdout, (folder / "table.md").read_text(encoding="utf-8")):
        assert "3.733±0.499" in text and "Reduced run" in text
        assert f"{results(folder)['rows'][0]['nll']:.3f}" in text
    figures = {path.name for path in (folder / "figures").iterdir()}
    assert figures == {"mu0.05-paper.png", "mu0.05-standard.png"}
    assert not list(folder.glob("runs/*/checkpoints"))


def test_a_rerun_skips_finished_runs_and_may_add_seeds_and_methods(finished, call, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "out")
    before = snapshot(folder / "runs")
    run = call(*COMMAND, "--methods", "erm", "regmixup", "--seeds", 2, "--out", folder)
    assert "of which 1 are finished" in run.stderr and "Mixup (n=1)" in run.stdout
    assert results(folder)["config"]["regmixup_alpha"] == 10
    other = call(*COMMAND, "--methods", "regmixup", "--alpha", 1, "--out", folder)
    assert other.returncode == 2 and "regmixup_alpha is 10.0 there" in other.stderr
    assert before.items() <= snapshot(folder / "runs").items()
    rows = results(folder)["rows"]
    assert all(row in rows for row in results(finished[0])["rows"])
    losses = [row["nll"] for row in rows if row["method"] == "erm"][::4]
    assert f"{np.mean(losses):.3f}±{np.std(losses):.3f}" in run.stdout and losses[0] != losses[1]


def test_bfloat16_trains_to_nearly_the_same_loss(finished, call, tmp_path):
    run = call(*COMMAND, "--methods", "erm", "--precision", "bfloat16", "--out", tmp_path)
    assert "bfloat16 (paper: float32)" in " ".join(run.stdout.split())
    narrow, wide = (results(folder)["rows"][0]["nll"] for folder in (tmp_path, finished[0]))
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.05)


def test_format_1_results_make_the_same_table(call, with_calibrators, tmp_path):
    fixture = Path(__file__).parent.parent / "fixtures" / "gaussian-format-1"
    folder = shutil.copytree(fixture, tmp_path / "out")
    run = call(*COMMAND, "--methods", "erm", "--out", folder)
    assert "of which 1 are finished" in run.stderr and run.returncode == 0
    assert results(folder)["rows"] == with_calibrators(results(fixture)["rows"])


def test_divergence_is_one_clear_line(call, tmp_path):
    run = call(*COMMAND, "--methods", "erm", "--learning-rate", "1e30", "--out", tmp_path)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "ERM, seed 0: the loss became" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "flags",
    [
        "--mu nan",
        "--mu inf",
        "--epochs 0",
        "--seeds -1",
        "--batch-size 1",
        "--methods cutout",
        "--methods 1.5-mixup",
        "--model vgg",
        "--alpha 0",
        "--epo 3",
        "--shard 3/2",
        "--methods 2-focal",
        "--augment blur",
        "--weight-decay -1",
    ],
)
def test_a_bad_flag_is_refused(flags, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gaussian.main([*flags.split(), "--out", str(tmp_path / "out")])
    (line,) = capsys.readouterr().err.splitlines()
    assert flags.split()[0] in line and not (tmp_path / "out").exists()


def test_an_unusable_folder_is_refused_and_left_alone(finished, tmp_path, capsys):
    ours = shutil.copytree(finished[0], tmp_path / "ours")
    for name, file in (("notes", "table.md"), ("other", "results.json")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text("[1, 2]")
    before = snapshot(tmp_path)
    for out, flags, message in [
        (ours, ["--epochs", "6"], "epochs is 5 there and 6 here"),
        (ours, ["--mu", "0.01"], "mu is [0.05] there"),
        (tmp_path / "notes", [], "holds table.md"),
        (tmp_path / "other", [], "not a tsmix results file"),
        (tmp_path / "notes" / "table.md" / "out", [], "cannot write to the output folder"),
    ]:
        assert gaussian.main([*TRIAL, *flags, "--out", str(out)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert snapshot(tmp_path) == before

"""The manual's examples run, and do what it says."""

import re
import shlex
import shutil
from pathlib import Path

import chex
import jax
import pytest

import tsmix
from tests.support import reference
from tsmix._src.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def blocks(page, language):
    return "\n".join(re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text("utf-8")))


def test_the_flax_guide():
    exec(blocks("docs/flax.md", "python"), names := {"__name__": __name__})
    inputs, labels = (names[name][names["test"]] for name in "xy")
    best = tsmix.negative_log_likelihood(
        tsmix.data.gaussian_posterior_logits(inputs, mu=0.5), labels
    )
    for name in ("logits", "nnx_logits"):
        assert tsmix.negative_log_likelihood(names[name], labels) < best + 0.05
    for name in ("loop_logits", "net_logits", "near_logits"):
        assert tsmix.accuracy(names[name], labels) > 0.78  # it has no temperature

    stale, fresh = (names[x]["batch_stats"]["BatchNorm_0"]["var"] for x in ("stale", "variables"))
    assert (stale / fresh).mean() < 0.6
    dense, norm = names["net"].layers[:2]
    assert abs(norm.var[...] / dense(names["x"][names["train"]]).var(0) - 1).max() < 1e-3

    unscaled = names["net"](inputs)
    chex.assert_trees_all_close(names["net_logits"], unscaled, atol=1e-5)

    assert names["tagging"] < 0.7  # from ln 3
    state = names["variables"], names["opt_state"]
    expected, _ = names["step"](*state, jax.random.key(6), *names["batch"])
    # Batch norm cancels the first bias, whose gradient is rounding that Adam magnifies.
    for variables in (expected, names["sharded_variables"]):
        del variables["params"]["Dense_0"]["bias"]
    chex.assert_trees_all_close(names["sharded_variables"], expected, atol=1e-5)


def test_the_export_example(capsys):
    exec(blocks("docs/scale.md", "python"), {})
    assert capsys.readouterr().out == "0.25 0.5\n"


def test_the_calibrators_page():
    exec(blocks("docs/calibrators.md", "python"), names := {})
    guess = int(names["guesses"][0])
    assert reference.softmax(names["calibrated"])[0, guess ^ 1] == pytest.approx(1 / 3, abs=0.1)


def test_the_shipping_page():
    exec(blocks("docs/shipping.md", "python"), names := {})
    event = names["found"]["event"]
    assert event["mean_forecast"] > 4 * event["rate"] > 0
    assert len(names["found"]["failures"]) == 3  # all rows, and each country


def test_the_readmes_python(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(blocks("README.md", "python"), names := {})
    assert (names["gradient"][:, 1] < 0).all()  # class 1 lies further along every axis
    logits, labels = names["rows"]["logits"], names["rows"]["labels"]
    best = tsmix.negative_log_likelihood(logits / 2.5, labels)  # the file's true temperature
    assert tsmix.negative_log_likelihood(names["calibrated"], labels) < best + 0.01


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    for path in (ROOT / "docs").glob("*.csv"):
        shutil.copy(path, tmp_path / "docs")
    monkeypatch.chdir(tmp_path)


def run_commands(page):
    for arguments in re.findall(r"(?m)^tsmix (.*)", blocks(page, "sh")):
        assert main(shlex.split(arguments, comments=True)) == 0


def test_the_command_line_examples(clone, capsys):
    for page in ("README.md", "docs/command-line.md"):
        run_commands(page)
        assert "Verdict: temperature_suffices" in capsys.readouterr().out


def test_the_decisions_page(clone):
    run_commands("docs/decisions.md")
    assert "tsmix_set,tsmix_answer,tsmix_action" in Path("decided.csv").read_text()
    assert blocks("docs/decisions.md", "text") == Path("docs/costs.csv").read_text()
    exec(blocks("docs/decisions.md", "python"), names := {})
    covered = names["decisions"].sets[range(1000), names["rows"]["labels"]]
    assert covered.mean() == pytest.approx(0.9, abs=0.02)


def test_the_monitoring_page(clone):
    run_commands("docs/monitoring.md")
    exec(blocks("docs/monitoring.md", "python"), names := {})
    low, high = names["found"]["intervals"]["late"]
    assert names["found"]["verdict"] == "rates_moved" and 0.08 < low < 0.15 < high
    adapted = reference.softmax(tsmix.apply_calibrator(names["adapted"], names["logits"]))
    assert adapted[:, 1].mean() == pytest.approx(0.15, abs=0.02)


def test_the_page_of_more_inputs():
    exec(blocks("docs/more-inputs.md", "python"), names := {})
    best = reference.nll(names["truth"], names["labels"])
    assert reference.nll(names["calibrated"], names["labels"]) < best + 0.03


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_ci_runs_the_readmes_test_command():
    (command,) = (line for line in blocks("README.md", "sh").splitlines() if "pytest" in line)
    assert command in (ROOT / ".ci" / "run").read_text()

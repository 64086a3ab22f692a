"""The manual's tables and figures agree with the committed results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from docs._manual import claims
from docs._manual.build import read_all_results
from docs._manual.scores import Estimate, published_score
from docs._manual.tables import tables
from experiments import manual
from tsmix._src.console.tables import markdown

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def check(root, capsys):
    return manual.main([str(root), "--check"]), capsys.readouterr().err


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")


def edit_rows(root, name, change):
    path = root / "docs" / "results" / name / "results.json"
    results = json.loads(path.read_text())
    change(results["rows"])
    path.write_text(json.dumps(results))


def test_the_docs_are_up_to_date(capsys):
    assert check(ROOT, capsys) == (0, "")


def test_table_2_holds_the_mean_and_spread_of_the_rows():
    rows = json.loads((ROOT / "docs/results/gaussian/results.json").read_text())["rows"]
    keys = {"mu": 0.05, "method": "erm", "scaled": True}
    cells = []
    for protocol in ("paper", "standard"):
        nll = [x["nll"] for x in rows if (keys | {"protocol": protocol}).items() <= x.items()]
        cells.append(f"{np.mean(nll):.3f}±{np.std(nll):.3f}")
    line = f"| μ = 0.05, ERM + TS | 3.733±0.499 | {' | '.join(cells)} |"
    assert line in markdown(tables(read_all_results(ROOT))["table-2"])


def test_a_changed_result_outdates_its_tables_and_figures(clone, capsys):
    edit_rows(clone, "gaussian", lambda rows: rows[1].update(nll=9.0))
    code, message = check(clone, capsys)
    assert code == 2 and "theory" not in message
    for name in ("claims.md", "table.md", "table-2.png", "mu0.01-paper.png"):
        assert name in message


def test_the_command_mends_an_edited_table_and_a_lost_figure(clone, capsys):
    edit(clone / "docs" / "claims.md", "3.733±0.499", "3.000±0.499")
    (clone / "docs" / "results" / "table-2.png").unlink()
    assert check(clone, capsys)[0] == 2
    assert manual.main([str(clone)]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert check(clone, capsys) == (0, "")
    page = "docs/claims.md"
    assert (clone / page).read_bytes() == (ROOT / page).read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: edit(root / "docs/claims.md", "<!-- end -->", ""), "without its"),
        (lambda root: edit(root / "docs/claims.md", "table: runs", "table: other"), "'other'"),
        (lambda root: edit_rows(root, "gaussian", lambda rows: rows.pop(1)), "lacks runs of ERM"),
        (lambda root: (root / "docs/results/old.png").touch(), "old.png does not follow"),
        (lambda root: shutil.rmtree(root / "docs/results"), "results.json: No such file"),
        (lambda root: shutil.rmtree(root / "docs"), "is not a clone of tsmix"),
    ],
)
def test_a_spoilt_clone_is_refused_and_left_alone(clone, capsys, spoil, cause):
    spoil(clone)
    before = {path: path.read_bytes() for path in clone.rglob("*.md")}
    assert manual.main([str(clone)]) == 2
    assert cause in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in clone.rglob("*.md")}


@pytest.mark.parametrize(
    ("paper", "standard", "verdict"),
    [
        ([0.5, 0.5, 0.5], [0.5, 0.5, 1.1], "holds"),
        ([0.5, 0.5, 0.5], [0.0, 1.1, 1.1], "holds only under the paper's protocol"),
        ([0.9, 0.9, 5.0], [0.5, 0.5, 0.5], "holds only under the standard protocol"),
        ([1.0, 1.0, 1.0], [2.0, 2.0, 2.0], "does not hold"),
    ],
)
def test_a_verdict_needs_the_means_and_most_seeds(paper, standard, verdict):
    claim = claims.Claim("below 1", lambda values: [(values, Estimate.exactly(1))])
    assert claims.verdict(claim, *(Estimate(np.array(x)) for x in (paper, standard))) == verdict


@pytest.mark.parametrize(("value", "narrow"), [(0.96, True), (0.5, False), (1.05, False)])
def test_a_narrow_pass_of_our_own_threshold_says_so(value, narrow):
    claim = claims.Claim("below 1", lambda x: [(x, Estimate.exactly(1))], own_threshold=True)
    verdict = claims.verdict(claim, Estimate.exactly(0.1), Estimate.exactly(value))
    assert ("our threshold" in verdict) == narrow


@pytest.mark.parametrize(
    "claim", claims.GAUSSIAN_CLAIMS + claims.IMAGE_CLAIMS, ids=lambda x: x.text
)
def test_each_claim_is_one_that_the_papers_own_figures_meet(claim):
    if "accurac" in claim.text:  # the paper gives these in words only
        with pytest.raises(LookupError):
            claim.pairs(published_score)
    else:
        assert claims.holds(claim.pairs(published_score))

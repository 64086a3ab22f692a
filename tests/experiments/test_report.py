"""What goes into a paper, from one folder or from several."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from experiments import report
from experiments._study.outputs import as_csv, as_latex
from tsmix._src.console.tables import Table

PUBLISHED = Path(__file__).parents[2] / "docs" / "results"
FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "gaussian-format-1"


def read(folder):
    return json.loads((folder / "results.json").read_text())


def read_csv(folder):
    return list(csv.DictReader(io.StringIO((folder / "rows.csv").read_text("utf-8"))))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def variant(folder, shift=0.0, **config):
    results = read(PUBLISHED / "gaussian")
    results["config"] |= config | {"mu": [0.25]}
    results["rows"] = [x | {"nll": x["nll"] + shift} for x in results["rows"] if x["mu"] == 0.25]
    folder.mkdir()
    (folder / "results.json").write_text(json.dumps(results))
    return folder


def test_one_study_as_csv_latex_and_pdf(call, with_calibrators, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "out")
    assert call(report, folder, renders=True).returncode == 0
    rows = read(FORMAT_1)["rows"]
    assert read(folder)["rows"] == with_calibrators(rows)
    assert [float(x["nll"]) for x in read_csv(folder)] == [x["nll"] for x in rows]
    assert [x["calibrator"] for x in read_csv(folder)[:2]] == ["none", "temperature"]
    latex = (folder / "tables.tex").read_text("utf-8")
    assert f"& {rows[1]['nll']:.3f} &" in latex and "% TS is" in latex
    assert all(line.isascii() for line in latex.splitlines() if not line.startswith("%"))
    pdfs = [path.read_bytes() for path in folder.glob("figures/*.pdf")]
    assert len(pdfs) == 2 and all(x.startswith(b"%PDF") and b"/Type3" not in x for x in pdfs)


def test_a_sweep_is_one_table_with_the_settings_that_differ(call, tmp_path):
    folders = variant(tmp_path / "a"), variant(tmp_path / "b", 1, weight_decay=0.1, epochs=7)
    before = snapshot(tmp_path)
    run = call(report, *folders, folders[0], "--out", tmp_path / "sweep", renders=True)
    assert run.returncode == 0 and before.items() <= snapshot(tmp_path).items()
    keys = {"method": "erm", "scaled": True, "protocol": "standard"}
    nll = [x["nll"] for x in read(folders[0])["rows"] if keys.items() <= x.items()]
    table = (tmp_path / "sweep" / "table.md").read_text("utf-8").split("paper protocol")[0]
    assert "| Epochs | Weight decay | Method | Seeds |" in table
    for start, shift in (("| 30 | 0.0 | ERM + TS | 3 |", 0), ("| 7 | 0.1 | ERM + TS | 3 |", 1)):
        (line,) = (x for x in table.splitlines() if x.startswith(start))
        assert f"{np.mean(nll) + shift:.3f}±{np.std(nll):.3f}" in line
    cells = {
        (x["folder"], x["weight_decay"], x["config.epochs"]) for x in read_csv(tmp_path / "sweep")
    }
    assert cells == {(str(folders[0]), "0.0", "30"), (str(folders[1]), "0.1", "7")}
    assert (tmp_path / "sweep" / "figures" / "sweep.pdf").exists()


def test_regmixup_that_names_no_alpha_of_its_own_had_the_studys(call, tmp_path):
    methods = [*read(PUBLISHED / "gaussian")["config"]["methods"], "regmixup"]
    old = variant(tmp_path / "a", methods=methods)
    new = variant(tmp_path / "b", methods=methods, regmixup_alpha=10.0)
    assert call(report, old, new, "--out", tmp_path / "sweep").returncode == 0
    assert {x["regmixup_alpha"] for x in read_csv(tmp_path / "sweep")} == {"1.0", "10.0"}


def test_folders_with_the_same_settings_are_told_apart_and_any_studies_combine(call, tmp_path):
    folders = variant(tmp_path / "a"), variant(tmp_path / "$b$", 1), PUBLISHED / "svhn"
    assert call(report, *folders, "--out", tmp_path / "sweep", renders=True).returncode == 0
    assert "| Data | Folder |" in (tmp_path / "sweep" / "table.md").read_text("utf-8")
    assert len(read_csv(tmp_path / "sweep")) == sum(len(read(x)["rows"]) for x in folders)


def test_what_cannot_be_reported_is_refused_and_nothing_is_written(call, tmp_path):
    first, second = variant(tmp_path / "a"), variant(tmp_path / "b")
    before = snapshot(tmp_path)
    for flags, message in [
        ((first, second, "--out", second), "is a study's own folder"),
        ((first, tmp_path / "c", "--out", tmp_path / "sweep"), "No such file"),
        ((PUBLISHED / "theory", "--out", tmp_path / "sweep"), "is not from experiments"),
    ]:
        run = call(report, *flags)
        assert run.returncode == 2 and message in run.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("text", ["=1+1", "@x", "-2+3", "\t=1"])
def test_text_stays_text_in_a_spreadsheet(text):
    rows = list(csv.reader(io.StringIO(as_csv([{"a": text, "b": {"c": -1.5}}, {"a": 'x,"y"'}]))))
    assert rows == [["a", "b.c"], [f"'{text}", "-1.5"], ['x,"y"', ""]]


def test_text_stays_text_in_latex():
    table = Table("25% of my_set", ["[a]", "b"], [[r"\input{x}&", "-1.0±0.1"]])
    latex = as_latex([table, "one\n\\two"])
    assert r"\caption{25\% of my\_set}" in latex and r"{[}a{]} & b \\" in latex
    assert r"\textbackslash{}input\{x\}\& & $-$1.0$\pm$0.1 \\" in latex
    assert latex.endswith("% one\\n\\two\n")

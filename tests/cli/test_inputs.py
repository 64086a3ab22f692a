import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tsmix
from tests.support.inputs import NAMES, draw

FIT, NEW = draw(1, 1500), draw(2, 400)
INPUTS = "--by", "site", "--feature-columns", "emb_*"


def write_models(rows, name, labelled=True):
    """The second model's file has its rows and its columns in another order."""
    first, second = (
        {"id": [f"r{x}" for x in range(len(own))]}
        | {f"logit_{x}": own[:, index] for index, x in enumerate(NAMES)}
        for own in rows["members"]
    )
    first |= {"site": rows["groups"]} | {f"emb_{i}": x for i, x in enumerate(rows["features"].T)}
    first |= {"label": np.array(NAMES)[rows["labels"]]} if labelled else {}
    pyarrow.csv.write_csv(pa.table(first), f"{name}_a.csv")
    turned = {key: x[::-1] for key, x in reversed(second.items())}
    pyarrow.parquet.write_table(pa.table(turned), f"{name}_b.parquet")
    return f"{name}_a.csv", f"{name}_b.parquet"


@pytest.fixture
def fitted(run):
    return run("fit", *write_models(FIT, "fit"), *INPUTS, "--out", "c.json")


def test_files_give_what_arrays_give(run, fitted):
    assert "2 files are its members" in fitted
    run("apply", "c.json", *write_models(NEW, "new", labelled=False), "--out", "out.csv")
    fit, new = ({key: rows[key] for key in ("features", "groups")} for rows in (FIT, NEW))
    calibrator = tsmix.fit_calibrator(FIT["members"], FIT["labels"], member_axis=0, **fit)
    expected = tsmix.apply_calibrator(calibrator, NEW["members"], **new)
    found = tsmix.load_predictions("out.csv")["logits"]
    assert_allclose(special.softmax(found, 1), special.softmax(expected, 1), atol=0.02)


def test_apply_refuses_a_missing_input(run, fitted):
    first, second = write_models(NEW, "new")
    assert "2 members" in run("apply", "c.json", first, "--out", "out.csv", code=2)
    assert "emb_" in run("apply", "c.json", second, first, "--out", "out.parquet", code=2)


def test_apply_refuses_the_members_in_another_order(run):
    first, second = write_models(FIT, "fit")
    run("fit", first, second, "--out", "c.json")
    assert "order" in run("apply", "c.json", second, first, "--out", "out.parquet", code=2)


def test_diagnose_names_the_gains_and_the_command(run):
    files = write_models(FIT, "fit")
    gains = run("diagnose", *files, *INPUTS, "--json")["inputs"]
    assert all(gains[name]["low"] > 0 for name in ("features", "groups", "members"))
    text = run("diagnose", *files, *INPUTS, "--html", "page.html")
    assert f"tsmix fit {' '.join(files)}" in text and "--by site" in text


def test_monitor_reads_the_inputs_itself(run, fitted):
    assert (
        "unchanged" in run("monitor", "c.json", *write_models(NEW, "new", labelled=False)).lower()
    )


def test_arrays_of_one_file_serve_too(run):
    np.savez("all.npz", logits=FIT["members"], labels=FIT["labels"], hidden=FIT["features"])
    run("fit", "all.npz", "--feature-columns", "hidden", "--out", "c.json")
    inputs = tsmix.load_calibrator("c.json").inputs
    assert (inputs.num_members, inputs.num_features) == (2, 6)
    after = run("apply", "c.json", "all.npz", "--out", "out.npz", "--json")["nll"]
    assert after == pytest.approx(run("evaluate", "out.npz", "--json")["nll"], abs=1e-4)
    assert after < run("evaluate", "all.npz", "--json")["nll"] - 0.2


@pytest.mark.parametrize("is_lone", [False, True])
def test_a_calibrator_finds_its_members_in_a_file_without_labels(run, is_lone):
    probs = special.softmax(FIT["members"], axis=2)[[0, 1, 0, 1]]
    probs, labels = (probs[..., 1], FIT["labels"] == 1) if is_lone else (probs, FIT["labels"])
    np.savez("old.npz", probs=probs, labels=labels, site=FIT["groups"])
    np.savez("new.npz", probs=probs, site=FIT["groups"])
    run("fit", "old.npz", "--member-axis", 0, "--by", "site", "--out", "c.json")
    for name in ("old", "new"):
        run("apply", "c.json", f"{name}.npz", "--out", f"{name}_out.npz")
    with np.load("old_out.npz") as old, np.load("new_out.npz") as new:
        assert (old["probs"] == new["probs"]).all() and abs(new["probs"] - probs).max() > 0.1
    assert "unchanged" in run("monitor", "c.json", "new.npz")

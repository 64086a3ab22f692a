"""Several labels at once, groups, ids, and the event of a binary file."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tsmix
from tests.support.files import encode, load, per_class, read, write

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
N, NAMES = 40, ["beach", "dog", "red sky"]
LOGITS = 2 * RANDOM.normal(size=(N, 3))
PROBS, IDS = special.expit(LOGITS), np.array([f"{row:03}" for row in range(N)])
FLAGS = (RANDOM.random((N, 3)) < PROBS) * 1
INDICES = [np.flatnonzero(row).tolist() for row in FLAGS]
TAGS = [[NAMES[index] for index in row] for row in INDICES]
RANKS = np.argsort(-PROBS)
NAMED, BACKWARDS = per_class("prob_", PROBS, NAMES), (FLAGS[:, ::-1], NAMES[::-1])
TERMS = {"temperature": np.float64(2), "label_slopes": np.ones(3), "label_biases": np.zeros(3)}
HALVING = tsmix.Calibrator(TERMS, np.int32(0), "temperature", 3, tuple(NAMES))

LAYOUTS = {
    "prefixes": NAMED | per_class("label_", *BACKWARDS),
    "bare labels": per_class("", *BACKWARDS) | {"fold": FLAGS[:, 0]} | NAMED,
    "suffixes": per_class("", PROBS, [f"{x}_score" for x in NAMES])
    | per_class("", FLAGS > 0, [f"{x}_true" for x in NAMES]),
    "decisions too": NAMED | per_class("pred_", PROBS > 0.5, NAMES) | per_class("y_", FLAGS, NAMES),
    "named by the labels": {"logits": LOGITS} | per_class("label_", FLAGS, NAMES),
    "lists of names": per_class("logit_", LOGITS, NAMES) | {"labels": TAGS},
    "joined names": per_class("", PROBS, NAMES) | {"labels": list(map("|".join, TAGS))},
    "spaced indices": per_class("p_", PROBS, NAMES)
    | {"labels": [" ".join(map(str, row)) for row in INDICES]},
    "named indices": per_class("log_prob_", np.log(PROBS), NAMES) | {"labels": INDICES},
    "ranked": {"labels": np.take(NAMES, RANKS), "scores": -np.sort(-PROBS), "gold": TAGS},
    "unnamed flags": {"logits": LOGITS, "labels": FLAGS},
    "unnamed indices": {"probs": 100 * PROBS, "labels": INDICES},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_label_is_its_own_forecast_and_is_written_back_in_place(name, tmp_path):
    for suffix in ("csv", "jsonl", "parquet"):
        path = write(tmp_path / f"x.{suffix}", LAYOUTS[name])
        found = tsmix.load_predictions(path, multilabel=True)
        assert_allclose(found["logits"], LOGITS, 1e-6)
        assert_array_equal(found["labels"], FLAGS)
        assert found["label_names"].tolist() == (list("012") if "unnamed" in name else NAMES)

        tsmix.rewrite_predictions(HALVING, path, tmp_path / "out")
        again = read(tmp_path / "out", multilabel=True)
        assert_allclose(again.logits(float), LOGITS / 2, 1e-9)
        assert_array_equal(again.labels, FLAGS)


def test_arrays_and_a_file_of_labels(tmp_path):
    path = write(tmp_path / "x.npz", {"logits": LOGITS, "labels": FLAGS > 0, "classes": NAMES})
    found = tsmix.load_predictions(path, multilabel=True)
    assert_array_equal(found["labels"], FLAGS)
    assert found["label_names"].tolist() == NAMES

    truth = {"id": IDS, "site": IDS} | per_class("", *BACKWARDS)
    labels = write(tmp_path / "y.csv", {name: x[::-1] for name, x in truth.items()})
    path = write(tmp_path / "x.csv", {"id": IDS} | per_class("", PROBS, NAMES))
    found = tsmix.load_predictions(path, labels=str(labels), multilabel=True, by="site")
    assert_array_equal(found["labels"], FLAGS)
    assert found["groups"].tolist() == found["ids"].tolist() == IDS.tolist()


@pytest.mark.parametrize(
    ("rows", "message", "remedy"),
    [
        ("y_a,y_b\n.5,.5,0,0\n.5,.5,1,2", "neither 0 nor 1", {"ignore_label": ["2"]}),
        ("y_a,y_b\n.5,.5,0,0\n.5,.5,1,", "no label", {"drop_missing": True}),
        ("y_a,y_b\n.5,.5,0,0\n.5,1,1,0", "probability 0", {"clip": 1e-6}),
        ("y_a,y_b\n.5,.5,0,0\n.5,1.5,1,0", "outside [0, 1]", None),
        ("labels\n.5,.5,[]\n.5,.5,", "no label", {"drop_missing": True}),
        ("labels\n.5,.5,\n.5,.5,a|c", "not a set of the labels", {"ignore_label": ["c"]}),
        ("labels\n.5,.5,\n.5,.5,1;1", "not a set of the labels", None),
    ],
)
def test_a_bad_row_of_several_labels_is_named(rows, message, remedy, tmp_path):
    with pytest.raises(ValueError, match=rf"row 2 \(line 3\).*{re.escape(message)}"):
        load(tmp_path, f"p_a,p_b,{rows}", multilabel=True)
    if remedy:
        found = load(tmp_path, f"p_a,p_b,{rows}", multilabel=True, **remedy)
        assert np.sum(~found.source.kept) + found.source.clipped == 1
        assert found.labels[0].tolist() == [0, 0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
def test_groups_and_ids_are_text_and_follow_the_kept_rows(suffix, tmp_path):
    site, labels = np.resize(["01", "1", "", "True"], N), np.where(FLAGS[:, 0], LOGITS.argmax(1), 9)
    columns = {"run_id": [7] * N, "image_id": IDS, "site": site, "logits": LOGITS, "label": labels}
    path, kept = write(tmp_path / f"x.{suffix}", columns), labels < 9
    found = tsmix.load_predictions(path, by="site", ignore_label=["9"])
    assert found["groups"].tolist() == site[kept].tolist()
    assert found["ids"].tolist() == IDS[kept].tolist()
    found = read(path, by="label", ignore_label=["9"])
    assert found.group_names == ("0", "1", "2") and found.groups.tolist() == labels[kept].tolist()
    for name, message in [("logits", "holds lists"), ("city", "but the columns are")]:
        with pytest.raises(ValueError, match=f"`by` names '{name}'.*{message}"):
            read(path, by=name, ignore_label=["9"])


@pytest.mark.parametrize(
    ("name", "labels", "positive", "classes", "event"),
    [
        ("prob", ["ok", "fraud"], "fraud", ("ok", "fraud"), 1),
        ("prob", [-1, 1], 1, ("-1", "1"), 1),
        ("prob", [0, 1], 0, None, 0),  # the score is still class 1's
        ("prob_ok", ["fraud", "ok"], "fraud", ("fraud", "ok"), 0),
    ],
)
def test_the_positive_class(name, labels, positive, classes, event, tmp_path):
    content = encode("csv", {name: [0.25, 0.75], "label": labels})
    found = load(tmp_path, content, positive_class=positive)
    assert (found.classes, found.positive_class) == (classes, event)
    assert found.labels.tolist() == [0, 1] and found.scores[:, 1].tolist() == [0.25, 0.75]
    with pytest.raises(ValueError, match="`positive_class`"):
        load(tmp_path, content, positive_class="typo")

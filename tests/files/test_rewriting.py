"""What follows from the scores is written as if the calibrated model had made the file."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tsmix
from tests.support import reference
from tests.support.files import halving, per_class, read, write

RANDOM = np.random.default_rng(0)
N, NAMES, BIASES = 80, ["bus", "car", "tram", "van"], np.array([1, -1, 0.5, 0])
LOGITS = 2 * RANDOM.normal(size=(N, 4))
LABELS = (LOGITS + RANDOM.gumbel(size=(N, 4))).argmax(1)
TRUTH, OTHER = np.take(NAMES, LABELS), RANDOM.random(N)


def layouts(logits):
    probs, ranks = reference.softmax(logits), np.argsort(-logits)
    falling, top, ranked = -np.sort(-probs), ranks[:, 0], np.take(NAMES, ranks)
    objects = [
        [{"id": 100 + int(k), "name": NAMES[k], "value": float(row[k])} for k in order]
        for order, row in zip(ranks, probs, strict=True)
    ]
    named, truth = per_class("prob_", probs, NAMES), {"label": TRUTH}
    return {
        "a name": named | truth | {"pred": ranked[:, 0], "confidence": falling[:, 0]},
        "a number": {"logits": logits, "y": LABELS, "y_pred": top, "max_prob": falling[:, 0]},
        "who is right": named | truth | {"is_correct": top == LABELS, "hit": 1 * (top == LABELS)},
        "a float": {"probs": probs, "label": LABELS, "prediction": 1.0 * top},
        "both": named | truth | {"pred_idx": top, "pred_name": np.char.upper(ranked[:, 0])},
        "names of its own": {"logits": logits, "y": LABELS, "predicted_kind": ranked[:, 0]},
        "a percentage": named | truth | {"Confidence": 100 * falling[:, 0]},
        "two kinds": per_class("logit_", logits, NAMES) | named | truth,
        "two lists": {"logits": logits, "log_probs": np.log(probs), "y": LABELS},
        "a ranking": {"logits": logits, "top_k": ranks[:, :3], "y": LABELS},
        "the top two": named
        | per_class("top", ranked[:, :2], ["1_class", "2_class"])
        | per_class("top", falling[:, :2], ["1_score", "2_score"])
        | truth,
        "by rank": per_class("index_", ranks) | per_class("prob_", falling) | {"label": LABELS},
        "rising": {"classes": ranked[:, ::-1], "probs": falling[:, ::-1]} | truth,
        "objects": {"concepts": objects, "gold": TRUTH},
        "unrelated": {"logits": logits, "label": LABELS, "confidence": OTHER, "pred_b": LABELS}
        | {"raw_prob": reference.softmax(LOGITS).max(1), "class_idx": LOGITS.argmax(1)}
        | {"human_correct": OTHER < 0.5},
    }


def cells(path):
    """All of a file's numbers, and the rest with their types."""
    if path.suffix == ".npz":
        text = json.dumps({key: x.tolist() for key, x in np.load(path).items()})
    else:
        text = (
            repr(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else path.read_text()
        )
    parts = re.split(r"(-?\d+\.\d+(?:e-\d+)?)", text)
    return parts[::2], list(map(float, parts[1::2]))


def assert_same(path, columns):
    found, expected = cells(path), cells(write(path.with_stem("expected"), columns))
    assert found[0] == expected[0]
    assert_allclose(found[1], expected[1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
@pytest.mark.parametrize("name", layouts(LOGITS))
def test_predicted_classes_confidences_and_ranks_follow(name, suffix, tmp_path):
    if (name, suffix) == ("objects", "npz"):
        return
    source = write(tmp_path / f"in.{suffix}", layouts(LOGITS)[name])
    out = tmp_path / f"out.{suffix}"
    calibrator = halving(4, BIASES, classes=tuple(NAMES))
    before, after = tsmix.rewrite_predictions(calibrator, source, out)
    assert (before.scores.argmax(1) != after.scores.argmax(1)).mean() > 0.2
    new = after.logits(float)
    assert_allclose(reference.softmax(new), reference.softmax(LOGITS / 2 + BIASES), 1e-5)
    assert_same(out, layouts(new)[name])
    assert_array_equal(
        read(out, predicted_column="none" if name == "unrelated" else None).labels, LABELS
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
def test_a_decision_follows_unless_it_has_a_threshold_of_its_own(suffix, tmp_path):
    def columns(odds):
        sure = special.expit(abs(odds))
        follows = {"logit": odds, "prob": special.expit(odds), "pred": odds > 0, "confidence": sure}
        return follows | {"pred_strict": LOGITS[:, 0] > 0.2}

    source = write(tmp_path / f"in.{suffix}", columns(LOGITS[:, 0]))
    out = tmp_path / f"out.{suffix}"
    tsmix.rewrite_predictions(halving(2, [0, -1]), source, out)
    assert_same(out, columns(LOGITS[:, 0] / 2 - 1))


def test_a_tie_keeps_its_predicted_class(tmp_path):
    (tmp_path / "in").write_text("logit_0,logit_1,pred\n1,1,1\n1,1,0\n0,3,1\n")
    tsmix.rewrite_predictions(halving(), tmp_path / "in", tmp_path / "out")
    assert [line[-1] for line in (tmp_path / "out").read_text().split()[1:]] == list("101")


def test_each_of_several_labels_has_its_decision(tmp_path):
    def columns(odds):
        return per_class("prob_", special.expit(odds), NAMES) | per_class(
            "pred_", 1 * (odds > 0), NAMES
        )

    outcomes = RANDOM.logistic(size=LOGITS.shape) < LOGITS + 2
    calibrator = tsmix.fit_calibrator(
        LOGITS, outcomes, method="vector", multilabel=True, classes=NAMES
    )
    source = write(tmp_path / "in.csv", columns(LOGITS))
    _, after = tsmix.rewrite_predictions(calibrator, source, tmp_path / "out.csv")
    assert ((after.scores > 0) != (LOGITS > 0)).any()
    assert_same(tmp_path / "out.csv", columns(after.logits(float)))


def test_a_lone_score_is_matched_by_name_or_by_the_positive_class(tmp_path):
    def applied(text, options=None, **fields):
        (tmp_path / "in").write_text(text)
        calibrator = halving(2, [np.log(3), 0], classes=("fraud", "ok"), **fields)
        tsmix.rewrite_predictions(calibrator, tmp_path / "in", tmp_path / "out", **options or {})
        return float((tmp_path / "out").read_text().split()[1])

    assert applied("prob_fraud\n0.5") == pytest.approx(0.75)
    assert applied("prob_ok\n0.5", positive_class=0) == pytest.approx(0.25)
    assert applied("prob\n0.5", positive_class=0) == pytest.approx(0.75)
    assert applied("prob\n0.5", {"positive_class": "fraud"}) == pytest.approx(0.75)
    with pytest.raises(
        ValueError, match="'prob' may be for 'fraud' or 'ok'; give `positive_class`"
    ):
        applied("prob\n0.5")
    with pytest.raises(ValueError, match="fraud"):
        applied("prob_spam\n0.5")


@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize(("opening", "closing"), ["[]", ('{"a": ', "}")])
def test_deep_json_is_kept_or_refused(depth, opening, closing, tmp_path):
    line = '{"logit": %s, "x": ' + opening * depth + "1.10" + closing * depth + "}\n"
    (tmp_path / "in").write_text(line % 3)
    if depth == 600:
        tsmix.rewrite_predictions(halving(), tmp_path / "in", tmp_path / "out")
        assert (tmp_path / "out").read_text() == line % 1.5
    else:
        with pytest.raises(ValueError, match="line 1 is not a whole JSON object"):
            tsmix.rewrite_predictions(halving(), tmp_path / "in", tmp_path / "out")


def test_parquet_keeps_the_types_of_what_it_changes(tmp_path):
    def table(odds):
        pairs = special.softmax(np.c_[0 * odds, odds], axis=1)
        return pa.table(
            {
                "probs": pa.array(pairs.tolist(), pa.large_list(pa.float32())),
                "pred": pa.array(np.take(["no", "yes"], odds > 0)).dictionary_encode(),
                "pred_idx": pa.array(odds > 0).cast(pa.int8()),
            }
        )

    pq.write_table(table(LOGITS[:, 0]), tmp_path / "in", row_group_size=7)
    tsmix.rewrite_predictions(halving(2, [0, -1]), tmp_path / "in", tmp_path / "out")
    found, expected = pq.read_table(tmp_path / "out"), table(LOGITS[:, 0] / 2 - 1)
    assert found.schema == pq.read_schema(tmp_path / "in")
    assert found.select([1, 2]).to_pylist() == expected.select([1, 2]).to_pylist()


def test_the_input_is_never_the_output(tmp_path):
    (tmp_path / "in").write_text("logit\n3\n")
    with pytest.raises(ValueError, match="also an input"):
        tsmix.rewrite_predictions(halving(), tmp_path / "in", tmp_path / "." / "in")


def test_scores_that_the_labels_show_to_be_out_of_order_are_not_calibrated(tmp_path):
    source = write(tmp_path / "in.csv", {"logits": np.roll(LOGITS, 1, axis=1), "label": LABELS})
    with pytest.raises(ValueError, match="another order"):
        tsmix.rewrite_predictions(halving(4, BIASES), source, tmp_path / "out.csv")

"""Files that a careless reading turns into a plausible wrong number."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.files import encode, halving, load, per_class, read, write

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
N, NAMES = 600, ["cat", "ant", "dog", "bee"]
LOGITS = 2 * RANDOM.normal(size=(N, 4))
LABELS = (LOGITS + RANDOM.gumbel(size=(N, 4))).argmax(1)
PLAIN = {"logits": LOGITS, "label": LABELS}
FORMATS = ["csv", "jsonl", "parquet", "npz"]


def drawn(logits):
    return (logits + RANDOM.gumbel(size=logits.shape)).argmax(-1)


PIXELS = 3 * RANDOM.normal(size=(2, 16, 16))
IS_ON = RANDOM.logistic(size=PIXELS.shape) < PIXELS


@pytest.mark.parametrize("masks", [IS_ON, np.uint8(255) * IS_ON, 1.0 * IS_ON])
@pytest.mark.parametrize("shape", [(2, 16, 16), (2, 1, 16, 16), (2, 16, 16, 1)])
def test_each_pixel_of_a_mask_is_a_row(masks, shape, tmp_path):
    arrays = {"logits": PIXELS.reshape(shape), "labels": masks.reshape(shape)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    apart = read(tmp_path / "logits.npy", labels=str(tmp_path / "labels.npy"))
    for found in (load(tmp_path, encode("npz", arrays)), apart):
        assert_array_equal(found.scores[:, 1], PIXELS.ravel())
        assert_array_equal(found.labels, IS_ON.ravel())


def test_other_masks_are_never_votes(tmp_path):
    two = np.stack([0 * PIXELS, PIXELS], -1)
    found = load(tmp_path, encode("npz", {"logits": two, "labels": 255 * IS_ON}))
    assert_array_equal(found.labels, IS_ON.ravel())
    flat = {"logits": PIXELS.reshape(2, -1), "labels": 255 * IS_ON.reshape(2, -1)}
    blurred = {"logits": PIXELS, "labels": np.where(IS_ON, 250, 3)}
    for content in (encode("npz", flat), encode("csv", flat), encode("npz", blurred)):
        with pytest.raises(ValueError, match=r"give `multilabel`.*give `votes`"):
            load(tmp_path, content)
    found = load(tmp_path, encode("csv", flat), multilabel=True)
    assert_array_equal(found.labels.ravel(), IS_ON.ravel())
    one_hot = {"logits": LOGITS.reshape(6, 100, 4), "labels": np.eye(4)[LABELS].reshape(6, 100, 4)}
    assert_array_equal(load(tmp_path, encode("npz", one_hot)).labels, LABELS)


def test_sequences_whose_labels_are_not_shifted_are_refused(tmp_path):
    logits = 4 * RANDOM.normal(size=(8, 60, 20))
    labels = np.roll(drawn(logits), 1, axis=1)
    with pytest.raises(ValueError, match="one position off"):
        load(tmp_path, encode("npz", {"logits": logits, "labels": labels}))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
@pytest.mark.parametrize("start", [250, 1500])
def test_a_column_whose_first_value_comes_late_is_read(suffix, start, tmp_path):
    columns = {"logits": np.tile(LOGITS, (3, 1)), "label": np.tile(LABELS, 3)}
    late = [None] * start + [2.5] * (3 * N - start)
    content = encode(suffix, columns | {"weight": late, "site": late})
    for text in (content, re.sub(rb',\s*"\w+": null', b"", content)):
        with pytest.raises(ValueError, match=rf"row 1 .* has no 'weight'.*\({start:,} of 1,800\)"):
            load(tmp_path, text)
        assert load(tmp_path, text, drop_missing=True).weights.tolist() == late[start:]
        assert load(tmp_path, text, no_weights=True, by="site").group_names == ("", "2.5")


def test_a_class_that_first_appears_late_is_not_dropped(tmp_path):
    rows = [{"logits": {"a": 1.5, "b": -1}, "label": "a"}] * 300
    rows.append({"logits": {"a": 1.5, "b": -1, "c": 9}, "label": "a"})
    found = load(tmp_path, "\n".join(map(json.dumps, rows)))
    assert found.scores[-2:, 2].tolist() == [-np.inf, 9]


@pytest.mark.parametrize("order", [[1, 3, 0, 2], [1, 0, 2, 3], [1, 2, 3, 0]])
def test_labels_that_count_the_classes_in_another_order_are_refused(order, tmp_path):
    names = np.take(NAMES, order).tolist()
    content = encode("csv", per_class("logit_", LOGITS[:, order], names) | {"label": LABELS})
    with pytest.raises(ValueError, match=r"another order.*`classes`.*`trust_order`"):
        load(tmp_path, content)
    assert_array_equal(load(tmp_path, content, classes=NAMES).scores, LOGITS)
    assert_array_equal(load(tmp_path, content, trust_order=True).scores, LOGITS[:, order])


def test_two_swapped_classes_among_a_hundred_are_found(tmp_path):
    labels = RANDOM.integers(100, size=3000)
    logits = RANDOM.normal(size=(3000, 100)) + 4 * np.eye(100)[labels]
    logits[:, [7, 8]] = logits[:, [8, 7]]
    with pytest.raises(ValueError, match=r"read as '[78]' score highest for '[78]'"):
        load(tmp_path, encode("npz", {"logits": logits, "labels": labels}))


@pytest.mark.parametrize(("rows", "size"), [(20, 2), (400, 2), (100, 10), (1000, 500)])
def test_a_weak_or_biased_model_is_not_taken_for_another_order(rows, size, tmp_path):
    for signal in [0, 0.3] * 10:
        labels = RANDOM.choice(size, rows, p=RANDOM.dirichlet(np.ones(size)))
        logits = RANDOM.normal(size=(rows, size)) + signal * np.eye(size)[labels]
        logits += 2 * RANDOM.normal(size=size) - 1
        found = load(tmp_path, encode("npz", {"logits": logits, "labels": labels}), kind="logits")
        assert_array_equal(found.labels, labels)


def test_yes_is_the_second_class_with_labels_or_without(tmp_path):
    scores = {"prob_yes": [0.9, 0.2], "prob_no": [0.1, 0.8]}
    for labels in ({}, {"label": [1, 0]}):
        found = tsmix.read_predictions(write(tmp_path / "x.csv", scores | labels))
        assert found.classes == ("no", "yes") and found.scores[:, 1].tolist() == [0.9, 0.2]
    found = load(tmp_path, encode("csv", scores | {"label": [[1, 0], [0, 1]]}))
    assert [found.classes[label] for label in found.labels] == ["yes", "no"]


CASES = RANDOM.permutation(N) // 5


def assert_cases(found, expected):
    assert_array_equal(found.cases[:, None] == found.cases, expected[:, None] == expected)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", ["patient_id", "subject", "CaseID", "session", "id", "image_id"])
def test_ids_that_repeat_are_cases(suffix, name, tmp_path):
    content = encode(suffix, PLAIN | {name: [f"p{case}" for case in CASES], "fold_id": CASES % 30})
    found = load(tmp_path, content)
    assert_cases(found, CASES)
    assert f"rows that share their {name!r} are one case, of 120" in found.source.reading
    assert load(tmp_path, content, case_column="none").cases is None
    assert_cases(load(tmp_path, content, case_column="fold_id"), CASES % 30)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": np.arange(N), "patient_id": np.arange(N)},
        {"site_id": CASES % 3},
        {"hospital_id": CASES % 22},
        {"user_id": [7] * N},
        {"case": CASES % 2},
        {"subject": [f"topic {'x' * (case % 57)}" for case in CASES]},
        *({f"{word}_id": CASES} for word in ("class", "fold", "model", "pred_label", "token")),
    ],
)
def test_other_columns_are_not_cases(columns, tmp_path):
    assert load(tmp_path, encode("csv", PLAIN | columns), predicted_column="none").cases is None


def test_another_name_for_the_label_is_not_a_case(tmp_path):
    labels = np.arange(N) % 40
    logits = RANDOM.normal(size=(N, 40)) + 3 * np.eye(40)[labels]
    columns = {"logits": logits, "label": labels, "species_id": 1000 - labels}
    assert load(tmp_path, encode("npz", columns)).cases is None


def test_which_cases(tmp_path):
    nested = {"visit_id": CASES, "session_id": CASES // 2, "user_id": CASES // 4}
    assert_cases(load(tmp_path, encode("csv", PLAIN | nested)), CASES // 4)
    few = encode("csv", PLAIN | {"patient_id": CASES % 8})
    with pytest.raises(ValueError, match=r"only 8 values.*`case_column=patient_id`"):
        load(tmp_path, few)
    assert_cases(load(tmp_path, few, case_column="patient_id"), CASES % 8)
    assert load(tmp_path, few, by="patient_id").cases is None

    gaps = encode("csv", PLAIN | {"patient_id": np.where(CASES < 9, "", CASES.astype(str))})
    found = load(tmp_path, gaps, ignore_label=["0"])
    assert_cases(found, np.where(CASES < 9, -1 - np.arange(N), CASES)[LABELS > 0])
    order = RANDOM.permutation(N)
    truth = write(tmp_path / "y.csv", {"id": order, "y": LABELS[order], "patient": CASES[order]})
    found = load(tmp_path, encode("csv", {"id": range(N), "logits": LOGITS}), labels=str(truth))
    assert_cases(found, CASES)


@pytest.mark.parametrize("every", [1, 3])
def test_new_rows_have_their_cases_though_some_lack_a_label(every, tmp_path):
    is_blank = np.arange(N) % every == 0
    columns = PLAIN | {"label": np.where(is_blank, "", LABELS.astype(str)), "patient_id": CASES}
    found = tsmix.read_new_predictions(halving(4), write(tmp_path / "x.csv", columns))
    assert_array_equal(found.labels, np.where(is_blank, -1, LABELS))
    assert_cases(found, CASES)


def test_a_missing_label_is_not_the_last_class(tmp_path):
    (path := tmp_path / "x.csv").write_text("prob_0,prob_1,label\n1,0,\n0.2,0.8,1\n")
    found = tsmix.read_new_predictions(halving(2), path, require_support=True)
    assert_array_equal(found.labels, [-1, 1])


def test_lists_of_lists_are_no_classes(tmp_path):
    nested = [[[1, 2], [3]]] * N
    pq.write_table(pa.table({"logits": LOGITS.tolist(), "label": nested}), tmp_path / "x.parquet")
    with pytest.raises(ValueError, match="'label' has lists in its lists"):
        tsmix.read_predictions(tmp_path / "x.parquet")
    pq.write_table(pa.table({"logits": LOGITS.tolist(), "top_k": nested}), tmp_path / "x.parquet")
    tsmix.rewrite_predictions(halving(4), tmp_path / "x.parquet", tmp_path / "y.parquet")
    assert pq.read_table(tmp_path / "y.parquet")["top_k"].to_pylist() == nested


@pytest.mark.parametrize("count", [1, N - 1])
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("pred", PLAIN),
        ("pred", {"confidence": np.linspace(0.5, 1, N), "label": LABELS}),
        ("label", {"score": np.linspace(0.5, 1, N), "truth": LABELS}),
    ],
)
def test_predicted_classes_are_one_a_row(name, columns, count, tmp_path):
    message = f"'{name}' has {count} values for {N} rows.*`predicted_column=none`"
    with pytest.raises(ValueError, match=message):
        load(tmp_path, encode("npz", columns | {name: LABELS[:count]}))


def test_a_class_name_in_each_row_does_not_name_the_columns(tmp_path):
    found = load(tmp_path, encode("npz", PLAIN | {"class_names": np.array(NAMES)[LABELS]}))
    assert found.classes is None
    assert_array_equal(found.labels, LABELS)


def test_a_scalar_is_no_scores(tmp_path):
    np.savez(tmp_path / "x.npz", logits=1.5, label=LABELS)
    with pytest.raises(ValueError, match="give `score_columns`"):
        read(tmp_path / "x.npz")


@pytest.mark.parametrize("clip", [-1, 0.7, 2, np.nan])
def test_a_clip_is_a_small_probability(clip, tmp_path):
    with pytest.raises(ValueError, match="`clip` must be a probability below a half"):
        load(tmp_path, "prob,label\n0.2,0\n0.9,1\n", clip=clip)


def test_counts(tmp_path):
    counts = RANDOM.integers(1, 50, N)
    for name in ("count", "n", "Freq"):
        found = load(tmp_path, encode("csv", PLAIN | {name: counts}))
        assert found.counts and f"as many as {name!r} counts" in found.source.reading
        assert_array_equal(found.weights, counts)
    weighted = encode("csv", PLAIN | {"weight": counts})
    assert not load(tmp_path, weighted).counts and load(tmp_path, weighted, counts=True).counts
    examples = encode("csv", PLAIN | {"id": range(N), "n": counts})
    assert "not weighted by 'n'" in load(tmp_path, examples).source.reading
    assert load(tmp_path, examples, weight_column="n").counts
    assert_array_equal(load(tmp_path, examples, counts=True).weights, counts)
    for columns, message in [({}, "`weight_column`"), ({"weight": counts / 7}, "whole numbers")]:
        with pytest.raises(ValueError, match=f"`counts` needs .*{message}"):
            load(tmp_path, encode("csv", PLAIN | columns), counts=True)


def test_votes_are_not_weighted_by_their_total(tmp_path):
    votes = RANDOM.multinomial(9, reference.softmax(LOGITS))
    found = load(tmp_path, encode("csv", {"logits": LOGITS, "votes": votes, "n": votes.sum(1)}))
    assert found.weights is None
    assert_allclose(found.labels, votes / 9)

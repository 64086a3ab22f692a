"""The layouts that other tools export, each in several spellings, give the right figures."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.files import encode, load, per_class, read, write
from tsmix._src.cli import main as cli

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
N, NAMES = 60, ["bus", "car", "tram", "van"]
LOGITS = 2 * RANDOM.normal(size=(N, 4))
PROBS, LABELS = reference.softmax(LOGITS), (LOGITS + RANDOM.gumbel(size=(N, 4))).argmax(1)
RANKS = np.argsort(-PROBS, axis=1)
FALLING, TOP, TRUTH = -np.sort(-PROBS), RANKS[:, 0], np.take(NAMES, LABELS)
RANKED, GUESS = np.take(NAMES, RANKS), np.take(NAMES, TOP)
P, Y = PROBS[:, :2].sum(1), (LABELS < 2) * 1
SURE, SAID = np.maximum(P, 1 - P), (P > 0.5) * 1
IDS = np.array([f"item{row}" for row in range(N)])
ORDINALS = ["first", "2nd", "3rd", "fourth"]
TABLES = ["csv", "tsv", "jsonl", "json", "parquet"]


def objects(label, score, k=4):
    rows = zip(RANKED[:, :k].tolist(), FALLING[:, :k].tolist(), strict=True)
    return [[{label: x, score: p} for x, p in zip(*row, strict=True)] for row in rows]


def test_the_sample_exports(shared_data, monkeypatch, capsys):
    """Files written apart from this reader, with figures worked out apart from it."""
    monkeypatch.chdir(shared_data.parent / "exports")
    answers = {"percent.csv": ["--kind", "percent"]}
    for case in json.loads(Path("right.json").read_text())["cases"]:
        command, right = ["evaluate", *case["arguments"], "--json"], case["right"]
        if case["may_ask"]:
            assert cli.main(command) == 2
            assert "give --" in capsys.readouterr().err
        if right:
            assert cli.main(command + answers.get(command[1], [])) == 0
            found = json.loads(capsys.readouterr().out)
            assert {key: found[key] for key in right} == pytest.approx(right, abs=3e-6), command


EVERY_CLASS = {
    "tidymodels": per_class(".pred_", PROBS, NAMES) | {".pred_class": GUESS, "truth": TRUTH},
    "CatBoost": per_class("Probability:Class=", PROBS, NAMES) | {"Label": TRUTH},
    "CatBoost, raw": per_class("RawFormulaVal:Class=", LOGITS) | {"Label": LABELS},
    "KNIME": per_class("P (kind=", PROBS, [f"{x})" for x in NAMES]) | {"class": TRUTH},
    "RapidMiner": per_class("confidence(", PROBS, [f"{x})" for x in NAMES])
    | {"prediction(label)": GUESS, "label": TRUTH},
    "Azure": per_class('Scored Probabilities for Class "', PROBS, [f'{x}"' for x in NAMES])
    | {"Scored Labels": GUESS, "label": TRUTH, "age": 40 * P},
    "mlr3": {"row_ids": range(N), "truth": TRUTH, "response": GUESS}
    | per_class("prob.", PROBS, NAMES),
    "caret": {"pred": GUESS, "obs": TRUTH, "rowIndex": RANKS.sum(1), "cost": P}
    | per_class("", PROBS, NAMES),
    "H2O": {"predict": TOP, "y": LABELS} | per_class("p", PROBS),
    "SAS": per_class("P_Kind", PROBS, NAMES) | {"target": TRUTH},
    "DataRobot": per_class("kind_", PROBS, [f"{x}_PREDICTION" for x in NAMES]) | {"actual": TRUTH},
    "PyCaret, raw": per_class("prediction_score_", PROBS, NAMES)
    | {"prediction_label": GUESS, "target": TRUTH, "x1": P, "x2": SURE},
    "own prefix": per_class("xgb_", PROBS, NAMES) | {"label": TRUTH, "fold": Y, "loss": P},
    "bare logits and a fold": per_class("", LOGITS, NAMES) | {"label": TRUTH, "fold": Y},
    "percentages": per_class("", 100 * PROBS, NAMES) | {"label": TRUTH},
    "logarithms": {"log_probs": np.log(PROBS), "label": LABELS},
    "timm": per_class("index_", RANKS) | per_class("prob_", FALLING) | {"label": LABELS},
    "top-k columns": per_class("top", RANKED, [f"{k}_label" for k in "1234"])
    | per_class("top", FALLING, [f"{k}_score" for k in "1234"])
    | {"label": TRUTH},
    "numbered labels": per_class("label_", RANKED) | per_class("conf_", FALLING) | {"y": TRUTH},
    "ordinals": per_class("", RANKS, [f"{x}_class" for x in ORDINALS])
    | per_class("", FALLING, [f"{x}_prob" for x in ORDINALS])
    | {"label": LABELS},
    "one in capitals": {"labels": [*RANKED[:-1], np.char.upper(RANKED[-1])], "scores": FALLING}
    | {"label": TRUTH},
    "unusual words": per_class("species", RANKED) | per_class("p", FALLING) | {"y": TRUTH},
    "zero-shot": {"labels": RANKED, "scores": FALLING, "label": TRUTH},
    "Vertex": {"displayNames": RANKED, "confidences": FALLING, "target": TRUTH},
    "torch.topk": {"indices": RANKS, "values": FALLING, "label": LABELS},
    "ranked logits": {"classes": RANKS, "logits": -np.sort(-LOGITS), "label": LABELS},
    "rising": {"classes": RANKED[:, ::-1], "probs": FALLING[:, ::-1], "label": TRUTH},
    "one order": {"classes": [NAMES] * N, "scores": PROBS, "label": LABELS},
    "pipelines": {"output": objects("label", "score"), "label": TRUTH},
    "BigQuery": {"predicted_label_probs": objects("label", "prob"), "label": TRUTH},
    "Clarifai": {"concepts": objects("name", "value"), "gold": TRUTH},
    "an object": {"probs": [dict(zip(NAMES, x, strict=True)) for x in PROBS.tolist()], "y": TRUTH},
    "answer choices": {"choices": RANKED, "logits": LOGITS, "label": LABELS},
    "Spark": {
        "label": LABELS * 1.0,
        "features": [{"type": 0, "size": 9, "indices": [1, 2], "values": [0.5, 0.1]}] * N,
        "rawPrediction": [{"type": 1, "size": None, "values": x} for x in LOGITS.tolist()],
        "probability": [{"type": 1, "size": None, "values": x} for x in PROBS.tolist()],
        "prediction": TOP * 1.0,
    },
}


@pytest.mark.parametrize("name", EVERY_CLASS)
def test_every_class_is_put_in_its_place(name, tmp_path):
    for suffix in TABLES:
        found = load(tmp_path, encode(suffix, EVERY_CLASS[name]))
        assert_allclose(reference.softmax(found.logits(float)), PROBS, 1e-9, err_msg=suffix)
        assert_array_equal(found.labels, LABELS, suffix)


SOME = FALLING > 0.05
TOP_LABEL = {
    "PyCaret": {"target": TRUTH, "prediction_label": GUESS, "prediction_score": FALLING[:, 0]},
    "a pipeline": {"label": GUESS, "score": FALLING[:, 0], "true_label": TRUTH},
    "its object": {"result": [x for (x,) in objects("label", "score", 1)], "label": TRUTH},
    "its list of one": {"result": objects("label", "score", 1), "label": TRUTH},
    "a probability": {"y_pred": TOP, "probability": FALLING[:, 0], "y_true": LABELS},
    "a logarithm": {"prediction": GUESS, "logprob": np.log(FALLING[:, 0]), "label": TRUTH},
    "in percent": {"Predicted": GUESS, "Confidence": 100 * FALLING[:, 0], "Actual": TRUTH},
    "top 1": {"top1": TOP, "top1_prob": FALLING[:, 0], "label": LABELS},
    "top 2": per_class("class_", RANKS[:, :2]) | per_class("prob_", FALLING[:, :2]) | {"y": LABELS},
    "top 3": {"top_k": objects("label", "score", 3), "label": TRUTH},
    "above a threshold": {
        "labels": [x[some].tolist() for x, some in zip(RANKED, SOME, strict=True)],
        "scores": [x[some].tolist() for x, some in zip(FALLING, SOME, strict=True)],
        "truth": TRUTH,
    },
}


@pytest.mark.parametrize("name", TOP_LABEL)
def test_some_classes_give_top_label_rows(name, tmp_path):
    for suffix in TABLES:
        found = load(tmp_path, encode(suffix, TOP_LABEL[name]))
        assert found.kind == "confidences"
        assert_allclose(found.scores, FALLING[:, 0], 1e-12)
        assert_array_equal(found.labels, TOP == LABELS)


@pytest.mark.parametrize("options", [{}, {"kind": "probs"}])
@pytest.mark.parametrize("name", ["probability", "confidence", "prediction_score"])
def test_the_predictions_tell_whose_a_lone_score_is(name, options, tmp_path):
    found = load(tmp_path, encode("csv", {"y": Y, "pred": SAID, name: SURE}), **options)
    assert found.kind == "confidences"
    assert_array_equal(found.labels, Y == SAID)
    for threshold in (0.5, 0.1):
        found = load(
            tmp_path, encode("csv", {"y": Y, "pred": threshold < P, name: P}), kind="probs"
        )
        assert found.kind == "probs"
        assert_array_equal(found.labels, Y)


SEVERAL = (PROBS > 0.2) * 1
ASKED = {
    "'score' could be either logits or percentages": {"score": 100 * P, "label": Y},
    "'score' could be either logits or logarithms": {"score": np.log(P), "label": Y},
    "'confidence' may be the predicted class's": {"confidence": SURE, "label": Y},
    "'prob' is never below a half": {"decision": SAID, "prob": SURE, "label": Y},
    "missing or NaN prediction": {"ids": RANKS[:, :2], "y": LABELS}
    | {"probs": [*FALLING[:-1, :2], [None, 0.1]]},
    "give `multilabel`": {"logits": LOGITS, "labels": RANKS[:, :2]},
    "'pred' disagrees": {"probs": PROBS[:, ::-1], "pred": TOP, "label": LABELS},
    "'y_pred' disagrees": {"prob": 1 - P, "y_pred": SAID, "label": Y},
    "in 'labels', row": {"logits": LOGITS, "labels": SEVERAL},
    "one true class, give `votes`": {"logits": LOGITS} | per_class("y_", SEVERAL * 0.9),
    "several labels": {"logits": LOGITS, "labels": [np.flatnonzero(x).tolist() for x in SEVERAL]},
    "several labels, 'bus|van'": per_class("p_", PROBS, NAMES) | {"label": ["bus|van"] * N},
    "negative or infinite 'weight'": {"probs": PROBS, "y": LABELS, "weight": LOGITS[:, 0]},
    "choose with `weight_column`": {"probs": PROBS, "y": LABELS, "weight": P, "wt": SURE},
    "its ranked classes names": {"labels": RANKED, "scores": FALLING, "truth": LABELS},
    "logit alone": {"ids": RANKS[:, :2], "logits": -np.sort(-LOGITS)[:, :2], "y": LABELS},
}


@pytest.mark.parametrize("message", ASKED)
def test_what_the_file_cannot_settle_is_asked(message, tmp_path):
    for suffix in TABLES:
        with pytest.raises(ValueError, match=re.escape(message)):
            load(tmp_path, encode(suffix, ASKED[message]))


def test_the_answers_to_those_questions(tmp_path):
    for columns, options in [({"labels": SEVERAL}, {"votes": True}), ({"votes": SEVERAL}, {})]:
        found = load(tmp_path, encode("csv", {"logits": LOGITS} | columns), **options)
        assert_allclose(found.labels, SEVERAL / SEVERAL.sum(1, keepdims=True))
    stale = encode("csv", {"probs": PROBS, "pred": 3 - TOP, "label": LABELS})
    assert_allclose(load(tmp_path, stale, predicted_column="none").scores, PROBS)
    mixed = {"label": np.take(["NEG", "POS"], SAID), "prob": SURE, "gold": Y}
    found = load(tmp_path, encode("csv", mixed), predicted_column="label", classes=["NEG", "POS"])
    assert_array_equal(found.labels, Y == SAID)
    high = load(tmp_path, encode("csv", {"prob": SURE, "label": Y}), predicted_column="none")
    assert_array_equal(high.scores[:, 1], SURE)
    odd = encode("csv", {"$R-kind": GUESS, "$RC-kind": FALLING[:, 0], "label": TRUTH})
    found = load(tmp_path, odd, predicted_column="$R-kind", score_columns=["$RC-kind"])
    assert_array_equal(found.labels, TOP == LABELS)


LOGITS_ASKED = {"kind": "logits"}


@pytest.mark.parametrize(
    ("columns", "message", "answer"),
    [
        (
            {"prob": np.tile(1 - P, 3), "label": np.tile(Y, 3)},
            "another order",
            {"trust_order": True},
        ),
        ({"score": np.log(P / 2), "label": Y * (P > 0.9)}, "logarithms", LOGITS_ASKED),
        ({"prob": SURE, "label": SURE > 0.6}, "never below a half", {"predicted_column": "none"}),
        ({"logits": PROBS, "label": LABELS}, "sum to 1 in every row", LOGITS_ASKED),
        ({"logits": PROBS[:1], "label": LABELS[:1]}, "sum to 1 in every row", LOGITS_ASKED),
        ({"log_probs": PROBS, "label": LABELS}, "sum to 1 in every row", {"kind": "probs"}),
        ({"logits": 100 * PROBS, "label": LABELS}, "sum to 100", {"kind": "percent"}),
        ({"logit": P, "label": Y}, "all lie from 0 to 1", LOGITS_ASKED),
        ({"logits": 1 / (1 + np.exp(-LOGITS)), "y": LABELS}, "all lie from 0 to 1", LOGITS_ASKED),
        ({"probs": FALLING, "label": LABELS}, "by rank", {"trust_order": True}),
    ],
)
def test_an_unlikely_reading_is_refused_until_it_is_asked_for(columns, message, answer, tmp_path):
    content = encode("csv", columns)
    with pytest.raises(ValueError, match=f"{message}.*`{next(iter(answer))}"):
        load(tmp_path, content)
    assert load(tmp_path, content, **answer).source.kept.all()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
def test_weights(suffix, tmp_path):
    plain = per_class("", LOGITS) | {"label": LABELS}
    for name in ("weight", "sample_weight", "SampleWeight", ".case_weights"):
        found = load(tmp_path, encode(suffix, plain | {name: P}))
        assert_array_equal(found.weights, P)
        assert f"weighted by {name!r}" in found.source.reading
    assert load(tmp_path, encode(suffix, plain | {"weight": -P}), no_weights=True).weights is None
    found = load(tmp_path, encode(suffix, {"probs": PROBS, "y": LABELS, "birth_weight": P}))
    assert found.weights is None and "not weighted by 'birth_weight'" in found.source.reading
    found = load(tmp_path, encode(suffix, plain | {"exposure": P * Y}), weight_column="exposure")
    assert_array_equal(found.weights, P[Y > 0])
    assert_array_equal(found.scores, LOGITS[Y > 0])
    assert found.source.dropped_ignored == N - Y.sum()


SHUFFLE = RANDOM.permutation(N)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"PassengerId": np.arange(N)},) * 2,
        ({"filename": IDS}, {"FileName": IDS}),
        ({"image_id": IDS}, {"id": IDS}),
        ({"sku": IDS, "split": ["test"] * N},) * 2,
        ({"doc_id": np.arange(N) // 6, "token_idx": np.arange(N) % 6},) * 2,
    ],
)
def test_labels_are_joined_on_ids(suffix, ours, theirs, tmp_path):
    columns = {name: np.take(x, SHUFFLE) for name, x in (theirs | {"y": LABELS, "wt": P}).items()}
    labels = write(tmp_path / f"labels.{suffix}", columns)
    found = load(tmp_path, encode("csv", ours | {"probs": PROBS}), labels=str(labels))
    assert_array_equal(found.labels, LABELS)
    assert_array_equal(found.weights, P)


@pytest.mark.parametrize(
    ("scored", "labelled", "message"),
    [
        (range(N), range(N - 1, 0, -1), "'item0' has no label"),
        (range(1, N), SHUFFLE, "'item0' has no scores"),
        (range(N), [*SHUFFLE, 7], "'item7' is repeated"),
        ([7, *range(N)], SHUFFLE, "'item7' is repeated in the scores"),
    ],
)
def test_missing_and_repeated_ids_are_named(scored, labelled, message, tmp_path):
    labels = str(write(tmp_path / "y.csv", {"id": IDS[labelled], "y": LABELS[labelled]}))
    content = encode("csv", {"id": IDS[scored], "probs": PROBS[scored]})
    with pytest.raises(ValueError, match=rf"y\.csv: 'id' {message}"):
        load(tmp_path, content, labels=labels)
    if "has no" in message:
        found = load(tmp_path, content, labels=labels, drop_missing=True)
        assert_array_equal(found.labels, LABELS[1:])


def test_sequences_are_rows(tmp_path):
    logits, labels, mask = LOGITS.reshape(6, 10, 4), LABELS.reshape(6, 10), Y.reshape(6, 10)
    found = load(tmp_path, encode("npz", {"logits": logits, "labels": labels, "mask": mask > 0}))
    assert_array_equal(found.scores, LOGITS[Y > 0])
    np.save(tmp_path / "x.npy", logits)
    np.save(tmp_path / "y.npy", np.where(mask, labels, -100))
    found = read(tmp_path / "x.npy", labels=str(tmp_path / "y.npy"), ignore_label=["-100"])
    assert_array_equal(found.labels, LABELS[Y > 0])


@pytest.mark.parametrize(
    "show",
    [
        lambda x: str(list(x)),
        lambda x: np.array2string(x, precision=17, max_line_width=40),
        lambda x: f"tensor({x.tolist()}, device='cuda:0')",
        lambda x: f"array({x.tolist()}, dtype=float32)",
    ],
)
def test_lists_as_python_prints_them(show, tmp_path):
    found = load(tmp_path, encode("csv", {"logits": list(map(show, LOGITS)), "label": LABELS}))
    assert_allclose(found.scores, LOGITS, 1e-12)


@pytest.mark.parametrize("text", ['"open', 'a 7" screen', '"so" she said', '"', "#tag", "# tag"])
@pytest.mark.parametrize("mark", "\t,")
def test_no_text_cell_hides_a_row(text, mark, tmp_path):
    for position in range(3):
        for odd in ([0], [3, 4], [5, 290], [299]):
            rows = [["0.25", str(row % 2)] for row in range(300)]
            for index, row in enumerate(rows):
                row.insert(position, text if index in odd else "plain")
            header = ["prob", "label"]
            header.insert(position, "text")
            found = load(tmp_path, "\n".join(map(mark.join, [header, *rows])))
            assert_array_equal(found.labels, np.arange(300) % 2)


def test_quoted_text_may_span_lines(tmp_path):
    texts = ["a,b\nc,d,e", '"q"\n\n# no comment', "1,2\n3"] * 20
    for columns in ({"text": texts, "prob": P, "y": Y}, {"prob": P, "y": Y, "text": texts}):
        assert_array_equal(load(tmp_path, encode("csv", columns)).scores[:, 1], P)


def test_parquet_types(tmp_path):
    for text in (pa.string_view(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())):
        columns = {
            "at": pa.array(np.arange(N), pa.timestamp("ns", "UTC")),
            "label": pa.array(TRUTH.tolist(), text),
            "classes": pa.array(RANKED.tolist(), pa.large_list(text)),
            "probs": pa.array(FALLING.tolist(), pa.list_(pa.float32(), 4)),
        }
        pq.write_table(pa.table(columns), tmp_path / "x", row_group_size=7)
        assert_allclose((found := read(tmp_path / "x")).scores, PROBS, 1e-6)
        assert_array_equal(found.labels, LABELS)


@pytest.mark.parametrize(
    ("encoding", "names", "given"),
    [
        ("utf-8", ["Roë Térü", "敢笛梁别"], False),
        ("cp1252", ["niño", "crème €"], False),
        ("utf-16-le", ["猫", "é"], False),
        ("utf-32", ["猫", "é"], False),
        ("cp1251", ["кошка", "собака"], True),
        ("shift_jis", ["猫", "いぬ"], True),
    ],
)
def test_encodings(encoding, names, given, tmp_path):
    text = encode("csv", {"prob": P, "label": np.take(names, Y)}).decode()
    options = {"encoding": encoding} if given else {}
    assert_array_equal(load(tmp_path, text.encode(encoding), classes=names, **options).labels, Y)
    late = "prob,label\n" + "0.5,0\n" * 200_000 + f"0.5,{names[0]}\n"
    found = load(tmp_path, late.encode(encoding), ignore_label=names, **options)
    assert found.source.dropped_ignored == 1
    for wrong in ("ascii", "no-such"):
        with pytest.raises(ValueError, match=f"not {wrong} text; give `encoding`"):
            load(tmp_path, ("é\n" + text).encode(), encoding=wrong)


def test_load_predictions(tmp_path):
    (tmp_path / "x.csv").write_text("p0,p1,y,weight\n1,0,1,3\n0.5,0.5,0,1\n")
    found = tsmix.load_predictions(tmp_path / "x.csv")
    assert {key: x.tolist() for key, x in found.items()} == {
        "logits": [[0, -np.inf], [0, 0]],
        "labels": [1, 0],
        "weights": [3, 1],
        "classes": ["0", "1"],
    }
    (tmp_path / "x.csv").write_text("id,p_b,p_a\n7,1,0\n07,0.5,0.5\n7,0.5,0.5\n")
    found = tsmix.load_predictions(tmp_path / "x.csv", case_column="id")
    assert "labels" not in found and found["classes"].tolist() == ["b", "a"]
    assert found["ids"].tolist() == ["7", "07", "7"] and found["cases"].tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="top-label rows"):
        tsmix.load_predictions(write(tmp_path / "top.csv", TOP_LABEL["top 2"]))

"""Rows that hold several predictions, and questions with differing numbers of options."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import tsmix
from tests.support.files import encode, halving, load, per_class, read, write

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
TABLES = ["csv", "jsonl", "json", "parquet"]


def drawn(logits, axis=-1):
    return (logits + RANDOM.gumbel(size=logits.shape)).argmax(axis)


def columns_of(path):
    """By another reader than ours."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    text = path.read_text()
    if path.suffix == ".csv":
        rows = list(csv.DictReader(text.splitlines()))
        parse = lambda x: json.loads(x.replace("'", '"')) if x[:1] in "[-0123456789" else x  # noqa: E731
        rows = [{name: parse(x) if x else None for name, x in row.items()} for row in rows]
    else:
        rows = json.loads(text if path.suffix == ".json" else f"[{','.join(text.splitlines())}]")
    return {name: [row.get(name) for row in rows] for name in rows[0]}


def applied(calibrator, path, **options):
    out = path.with_stem("out")
    tsmix.rewrite_predictions(calibrator, path, out, **options)
    return dict(np.load(out)) if path.suffix == ".npz" else columns_of(out)


def with_sets(size):
    logits = RANDOM.normal(size=(200, size))
    return tsmix.fit_calibrator(2 * logits, drawn(logits), method="vector", coverage=0.8)


COUNTS = RANDOM.integers(2, 6, 120)
OFFERED = np.arange(5) < COUNTS[:, None]
OPTIONS = np.where(OFFERED, 2 * RANDOM.normal(size=OFFERED.shape), -np.inf)
ANSWERS = drawn(OPTIONS)


def as_lists(matrix):
    return [row[:count].tolist() for row, count in zip(matrix, COUNTS, strict=True)]


def as_blanks(prefix, matrix, offered=OFFERED, names="ABCDE"):
    return per_class(prefix, np.where(offered, matrix, None), names)


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize(
    "columns",
    [
        {"logits": as_lists(OPTIONS), "label": ANSWERS},
        {"loglikelihoods": as_lists(OPTIONS - 20), "gold": np.array(list("ABCDE"))[ANSWERS]},
        {"probs": as_lists(softmax(OPTIONS, 1)), "labels": as_lists(np.eye(5, dtype=int)[ANSWERS])},
        as_blanks("logit_", OPTIONS) | {"label": ANSWERS},
        as_blanks("p", softmax(OPTIONS, 1), names=range(5)) | {"label": ANSWERS},
        {"logits": as_lists(OPTIONS), "names": [list("ABCDE")[:x] for x in COUNTS], "y": ANSWERS},
    ],
)
def test_an_absent_option_has_probability_0(columns, suffix, tmp_path):
    found = load(tmp_path, encode(suffix, columns), drop_missing=True, clip=1e-20)
    assert_allclose(softmax(found.logits(float), 1), softmax(OPTIONS, 1), rtol=1e-6)
    assert_array_equal(found.offered, OFFERED)
    assert_array_equal(found.labels, ANSWERS)
    assert found.source.clipped == 0


def test_lost_scores_are_not_taken_for_absent_options(tmp_path):
    logits, names = RANDOM.normal(size=(300, 3)), ["bus", "car", "rail"]
    has_car = np.c_[[True] * 300, np.arange(300) % 2, [True] * 300] > 0
    columns = as_blanks("logit_", logits, has_car, names)
    labels = drawn(np.where(has_car, logits, -np.inf))
    assert_array_equal(load(tmp_path, encode("csv", columns | {"y": labels})).offered, has_car)
    for kept in (has_car, has_car[:, [0, 2, 1]], np.arange(900).reshape(300, 3) != 5):
        content = encode("csv", as_blanks("logit_", logits, kept, names) | {"y": drawn(logits)})
        with pytest.raises(ValueError, match=r"missing or NaN prediction; an option .* -inf"):
            load(tmp_path, content)
    columns["logit_bus"][1] = None  # a stray one, among true options
    assert load(
        tmp_path, encode("csv", columns | {"y": labels}), drop_missing=True
    ).offered.shape == (299, 3)
    wrong = np.r_[ANSWERS[:-1], 4], [*as_lists(OPTIONS)[:-1], [1.0, 2.0]]
    with pytest.raises(ValueError, match=r"row 120 .*\(1 of 120\)"):
        load(tmp_path, encode("jsonl", {"label": wrong[0], "logits": wrong[1]}))


@pytest.mark.parametrize("suffix", TABLES)
def test_apply_adds_no_option(suffix, tmp_path):
    columns = {"logits": as_lists(OPTIONS), "probs": as_lists(softmax(OPTIONS, 1))}
    found = applied(halving(5), write(tmp_path / f"in.{suffix}", columns))
    assert list(map(len, found["logits"])) == COUNTS.tolist()
    assert_allclose(np.hstack(found["logits"]), OPTIONS[OFFERED] / 2)
    assert_allclose(np.hstack(found["probs"]), softmax(OPTIONS / 2, 1)[OFFERED])
    found = applied(halving(5), write(tmp_path / f"in.{suffix}", as_blanks("logit_", OPTIONS)))
    assert found["logit_E"] == as_blanks("", OPTIONS / 2)["E"].tolist()


def test_a_file_may_have_fewer_options_than_the_calibrator(tmp_path):
    path = write(tmp_path / "in.csv", as_blanks("logit_", OPTIONS) | {"label": ANSWERS})
    calibrator = tsmix.fit_calibrator(read(path), method="overlap", coverage=0.9)
    three = np.c_[OPTIONS[COUNTS > 2, :3], np.full((sum(COUNTS > 2), 2), -np.inf)]
    expected = tsmix.apply_calibrator(calibrator, three)
    for columns in ({"logits": three[:, :3]}, per_class("logit_", three[:, :3], "ABC")):
        found = applied(calibrator, write(tmp_path / "in.jsonl", columns))
        assert set(np.hstack(found.pop("tsmix_set"))) == set("ABC")
        assert_allclose(np.column_stack(list(found.values())), expected[:, :3], atol=1e-5)


def samples(target, text=str, **more):
    lines = []
    for number, (scores, answer) in enumerate(zip(as_lists(OPTIONS - 20), ANSWERS, strict=True)):
        pairs = [[text(score), text(False)] for score in scores]
        requests = [{"arg_0": "Q", "arg_1": f" {4 - x}"} for x in range(len(scores))]
        record = {
            "doc_id": number,
            "doc": {"label": "x", "subject": "ab"[number % 2]},
            "target": target(answer),
            "arguments": {f"gen_args_{x}": request for x, request in enumerate(requests)},
            "resps": [[pair] for pair in pairs],
            "filtered_resps": pairs * (1 + bool(more)),
            "acc": float(np.argmax(scores) == answer),
        }
        lines.append(json.dumps(record | more))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "content",
    [
        samples(str),
        samples(int, lambda x: x),
        samples("ABCDE".__getitem__),
        samples(lambda answer: str(4 - answer)),  # the option's text, which is a number too
        samples(str, acc_mutual_info=0),
    ],
    ids=["number", "old", "letter", "text", "mutual"],
)
def test_the_harness_needs_no_flag(content, tmp_path):
    found = load(tmp_path, content, by="doc.subject")
    assert_allclose(found.scores, OPTIONS - 20)
    assert_array_equal(found.labels, ANSWERS)


def test_other_samples_of_the_harness(tmp_path):
    with pytest.raises(ValueError, match="bears out its acc"):
        load(tmp_path, samples(lambda _: "0"))
    with pytest.raises(ValueError, match="multiple_choice"):
        load(tmp_path, '{"target": "4", "filtered_resps": ["4"]}')
    two = (
        '{"target": "it fell.", "filtered_resps": [["-3", "False"], ["-1", "False"]], "acc": %d}\n'
    )
    assert load(tmp_path, two % 1 + two % 0).labels.tolist() == [1, 0]
    (path := tmp_path / "in.jsonl").write_text(samples(str))
    old, new = columns_of(path), applied(halving(5), path)
    pairs = np.vstack(new.pop("filtered_resps"))
    assert_allclose(pairs[:, 0].astype(float), (OPTIONS[OFFERED] - 20) / 2)
    assert set(pairs[:, 1]) == {"False"} and new.items() <= old.items()


LENGTHS = RANDOM.integers(1, 9, 12)
TOKENS = 2 * RANDOM.normal(size=(LENGTHS.sum(), 3))
TAGS = drawn(TOKENS)


def in_sentences(values):
    return [part.tolist() for part in np.split(values, LENGTHS.cumsum()[:-1])]


@pytest.mark.parametrize("suffix", TABLES)
def test_each_token_is_a_row_and_apply_writes_sentences(suffix, tmp_path):
    tags = np.where(np.arange(len(TAGS)) % 7, TAGS, -100)
    columns = {"id": range(12), "lang": ["en", "fr"] * 6, "words": [["a", "b"]] * 12}
    columns |= {"logits": in_sentences(TOKENS), "ner_tags": in_sentences(tags)}
    columns |= {"pred": in_sentences(TOKENS.argmax(1))}
    path = write(tmp_path / f"in.{suffix}", columns)
    found, owners = read(path, ignore_label=-100, by="lang"), np.arange(12).repeat(LENGTHS)
    assert_allclose(found.scores, TOKENS[tags >= 0])
    assert_array_equal(found.labels, TAGS[tags >= 0])
    assert_array_equal(found.cases, np.unique(owners[tags >= 0], return_inverse=True)[1])
    assert_array_equal(found.groups, owners[tags >= 0] % 2)
    with pytest.raises(ValueError, match=r"row 1 \(.*\), entry 1 has the label '-100'"):
        read(path)

    calibrator = with_sets(3)
    new, expected = applied(calibrator, path), tsmix.apply_calibrator(calibrator, TOKENS)
    assert list(map(len, new["logits"])) == LENGTHS.tolist()
    assert_allclose(np.vstack(new["logits"]), expected, atol=1e-5)
    assert new["pred"] == in_sentences(expected.argmax(1)) and new["words"] == columns["words"]
    sets = tsmix.decide(calibrator, TOKENS).sets
    names = np.fromiter((list(map(str, np.flatnonzero(x))) for x in sets), object)
    assert new["tsmix_set"] == in_sentences(names)


def test_other_spellings_of_sentences(tmp_path):
    printed = [str(np.array(x)) for x in in_sentences(TOKENS)]
    found = load(tmp_path, encode("csv", {"logits": printed, "labels": in_sentences(TAGS)}))
    assert_allclose(found.scores, TOKENS, atol=1e-7)
    probs, events = expit(TOKENS[:, 0]), 1 * (TAGS == 0)
    found = load(
        tmp_path, encode("jsonl", {"probs": in_sentences(probs), "labels": in_sentences(events)})
    )
    assert_allclose(found.scores[:, 1], probs)
    truth = {"id": range(11, -1, -1), "labels": in_sentences(TAGS)[::-1]}
    content = encode("jsonl", {"id": range(12), "logits": in_sentences(TOKENS)})
    found = load(tmp_path, content, labels=str(write(tmp_path / "y.jsonl", truth)))
    assert_array_equal(found.labels, TAGS)
    for labels, message in [([[0] * 9] * 12, "has 9 labels for"), ([0] * 12, "member_axis=1")]:
        with pytest.raises(ValueError, match=message):
            load(tmp_path, encode("jsonl", {"logits": in_sentences(TOKENS), "labels": labels}))


IMAGES = 2 * RANDOM.normal(size=(4, 3, 6, 6))
PIXELS, MASKS = np.moveaxis(IMAGES, 1, -1).reshape(-1, 3), drawn(IMAGES, 1)
ONE_HOT = np.moveaxis(np.eye(3)[MASKS], -1, 1)


@pytest.mark.parametrize(
    "arrays",
    [
        {"logits": IMAGES, "labels": MASKS},
        {"logits": IMAGES, "masks": MASKS[:, None].astype(np.uint8)},
        {"logits": IMAGES, "labels": ONE_HOT},
        {"logits": IMAGES.reshape(4, 3, 36), "labels": MASKS.reshape(4, 36)},
        {"logits": IMAGES.reshape(4, 3, 2, 9, 2), "labels": MASKS.reshape(4, 2, 9, 2)},
        {"logits": np.moveaxis(IMAGES, 1, -1), "labels": np.eye(3)[MASKS]},
    ],
)
def test_each_pixel_is_a_row_and_each_image_a_case(arrays, tmp_path):
    found = load(tmp_path, encode("npz", arrays | {"site": list("abab")}), by="site")
    assert_array_equal(found.scores, PIXELS)
    assert_array_equal(found.labels, MASKS.ravel())
    assert_array_equal(found.cases, np.arange(4).repeat(36))
    assert_array_equal(found.groups, found.cases % 2)


def test_axes_that_are_in_doubt_need_their_flag(tmp_path):
    square = {"logits": IMAGES[..., :3, :3], "labels": MASKS[..., :3, :3]}
    for arrays, axis in [(square, 1), ({"logits": IMAGES[0], "labels": MASKS[0]}, 0)]:
        with pytest.raises(ValueError, match="`class_axis`"):
            load(tmp_path, encode("npz", arrays))
        found = load(tmp_path, encode("npz", arrays), class_axis=axis)
        assert_array_equal(found.scores, np.moveaxis(arrays["logits"], axis, -1).reshape(-1, 3))
    with pytest.raises(ValueError, match="`class_axis` is 4"):
        load(tmp_path, encode("npz", square), class_axis=4)
    with pytest.raises(ValueError, match="`member_axis`"):
        load(tmp_path, encode("npz", {"logits": IMAGES[:, 0, :, :3], "labels": [0, 1, 2]}))
    single = load(
        tmp_path, encode("npz", {"logits": PIXELS[:, None], "labels": MASKS.reshape(-1, 1)})
    )
    assert_array_equal(single.scores, PIXELS)
    tokens = 3 * RANDOM.normal(size=(50, 3, 3))
    found = load(tmp_path, encode("npz", {"logits": tokens, "labels": drawn(tokens)}))
    assert_array_equal(found.scores, tokens.reshape(-1, 3))


def test_apply_keeps_the_shape_of_images(tmp_path):
    calibrator = with_sets(3)
    expected = tsmix.apply_calibrator(calibrator, PIXELS), tsmix.decide(calibrator, PIXELS).sets
    for more in ({}, {"labels": np.where(MASKS, MASKS, 255)}, {"mask": MASKS > 0}):
        found = applied(calibrator, write(tmp_path / "in.npz", {"logits": IMAGES} | more))
        for name, rows in zip(("logits", "tsmix_set"), expected, strict=True):
            assert_allclose(found[name], np.moveaxis(rows.reshape(4, 6, 6, 3), -1, 1), atol=1e-5)
    path = write(tmp_path / "in.npz", {"logits": IMAGES[:, 0]})
    with pytest.raises(ValueError, match="`class_axis`"):
        applied(halving(), path)
    assert_allclose(applied(halving(), path, class_axis="none")["logits"], IMAGES[:, 0] / 2)
    assert_allclose(applied(halving(positive_class=1), path)["logits"], IMAGES[:, 0] / 2)


MEMBERS = RANDOM.normal(size=(5, 40, 3)) + 2 * RANDOM.normal(size=(40, 3))
BY_ROW, TRUE = MEMBERS.swapaxes(0, 1), drawn(MEMBERS[0])


@pytest.mark.parametrize(
    ("suffix", "columns", "axis"),
    [
        ("npz", {"logits": MEMBERS}, None),
        ("npz", {"probs": softmax(MEMBERS, 2), "label": np.eye(3)[TRUE]}, None),
        ("npz", {"logits": BY_ROW}, 1),
        ("jsonl", {"logits": BY_ROW}, 1),
        ("parquet", {"probs": softmax(BY_ROW, 2)}, 1),
    ],
)
def test_an_ensemble_is_its_members_and_their_mean(suffix, columns, axis, tmp_path):
    path = write(tmp_path / f"in.{suffix}", {"label": TRUE} | columns)
    found, mean = read(path, member_axis=axis), softmax(MEMBERS, 2).mean(0)
    assert_allclose(softmax(found.logits(float), 1), mean)
    members = found.members if found.kind == "probs" else softmax(found.members, 2)
    assert_allclose(members, softmax(BY_ROW, 2))
    assert found.cases is None and found.labels.tolist() == TRUE.tolist()
    if axis:
        with pytest.raises(ValueError, match="member_axis"):
            read(path)
    applied(halving(3), path, member_axis=axis)
    after = read(path.with_stem("out"), member_axis=axis)
    assert_allclose(softmax(after.logits(float), 1), softmax(np.log(mean) / 2, 1))


def test_ensembles_of_images_and_of_lone_scores(tmp_path):
    found = load(tmp_path, encode("npz", {"logits": [IMAGES, 3 * IMAGES], "labels": MASKS}))
    assert_allclose(np.exp(found.scores), (softmax(PIXELS, 1) + softmax(3 * PIXELS, 1)) / 2)
    probs = expit(MEMBERS[..., 0])
    probs[2, 7] = np.nan
    content = encode("npz", {"probs": probs, "label": TRUE == 0})
    found = load(tmp_path, content, member_axis=0, drop_missing=True)
    assert_allclose(found.scores[:, 1], np.delete(probs.mean(0), 7))


@pytest.mark.parametrize(
    ("score", "outcome"),
    [("prob{}", "prob{}_outcome"), ("p_{}", "{}_won"), ("{}_prob", "actual_{}")],
)
def test_outcomes_are_paired_with_their_probabilities(score, outcome, tmp_path):
    probs, names = softmax(MEMBERS[0], 1), ["1", "tie", "2"]
    columns = {score.format(name): x for name, x in zip(names, probs.T, strict=True)}
    flags = {"score_columns": list(columns), "label_columns": [outcome.format("*")]}
    columns |= {outcome.format(names[x]): 1 * (x == TRUE) for x in (2, 0, 1)}
    for options in ({}, flags):
        found = load(tmp_path, encode("csv", columns), **options)
        assert_allclose(found.scores[range(40), found.labels], probs[range(40), TRUE])


def test_a_folder_of_parts(tmp_path):
    folder = tmp_path / "scores.parquet"
    for part, site in enumerate(["a%20b", "c"]):
        (folder / f"site={site}").mkdir(parents=True)
        rows = slice(20 * part, 20 * part + 20)
        table = pa.table({"logits": MEMBERS[0, rows].tolist(), "label": TRUE[rows].astype(str)})
        pq.write_table(table, folder / f"site={site}" / "part-0.snappy.parquet")
    pq.write_table(table[:0], folder / "site=c" / "part-1.snappy.parquet")
    (folder / "_SUCCESS").touch(), (folder / "site=c" / ".part-0.crc").write_text("crc")
    found = read(folder, by="site")
    assert_allclose(found.scores, MEMBERS[0])
    assert found.group_names == ("a b", "c") and found.labels.tolist() == TRUE.tolist()
    assert_allclose(applied(halving(3), folder)["logits"], MEMBERS[0] / 2)
    with pytest.raises(ValueError, match="part of the input"):
        tsmix.rewrite_predictions(halving(3), folder, folder / "out.parquet")
    pq.write_table(table.drop_columns("label"), folder / "site=c" / "part-2.parquet")
    with pytest.raises(ValueError, match="different columns"):
        read(folder)
    (folder / "notes.csv").write_text("a,b")
    with pytest.raises(ValueError, match=r"notes\.csv: .* all its parts are Parquet"):
        read(folder)


@pytest.mark.parametrize("text", ['a "b", c', '5"', '"', 'C:\\ "x"\\', 'a"\nb', 'a ", b'])
@pytest.mark.parametrize("row", [0, 290])
def test_quotes_as_spark_escapes_them(text, row, tmp_path):
    texts, logits = ["plain"] * 300, np.linspace(-3, 3, 300)
    texts[row] = text
    escaped = [x.replace("\\", "\\\\").replace('"', '\\"') for x in texts]
    lines = [f'"{x}",{z},{int(z > 0)}\n' for x, z in zip(escaped, logits, strict=True)]
    (path := tmp_path / "in.csv").write_text("text,logit,label\n" + "".join(lines))
    found = read(path, by="text")
    assert_allclose(found.scores[:, 1], logits)
    assert set(found.group_names) == set(texts)
    tsmix.rewrite_predictions(halving(), path, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        _, *rows = csv.reader(file, escapechar="\\", doublequote=False)
    assert [x[0] for x in rows] == texts
    assert_allclose([float(x[1]) for x in rows], logits / 2)


def test_a_backslash_may_end_an_ordinary_cell(tmp_path):
    found = load(tmp_path, 'dir,logit,label\n"C:\\a\\",1.5,1\n"a ""b""",-1.5,0\n', by="dir")
    assert found.group_names == ("C:\\a\\", 'a "b"')


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "frame",
    [
        {"logit": {"0": 1.5, "1": -1}, "label": {"0": 1, "1": 0}},
        {"columns": ["logit", "label"], "index": [0], "data": [[1.5, 1]]},
    ],
)
def test_other_orients_of_pandas_are_named(frame, indent, tmp_path):
    with pytest.raises(ValueError, match='orient="records"'):
        load(tmp_path, json.dumps(frame, indent=indent))

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special

import tsmix
from tests.support.inputs import NAMES, draw, nll

FIT, NEW = draw(1, 3000), draw(2, 10_000)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "inputs-format-3.json"


def beside(rows, count=None, groups="groups"):
    return {"features": rows["features"][:count], "groups": rows[groups][:count]}


def fit_all(groups="groups", **options):
    inputs = beside(FIT, groups=groups) | options
    return tsmix.fit_calibrator(FIT["members"], FIT["labels"], member_axis=0, **inputs)


def fresh_nll(logits=lambda rows: rows["members"][0], count=None, axis=None, **names):
    fit, new = ({key: take(rows) for key, take in names.items()} for rows in (FIT, NEW))
    fit = {key: x[:count] for key, x in fit.items()}
    calibrator = tsmix.fit_calibrator(
        logits(FIT)[..., :count, :], FIT["labels"][:count], member_axis=axis, **fit
    )
    return nll(tsmix.apply_calibrator(calibrator, logits(NEW), **new), NEW["labels"])


@pytest.fixture(scope="module")
def fitted():
    return fit_all(classes=NAMES, coverage=0.9)


def test_with_every_input_it_is_nearly_the_truth():
    calibrated = tsmix.apply_calibrator(fit_all(), NEW["members"], **beside(NEW))
    best = nll(NEW["truth"], NEW["labels"])
    assert best < nll(calibrated, NEW["labels"]) < best + 0.015 < fresh_nll() - 0.2


def test_members_beat_the_best_one_and_both_averages():
    def mean_probs(rows):
        return np.log(special.softmax(rows["members"], axis=2).mean(0))

    others = fresh_nll(), fresh_nll(mean_probs), fresh_nll(lambda x: x["members"].mean(0))
    assert fresh_nll(lambda rows: rows["members"], axis=0) < min(others) - 0.01


@pytest.mark.parametrize("count", [300, 3000])
@pytest.mark.parametrize("width", [5, 800])
def test_useless_features_cost_next_to_nothing(count, width):
    def noise(rows):
        size = len(rows["labels"])
        return np.random.default_rng(size).normal(size=(size, width))

    assert fresh_nll(count=count, features=noise) < fresh_nll(count=count) + 0.003


@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize("difference", [0, 1])
def test_groups_do_as_well_as_one_for_all_and_one_for_each(size, difference):
    random = np.random.default_rng(size)
    biases, scales = difference * random.normal(size=(2, 10, 4))

    def sites(size):
        groups, truth = np.arange(10).repeat(size), 2 * random.normal(size=(10 * size, 4))
        logits = (truth - biases[groups]) * np.exp(scales[groups, :1] / 2)
        return logits, np.argmax(truth + random.gumbel(size=truth.shape), axis=1), groups

    (logits, labels, groups), (new, truth, places) = sites(size), sites(1000)
    one = tsmix.apply_calibrator(tsmix.fit_calibrator(logits, labels), new)
    each = [
        tsmix.apply_calibrator(
            tsmix.fit_calibrator(logits[groups == x], labels[groups == x], method="vector"),
            new[places == x],
        )
        for x in range(10)
    ]
    calibrator = tsmix.fit_calibrator(logits, labels, groups=groups)
    ours = nll(tsmix.apply_calibrator(calibrator, new, groups=places), truth)
    assert ours < min(nll(one, truth), nll(np.vstack(each), truth)) + 0.003
    unseen = tsmix.apply_calibrator(calibrator, new, groups=places + 10)
    assert nll(unseen, truth) < nll(one, truth) + 0.003 + 0.1 * difference


def test_features_that_name_a_case_do_not_leak_its_label():
    random = np.random.default_rng(0)
    cases, rows = np.arange(200).repeat(5), slice(200)
    features = random.normal(size=(200, 300))[cases] + 0.01 * random.normal(size=(1000, 300))
    given = FIT["members"][0, rows][cases], FIT["labels"][rows][cases]
    calibrator = tsmix.fit_calibrator(*given, features=features, cases=cases)
    new = tsmix.apply_calibrator(
        calibrator, NEW["members"][0], features=random.normal(size=(10_000, 300))
    )
    assert nll(new, NEW["labels"]) < fresh_nll(count=200) + 0.01


def test_an_absent_option_gets_no_mass():
    offered = np.ones((3000, 3), bool)
    offered[:, 2] = (FIT["labels"] == 2) | (np.arange(3000) % 2 == 0)
    rows = tsmix.Predictions(np.where(offered, FIT["members"][0], -np.inf), offered=offered)
    calibrator = tsmix.fit_calibrator(rows, FIT["labels"], **beside(FIT))
    calibrated = tsmix.apply_calibrator(calibrator, rows, **beside(FIT))
    assert (np.isfinite(calibrated.scores) == offered).all()


def test_the_file_gives_the_same_and_does_not_grow_with_the_rows(fitted, tmp_path):
    tsmix.save_calibrator(tmp_path / "c.json", fitted)
    loaded = tsmix.load_calibrator(tmp_path / "c.json")
    assert loaded.inputs == tsmix.Inputs(6, ("=west", "north", "south"), 2)
    before, after = (tsmix.decide(x, NEW["members"], **beside(NEW)) for x in (fitted, loaded))
    assert (before.sets == after.sets).all()
    assert after.sets[np.arange(10_000), NEW["labels"]].mean() == approx(0.9, abs=0.02)
    assert sum(x.size for name, x in loaded.params.items() if name.startswith("terms.")) < 80


def test_a_stored_calibrator_with_inputs_still_opens():
    expected = json.loads(FIXTURE.with_name("inputs-format-3-expected.json").read_text())
    calibrator = tsmix.load_calibrator(FIXTURE)
    found = tsmix.apply_calibrator(calibrator, expected["logits"], **expected["inputs"])
    assert_allclose(special.softmax(found, axis=1), expected["probs"], atol=1e-5)
    assert "spline" in calibrator.blend and calibrator.summary is not None


def test_it_works_under_jit_and_vmap():
    calibrator, inputs = fit_all("site"), beside(NEW, 50, "site")
    expected = tsmix.apply_calibrator(calibrator, NEW["members"][:, :50], **inputs)

    def apply(calibrator, logits, features, groups):
        return tsmix.apply_calibrator(calibrator, logits, features=features, groups=groups)

    for function in (jax.jit(apply), jax.vmap(apply, (None, 1, 0, 0))):
        found = function(calibrator, NEW["members"][:, :50], *inputs.values())
        assert_allclose(found, expected, atol=1e-4)


def test_columns_are_matched_by_name(fitted):
    expected = tsmix.apply_calibrator(fitted, NEW["members"], **beside(NEW))
    found = tsmix.apply_calibrator(
        fitted, NEW["members"][..., [2, 0, 1]], classes=["eel", "cat", "dog"], **beside(NEW)
    )
    assert_allclose(found, expected[:, [2, 0, 1]], atol=1e-5)


def test_pytorch_and_onnx_give_the_same(fitted, tmp_path):
    torch, onnxruntime = map(pytest.importorskip, ("torch", "onnxruntime"))
    tsmix.save_calibrator(tmp_path / "c.json", fitted)
    logits, inputs = NEW["members"][:, :200], beside(NEW, 200)
    inputs["groups"] = np.where(np.arange(200) < 5, "new", inputs["groups"])
    expected = tsmix.apply_calibrator(fitted, logits, **inputs)
    sets = tsmix.decide(fitted, logits, **inputs).sets

    tensors = {"features": torch.tensor(inputs["features"]), "groups": list(inputs["groups"])}
    for served in (tsmix.serve.load, tsmix.serve.torch_module):
        function = served(tmp_path / "c.json")
        assert_allclose(function(torch.tensor(logits), **tensors), expected, atol=1e-4)
        assert (function.decide(torch.tensor(logits), **tensors).sets.numpy() == sets).all()

    tsmix.serve.export_onnx(fitted, tmp_path / "c.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "c.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["groups"])
    places = np.array([names.index(x) if x in names else -1 for x in inputs["groups"]])
    feed = {"logits": logits, "features": inputs["features"], "groups": places}
    found, found_sets = session.run(["calibrated_logits", "sets"], feed)
    assert_allclose(found, expected, atol=1e-4)
    assert (found_sets == sets).all()


def test_pytorch_takes_groups_in_every_form():
    torch = pytest.importorskip("torch")
    calibrator, inputs = fit_all("site"), beside(NEW, 50, "site")
    layer, logits = tsmix.serve.torch_module(calibrator), NEW["members"][:, :50]
    expected = tsmix.apply_calibrator(calibrator, logits, **inputs)
    logits, tensors = torch.tensor(logits), {name: torch.tensor(x) for name, x in inputs.items()}
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    exported = torch.export.export(layer, (logits,), tensors, strict=True).module()
    for function in (layer, compiled, exported):
        assert_allclose(function(logits, **tensors), expected, atol=1e-4)
    first = {name: x[0] for name, x in inputs.items()}  # its group is a scalar of NumPy's
    assert_allclose(layer(logits[:, 0], **first), expected[0], atol=1e-4)
    column = pytest.importorskip("pandas").Series(inputs["groups"])
    assert_allclose(layer(logits, **inputs | {"groups": column}), expected, atol=1e-4)


def test_a_bad_feature_makes_only_its_own_row_nan(fitted):
    inputs = beside(NEW, 3)
    inputs["features"] = inputs["features"] * [[1], [np.nan], [1]]
    found = tsmix.apply_calibrator(fitted, NEW["members"][:, :3], **inputs)
    assert np.isnan(found).all(1).tolist() == [False, True, False]


def test_monitor_and_adapt_take_the_inputs():
    calibrator, kept = fit_all(), (NEW["labels"] == 0) | (np.arange(10_000) % 4 == 0)
    logits, inputs = NEW["members"][:, kept], {key: x[kept] for key, x in beside(NEW).items()}
    rates = tsmix.monitor(calibrator, logits, **inputs)["rates"]
    assert rates["0"] == approx(np.mean(NEW["labels"][kept] == 0), abs=0.03)
    adapted = tsmix.adapt(calibrator, logits, **inputs)
    probs = special.softmax(tsmix.apply_calibrator(adapted, logits, **inputs), axis=1)
    assert probs[:, 0].mean() == approx(np.mean(NEW["labels"][kept] == 0), abs=0.03)


def test_diagnose_says_what_each_input_gains():
    noise = np.random.default_rng(5).normal(size=(3000, 4))
    found = tsmix.diagnose(
        FIT["members"], FIT["labels"], member_axis=0, features=noise, groups=FIT["groups"]
    )
    assert found.inputs["groups"].low > 0.02 and found.inputs["members"].low > 0.02
    assert found.inputs["features"].low < 0.001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": None}, "fitted with `features`"),
        ({"groups": None}, "fitted with `groups`"),
        ({"features": NEW["features"][:, :5]}, r"shape \(10000, 6\)"),
        ({"groups": NEW["groups"][:9]}, r"shape \(10000,\)"),
        ({"logits": NEW["members"][0]}, "fitted to 2 members"),
    ],
)
def test_applying_without_an_input_is_refused(fitted, change, message):
    with pytest.raises(ValueError, match=message):
        tsmix.apply_calibrator(fitted, **{"logits": NEW["members"], **beside(NEW), **change})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": FIT["features"][:9]}, "must have the shape"),
        ({"features": FIT["features"] * np.nan}, "NaN or infinity in row 0"),
        ({"features": np.zeros((3000, 9000), np.float16)}, "the limit"),
        ({"features": FIT["features"], "weights": np.ones(3000), "counts": True}, "counts"),
        ({"member_axis": 1}, "before the classes"),
        (
            {"groups": FIT["site"], "labels": np.eye(3)[FIT["labels"]], "multilabel": True},
            "one label",
        ),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tsmix.fit_calibrator(FIT["members"][0], **{"labels": FIT["labels"]} | options)

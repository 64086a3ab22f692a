import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import formulas, reference
from tsmix import serve


def test_the_documented_formulas_give_our_numbers(case):
    by_hand = formulas.calibrate(case.document, case.logits[:-3])
    assert_allclose(reference.softmax(case.expected[:-3]), reference.softmax(by_hand), atol=1e-5)
    wide = serve.load(case.path)(np.float64(case.logits[:-3]))
    assert wide.dtype == np.float64
    # Format 1's knots are probabilities, which are rounded again as they become log-odds.
    atol = 5e-6 if case.path.stem == "1-isotonic" else 1e-6
    assert_allclose(wide, by_hand, rtol=1e-6, atol=atol)


def test_numpy(case):
    calibrate, before = serve.load(case.path), case.logits.copy()
    with np.errstate(all="raise"):
        found = calibrate(case.logits)
    assert type(found) is np.ndarray and found.dtype == np.float32
    case.check(found)
    assert np.isnan(found[-3:]).all() and not np.isnan(found[:-3]).any()
    assert_array_equal(case.logits, before)
    case.check(calibrate(case.logits[50]), 50)
    assert_array_equal(calibrate(case.logits.reshape(10, 20, -1)), found.reshape(10, 20, -1))
    assert calibrate(case.logits[:0]).shape == case.logits[:0].shape


def test_jax(case):
    found = serve.load(case.path)(jax.device_put(case.logits))
    assert isinstance(found, jax.Array)
    case.check(found)


def test_under_jit(folder):
    calibrate, (logits, _) = serve.load(folder / "2-overlap.json"), reference.predictions(0)
    assert_allclose(jax.jit(calibrate)(logits), calibrate(logits), atol=1e-5)


def test_a_library_that_has_only_the_standard(case):
    xp = pytest.importorskip("array_api_strict")
    with np.errstate(all="ignore"):
        found = serve.load(case.path)(xp.asarray(case.logits))
    assert found.dtype == xp.float32
    case.check(np.from_dlpack(found))


def test_many_rows_go_in_blocks(folder):
    calibrate, (logits, _) = serve.load(folder / "2-overlap.json"), reference.predictions(0)
    assert_allclose(calibrate(np.tile(logits, (1400, 1)))[-200:], calibrate(logits), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16, np.int64])
def test_narrow_logits_are_widened(folder, dtype):
    calibrate, logits = serve.load(folder / "2-curve.json"), np.array([[9, 0, -3, 2]], dtype)
    assert calibrate(logits).dtype == np.float32
    assert_array_equal(calibrate(logits), calibrate(np.float32(logits)))


def test_logits_of_another_shape_or_kind_are_refused(folder, array):
    calibrate = serve.load(folder / "2-curve.json")
    with pytest.raises(ValueError, match=r"3 classes, .* fitted to 4"):
        calibrate(array(np.zeros((4, 3))))
    with pytest.raises(ValueError, match=r"K >= 2, \w+ \(4, 1\)"):
        serve.load(folder / "2-any-classes.json")(array(np.zeros((4, 1))))
    with pytest.raises(TypeError, match="real numbers"):
        calibrate(array(np.zeros((1, 4), np.complex64)))


@pytest.fixture(params=["numpy", "jax.numpy", "torch", "array_api_strict"])
def array(request):
    return pytest.importorskip(request.param).asarray


def test_columns_are_matched_by_name(folder, array):
    calibrate, (logits, _) = serve.load(folder / "named.json"), reference.predictions(0)
    order = [2, 0, 3, 1]
    with np.errstate(all="ignore"):
        found = calibrate(array(logits[:, order]), classes=list("cadb"))
    assert_allclose(np.from_dlpack(found), calibrate(logits)[:, order], atol=1e-5)
    with pytest.raises(ValueError, match="lack the class 'd'"):
        calibrate(array(logits), classes=list("abcx"))
    with pytest.raises(ValueError, match="no names for its classes"):
        serve.load(folder / "2-vector.json")(array(logits), classes=list("abcd"))


seen_values = pytest.mark.parametrize("array", ["numpy", "jax.numpy", "torch"], indirect=True)


@seen_values
@pytest.mark.parametrize("rows", [1, 200])
def test_probabilities_are_refused_and_small_logits_are_not(folder, array, rows):
    calibrate, logits = serve.load(folder / "2-curve.json"), reference.predictions(0)[0][:rows]
    probs = np.float32(reference.softmax(logits))
    with pytest.raises(ValueError, match="logits holds probabilities"):
        calibrate(array(probs))
    assert_allclose(calibrate(array(probs / 2)), calibrate(probs / 2 - 1), atol=1e-5)


@seen_values
def test_sigmoids_are_refused_for_several_labels(array):
    calibrate = serve.load(Path(__file__).parents[1] / "fixtures" / "multilabel-format-2.json")
    with pytest.raises(ValueError, match="must be log-odds"):
        calibrate(array(np.random.default_rng(0).random((20, 3), np.float32)))


def test_it_gives_the_classes_and_refuses_what_load_calibrator_refuses(folder, tmp_path):
    document, path = json.loads((folder / "2-curve.json").read_text()), tmp_path / "c.json"
    assert serve.load(folder / "2-curve.json").classes is None
    path.write_text(json.dumps(document | {"classes": list("abcd")}))
    assert serve.load(path).classes == list("abcd")
    path.write_text(json.dumps(document | {"unit": 0}))
    for load in (serve.load, tsmix.load_calibrator):
        with pytest.raises(ValueError, match=r"c\.json .* unit holds an impossible value"):
            load(path)


def test_it_needs_only_the_documented_packages(python, folder):
    script = """
import pathlib, sys
installed = {"array_api_compat", "lazy_loader", "ml_dtypes", "numpy", "packaging", "tsmix", "wrapt"}
installed |= sys.stdlib_module_names

class Bare:
    def find_spec(self, name, *_):
        top = name.split(".")[0]
        assert top not in ("jax", "jaxlib")
        if top[0] != "_" and top not in installed:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Bare())
import numpy, tsmix.serve
for path in pathlib.Path(sys.argv[1]).iterdir():
    size = tsmix.load_calibrator(path).num_classes or 4
    assert numpy.isfinite(tsmix.serve.load(path)([[1.0] * size])).all()
"""
    run = python("-c", script, folder)
    assert run.returncode == 0, run.stderr

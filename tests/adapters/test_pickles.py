"""What earlier releases pickled still opens, and gives the same numbers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tsmix._src.calibrators import stored

FOLDER = Path(__file__).parents[1] / "fixtures" / "pickles-0.1.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def released(name):
    """The value, and the same after this release has pickled it again."""
    if name.endswith("torch"):
        pytest.importorskip("torch")
    value = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    return value, pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("classifier")])
def test_a_released_classifier(name):
    inputs, outputs, classes = EXPECTED[name].values()
    for model in released(name):
        assert model.classes_.tolist() == classes
        assert model.calibrator_.classes == tuple(map(str, classes))
        assert_allclose(model.predict_proba(np.array(inputs)), outputs, rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("served")])
def test_a_released_function(name):
    inputs, outputs, classes = EXPECTED[name].values()
    for calibrate in released(name):
        assert calibrate.classes == classes
        assert_allclose(calibrate(np.array(inputs)), outputs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["classifier-auto-3", "served-torch"])
def test_a_new_pickle_names_public_modules_and_a_version(name, monkeypatch):
    value, _ = released(name)
    assert b"_src" not in pickle.dumps(value) and b"torch" not in pickle.dumps(value)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "FORMAT", 99)
        from_the_future = pickle.dumps(value)
    with pytest.raises(ValueError, match=r"format 99.* upgrade tsmix"):
        pickle.loads(from_the_future)


def test_they_open_in_a_process_that_has_imported_nothing(python):
    script = "import pickle, sys; [pickle.load(open(path, 'rb')) for path in sys.argv[1:]]"
    run = python("-c", script, *FOLDER.glob("*-auto*.pickle"))
    assert run.returncode == 0, run.stderr

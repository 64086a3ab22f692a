"""What earlier releases pickled still opens, and gives the same numbers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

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
        assert_allclose(model.predict_proba(np.array(inputs)), outputs, rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("served")])
def test_a_released_function(name):
    inputs, outputs, classes = EXPECTED[name].values()
    for calibrate in released(name):
        assert calibrate.classes == classes
        assert_allclose(calibrate(np.array(inputs)), outputs, rtol=1e-6, atol=1e-6)

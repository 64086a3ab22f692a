import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import formulas
from tsmix import serve
from tsmix._src.cli.main import main


def export(path, out):
    return main(["export", str(path), "--out", str(out)])


@pytest.fixture
def session_of(tmp_path):
    pytest.importorskip("ndonnx")
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))

    def make(path):
        assert export(path, tmp_path / "c.onnx") == 0
        onnx.checker.check_model(tmp_path / "c.onnx", full_check=True)
        nodes = onnx.load(tmp_path / "c.onnx").graph.node
        assert "If" not in {node.op_type for node in nodes}  # OpenVINO gets their branches wrong
        return runtime.InferenceSession(tmp_path / "c.onnx")

    return make


def test_onnxruntime_agrees_for_any_batch(case, session_of):
    session = session_of(case.path)
    assert [x.shape[0] for x in (*session.get_inputs(), *session.get_outputs())] == ["batch"] * 2
    for rows in (slice(None), slice(1), slice(0)):
        case.check(session.run(["calibrated_logits"], {"logits": case.logits[rows]})[0], rows)


def test_a_plain_temperature_serves_any_number_of_classes(folder, session_of):
    path, logits = folder / "2-any-classes.json", np.float32([np.arange(7)])
    assert_allclose(session_of(path).run(None, {"logits": logits})[0], serve.load(path)(logits))


def test_class_names_are_metadata(folder, session_of, tmp_path):
    document = json.loads((folder / "2-clipped.json").read_text()) | {"classes": list("aéb,")}
    (tmp_path / "c.json").write_text(json.dumps(document))
    metadata = session_of(tmp_path / "c.json").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list("aéb,") and metadata["method"] == "temperature"


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("2-curve.json", "c.onnx", "pip install '.[onnx]'"),
        ("2-curve.json", "c.json", "must end in .onnx"),
        ("2-curve.json", "nowhere/c.onnx", "does not exist"),
        ("absent.json", "c.onnx", "No such file"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_file(
    source, out, message, folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "ndonnx", None)
    (tmp_path / "c.onnx").write_text("old")
    assert export(folder / source, tmp_path / out) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_several_labels_are_exported_and_follow_the_documented_formula(
    folder, session_of, tmp_path
):
    document = json.loads((folder / "2-curve.json").read_text()) | {"num_classes": 3}
    document |= {"label_slopes": [1, 0.5, 2], "label_biases": [0.25, -1, 0]}
    (path := tmp_path / "c.json").write_text(json.dumps(document))
    log_odds = np.float32([[1, -2, np.inf], [-np.inf, 30, -4]])
    expected = formulas.calibrate(document, log_odds)
    assert_allclose(session_of(path).run(None, {"logits": log_odds})[0], expected, atol=2e-5)
    assert_allclose(serve.load(path)(log_odds), expected, atol=2e-5)

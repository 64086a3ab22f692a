import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import formulas, reference
from tsmix import serve
from tsmix._src.cli.main import main


@pytest.fixture
def session_of(tmp_path):
    pytest.importorskip("ndonnx")
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))

    def make(calibrator):
        serve.export_onnx(calibrator, tmp_path / "c.onnx")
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


def test_a_calibrator_from_python_is_exported_with_its_names(session_of):
    logits, labels = reference.predictions(0)
    calibrator = tsmix.fit_calibrator(logits, labels, method="vector", classes=range(4))
    session = session_of(calibrator)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123")
    expected = tsmix.apply_calibrator(calibrator, logits)
    assert_allclose(session.run(None, {"logits": logits})[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "out", "error", "message"),
    [
        ("2-curve.json", "c.onnx", ModuleNotFoundError, r"pip install '\.\[onnx\]'"),
        ("2-curve.json", "c.json", ValueError, r"must end in \.onnx"),
        ("absent.json", "c.onnx", OSError, "No such file"),
    ],
)
def test_a_failure_keeps_the_old_file(source, out, error, message, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ndonnx", None)
    (tmp_path / out).write_text("old")
    with pytest.raises(error, match=message):
        serve.export_onnx(folder / source, tmp_path / out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_value_that_float32_cannot_hold_is_refused(tmp_path):
    params = {"temperature": np.float64(1e-60)}
    calibrator = tsmix.Calibrator(params, np.int32(0), "temperature", None)
    with pytest.raises(ValueError, match=r"in float32.* temperature holds an impossible value"):
        serve.export_onnx(calibrator, tmp_path / "c.onnx")


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("2-curve.json", "c.onnx", "pip install '.[onnx]'"),
        ("2-curve.json", "c.json", "must end in .onnx"),
        ("2-curve.json", "nowhere/c.onnx", "does not exist"),
        ("absent.json", "c.onnx", "No such file"),
    ],
)
def test_a_failure_of_the_command_is_one_line_and_keeps_the_old_file(
    source, out, message, folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "ndonnx", None)
    old = b"\x08\x0a\x12\x05tsmix"  # how an earlier export begins, which may be replaced
    (tmp_path / "c.onnx").write_bytes(old)
    assert main(["export", str(folder / source), "--out", str(tmp_path / out)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_the_command_replaces_its_own_export(folder, tmp_path, capsys):
    pytest.importorskip("ndonnx")
    for source in ("2-vector.json", "2-any-classes.json"):
        assert main(["export", str(folder / source), "--out", str(tmp_path / "c.onnx")]) == 0
    assert "float32 [batch, classes]" in " ".join(capsys.readouterr().out.split())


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

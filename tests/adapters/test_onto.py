"""The calibrator at any opset, and after a model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import tsmix
from tests.support import reference
from tsmix import serve
from tsmix._src.cli.main import main

onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "ndonnx"))
RANDOM = np.random.default_rng(0)


def run(path, **inputs):
    onnx.checker.check_model(path, full_check=True)
    session = runtime.InferenceSession(path)
    return dict(
        zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True)
    )


def model(folder, shape, operator="Neg", name="logits", opset=17, kind="float"):
    text = f"""<ir_version: 8, opset_import: ["" : {opset}], metadata_props: ["own": "kept"]>
    g ({kind}{shape} x) => ({kind}{shape} {name}, int64[?] action) {{
        {name} = {operator}(x)
        action = Shape(x)
    }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture(scope="module")
def deciding():
    rules = {"coverage": 0.8, "max_error": 0.4, "costs": 1 - np.eye(4)}
    return tsmix.fit_calibrator(*reference.predictions(0), method="vector", **rules)


@pytest.mark.parametrize(
    ("name", "opset"), [("clipped-blend", 17), ("blend", 18), ("wide-overlap", 17), ("2-auto", 23)]
)
def test_any_opset(name, opset, folder, tmp_path):
    source, out = folder / f"{name}.json", tmp_path / "c.onnx"
    assert main(["export", str(source), "--opset", str(opset), "--out", str(out)]) == 0
    found, calibrator = onnx.load(out), tsmix.load_calibrator(source)
    assert [x.version for x in found.opset_import] == [opset] and len(found.graph.node) < 280
    logits = reference.predictions(1, classes=calibrator.num_classes)[0]
    expected = tsmix.apply_calibrator(calibrator, logits)
    assert_allclose(run(out, logits=logits)["calibrated_logits"], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "sizes", "axis", "options"),
    [
        ("[N, 4]", (9, 4), 1, {}),
        ("[N, K]", (9, 4), 1, {"opset": 20, "kind": "float16"}),
        ("[N, T, 4]", (3, 5, 4), 2, {"name": "output_0"}),
        ("[N, 4, H, W]", (2, 4, 3, 5), 1, {}),
        ("[N, 4]", (9, 4), 1, {"operator": "Softmax", "name": "dense"}),
    ],
)
def test_it_takes_the_place_of_the_scores(shape, sizes, axis, options, deciding, tmp_path):
    out, onto = tmp_path / "whole.onnx", model(tmp_path, shape, **options)
    serve.export_onnx(deciding, out, onto=onto)
    x = RANDOM.normal(0, 3, sizes).astype(options.get("kind", "float32"))
    logits = np.moveaxis(np.float32(x if "operator" in options else -x), axis, -1)
    found, expected = run(out, x=x), tsmix.decide(deciding, logits)
    assert list(found)[:2] == ["calibrated_logits", "action"]
    calibrated = np.moveaxis(found["calibrated_logits"], axis, -1)
    assert_allclose(calibrated, tsmix.apply_calibrator(deciding, logits), atol=1e-4)
    assert_array_equal(np.moveaxis(found["sets"], axis, -1), expected.sets)
    assert_array_equal(found["answered"], expected.answered)
    assert_array_equal(found["tsmix_action"], expected.action)
    whole = onnx.load(out)
    assert [x.version for x in whole.opset_import] == [options.get("opset", 17)]
    assert {x.key for x in whole.metadata_props} == {"own", "method", "actions"}


@pytest.mark.parametrize(
    ("shape", "sizes", "operator"),
    [
        ("[N, 1]", (9, 1), "Identity"),
        ("[N]", (9,), "Sigmoid"),
        ("[N, 1, H, W]", (2, 1, 3, 3), "Sigmoid"),
    ],
)
def test_a_lone_score_stays_one(shape, sizes, operator, tmp_path):
    calibrator = tsmix.fit_calibrator(
        *reference.predictions(0, classes=2), method="vector", coverage=0.8
    )
    serve.export_onnx(calibrator, tmp_path / "c.onnx", onto=model(tmp_path, shape, operator, "y"))
    x = np.float32(RANDOM.normal(size=sizes))
    probs = softmax(tsmix.apply_calibrator(calibrator, np.stack([0 * x, x], -1)), -1)
    found = run(tmp_path / "c.onnx", x=x)["calibrated_logits"]
    assert_allclose(1 / (1 + np.exp(-found)), probs[..., 1], atol=1e-5)


def test_what_does_not_fit_is_refused(folder, tmp_path, capsys):
    def export(onto, *flags, out="whole.onnx"):
        flags = "--onto", str(onto), "--out", str(tmp_path / out), *flags
        main(["export", str(folder / "2-vector.json"), *flags])
        return capsys.readouterr().err

    assert "4 classes" in export(model(tmp_path, "[N, 3]"))
    assert "4 classes" in export(model(tmp_path, "[N, 4, 4, 4]"))
    assert "not a whole ONNX model" in export(folder / "2-vector.json")
    old = model(tmp_path, "[N, 4]", opset=14)
    assert "give --opset" in export(old)
    assert "--opset must be from 17" in export(old, "--opset", "99")
    assert "also an input" in export(old, out="model.onnx")
    assert not (tmp_path / "whole.onnx").exists()
    assert export(old, "--opset", "17") == export(old, "--opset", "18") == ""
    assert "calibrated already" in export(tmp_path / "whole.onnx", out="twice.onnx")
    export(model(tmp_path, "[N, K]"))
    with pytest.raises(Exception, match="Reshape"):
        run(tmp_path / "whole.onnx", x=np.zeros((2, 8), np.float32))

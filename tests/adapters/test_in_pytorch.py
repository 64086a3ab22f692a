import copy
import io
import pickle

import jax
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tsmix import serve

torch = pytest.importorskip("torch")


class Calibrated(torch.nn.Module):
    def __init__(self, path, classes=None):
        super().__init__()
        self.calibrate, self.classes = serve.load(path), classes

    def forward(self, logits):
        return self.calibrate(logits, classes=self.classes)


def test_tensors(case):
    model, logits = Calibrated(case.path), torch.from_numpy(case.logits)
    with torch.autocast("cpu", torch.bfloat16):
        found = model(logits)
    assert found.dtype == torch.float32
    case.check(found.numpy())
    case.check(copy.deepcopy(model)(logits.reshape(10, 20, -1)).reshape(200, -1).numpy())
    assert model(logits[:0]).shape == logits[:0].shape
    assert model(logits.to("meta")).device.type == "meta"
    half = logits[40:-3].bfloat16()
    assert torch.equal(model(half), model(half.float()))


def test_gradients_are_those_of_jax_even_after_inference(case):
    calibrate, logits = serve.load(case.path), torch.tensor(case.logits[:-3], requires_grad=True)
    with torch.inference_mode():
        calibrate(logits)
    calibrate(logits).softmax(-1)[:, 0].sum().backward()
    calibrator = tsmix.load_calibrator(case.path)
    first = jax.grad(lambda z: jax.nn.softmax(tsmix.apply_calibrator(calibrator, z))[:, 0].sum())
    assert logits.grad.isfinite().all()
    assert_allclose(logits.grad, jax.jit(first)(case.logits[:-3]), rtol=1e-3, atol=1e-5)


def test_one_export_serves_every_batch_size(case):
    model, logits = Calibrated(case.path), torch.from_numpy(case.logits)
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(model, (logits[:5],), dynamic_shapes=(batch,)).module()
    case.check(exported(logits).numpy())
    case.check(exported(logits[:1]).numpy(), slice(1))
    case.check(model(logits).numpy())  # nothing of the trace was kept


@pytest.mark.parametrize("name", ["blend", "clipped-blend", "2-auto"])  # all methods among them
def test_it_compiles_as_one_graph(folder, name):
    torch.compiler.reset()
    model = Calibrated(folder / f"{name}.json")
    logits = torch.from_numpy(reference.predictions(0)[0])
    found = torch.compile(model, fullgraph=True, backend="eager")(logits)
    assert_allclose(found, model(logits), atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["blend", "clipped-blend", "2-overlap", "2-isotonic", "2-matrix"])
def test_a_trace_and_its_onnx_export_serve_any_batch(folder, name):
    model, file = Calibrated(folder / f"{name}.json"), io.BytesIO()
    logits = torch.from_numpy(reference.predictions(0)[0])
    assert_allclose(torch.jit.trace(model, logits[:5])(logits), model(logits), atol=2e-5)
    _, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    options = {"input_names": ["z"], "dynamic_axes": {"z": {0: "batch"}}, "opset_version": 13}
    torch.onnx.export(model, logits[:5], file, dynamo=False, **options)
    (found,) = runtime.InferenceSession(file.getvalue()).run(None, {"z": logits.numpy()})
    assert_allclose(found, model(logits), atol=2e-5)


def test_no_float64_goes_to_a_device_that_is_given_float32(folder, tmp_path):
    class WithoutFloat64(torch.overrides.TorchFunctionMode):  # as Apple's GPUs are
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                assert not (result.is_meta and result.dtype == torch.float64)
            return result

    path = tmp_path / "c.json"
    path.write_text((folder / "2-curve.json").read_text().replace("float32", "float64"))
    with WithoutFloat64():
        assert serve.load(path)(torch.zeros(3, 4, device="meta")).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, _: torch.compile(model, fullgraph=True, backend="eager"),
        lambda model, logits: torch.export.export(model, (logits,)).module(),
        lambda model, logits: torch.export.export(model, (logits,), strict=True).module(),
        torch.jit.trace,
        lambda model, _: torch.vmap(model),
    ],
    ids=["compile", "export", "strict", "trace", "vmap"],
)
def test_names_are_matched_where_values_cannot_be_seen(folder, transform):
    torch.compiler.reset()
    model = Calibrated(folder / "named.json", classes=list("cadb"))
    logits = torch.from_numpy(reference.predictions(0)[0])
    assert_allclose(transform(model, logits)(logits), model(logits), atol=1e-5)


def test_the_module_keeps_its_arrays_as_buffers(case):
    layer, logits = serve.torch_module(case.path), torch.from_numpy(case.logits)
    saved = copy.deepcopy(layer.state_dict())
    assert len(saved) == len(tsmix.load_calibrator(case.path).params)
    for buffer in layer.buffers():
        buffer.zero_()
    assert not torch.allclose(layer(logits[40:-3]), torch.from_numpy(case.expected[40:-3]))
    layer.load_state_dict(saved)
    case.check(layer.half()(logits).numpy())
    assert b"_src" not in pickle.dumps(layer)
    case.check(pickle.loads(pickle.dumps(layer))(logits).numpy())
    assert all(x.is_meta for x in layer.to("meta", torch.bfloat16).buffers())


def test_the_module_decides_compiles_and_is_exported():
    logits, labels = reference.predictions(0)
    calibrator = tsmix.fit_calibrator(logits, labels, coverage=0.8, classes=list("abcd"))
    layer, tensor = serve.torch_module(calibrator), torch.from_numpy(logits)
    found = layer.decide(tensor.flip(1), classes=list("dcba")).sets.flip(1)
    assert_allclose(found, tsmix.decide(calibrator, logits).sets)
    torch.compiler.reset()
    program = torch.export.export(layer, (tensor,))
    assert program.state_dict.keys() == layer.state_dict().keys()
    for other in (torch.compile(layer, fullgraph=True, backend="eager"), program.module()):
        assert_allclose(other(tensor), tsmix.apply_calibrator(calibrator, logits), atol=1e-5)
    decided = torch.compile(layer.decide, fullgraph=True, backend="eager")(tensor)
    assert_allclose(decided.sets, found)
    assert_allclose(decided.predicted, tsmix.decide(calibrator, logits).predicted)

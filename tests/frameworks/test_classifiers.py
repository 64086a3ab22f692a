"""A calibrator inside a Hugging Face classifier. The models are tiny, with random weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import tsmix
from tests.support import reference
from tests.support.files import halving
from tests.support.pages import run_page

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
NAMES, IDS = ["bad", "fair", "good"], torch.tensor([[2, 5, 6, 3], [2, 6, 6, 3]])


def tiny(kind="bert", task="Sequence", names=NAMES, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    more |= {"id2label": dict(enumerate(names)), "pad_token_id": 0, "initializer_range": 0.7}
    config = transformers.AutoConfig.for_model(kind, **sizes, **more)
    return getattr(transformers, f"AutoModelFor{task}Classification").from_config(config).eval()


def logits_of(model):
    return model(IDS).logits.detach().numpy()


def test_the_pages_pipeline_is_calibrated_after_loading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "fine", "film"]
    tokenizer = transformers.BertTokenizer(vocab={x: index for index, x in enumerate(words)})
    for part in (raw := tiny(), tokenizer):
        part.save_pretrained("my-classifier")
    calibrator = halving(3, biases=[1, 0, -0.5], classes=("GOOD", "bad", "fair"))
    tsmix.save_calibrator("calibrator.json", calibrator)
    names = run_page("hugging-face")
    logits = raw(**tokenizer("A fine film.", return_tensors="pt")).logits.detach().numpy()[0]
    found = {x["label"]: x["score"] for x in names["scores"]}
    expected = softmax(logits / 2 + [0, -0.5, 1])
    assert_allclose([found[name] for name in NAMES], expected, atol=1e-6)
    with pytest.raises(ValueError, match="calibrated already"):
        tsmix.serve.fold_into(names["reloaded"].model, calibrator)


@pytest.mark.parametrize(("kind", "task"), [("roberta", "Sequence"), ("bert", "Token")])
def test_other_heads(kind, task):
    model = tiny(kind, task)
    calibrator = tsmix.fit_calibrator(
        *reference.predictions(0, classes=3), method="temperature_bias"
    )
    expected = softmax(tsmix.apply_calibrator(calibrator, logits_of(model)), -1)
    tsmix.serve.fold_into(model, calibrator)
    assert_allclose(softmax(logits_of(model), -1), expected, atol=1e-5)


def test_a_lone_logit():
    model = tiny(names=["relevant"])
    expected = logits_of(model) / 2 + 1
    tsmix.serve.fold_into(model, halving(biases=[0, 1]))
    assert_allclose(logits_of(model), expected, atol=1e-5)


def test_a_refusal_leaves_the_model_as_it_was():
    curve = tsmix.fit_calibrator(*reference.predictions(0, classes=3), method="curve")
    for model, calibrator, message in [
        (tiny(), halving(3, classes=("a", "b", "c")), "id2label"),
        (tiny(), halving(4), "3 labels"),
        (tiny(), curve, "temperature_bias"),
        (tiny("gpt2"), halving(3, biases=[0, 0, 1]), "no biases"),
        (tiny(problem_type="multi_label_classification"), halving(3), "several labels"),
    ]:
        before = logits_of(model)
        with pytest.raises(ValueError, match=message):
            tsmix.serve.fold_into(model, calibrator)
        assert np.array_equal(logits_of(model), before)

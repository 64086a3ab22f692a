import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support.pages import run_page

OFFLINE = 'distilgpt2")', 'distilgpt2", local_files_only=True)'


@pytest.fixture(autouse=True)
def _needs_the_model():
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        pytest.skip("PyTorch or Transformers is not installed")
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("distilgpt2 is not on disk; running docs/language-models.md fetches it")


def test_the_worked_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_page("multiple-choice", [OFFLINE, ("lines, 800)", "lines, 240)")], commands=True)
    assert "up to 5 options" in " ".join(capsys.readouterr().out.split())
    is_absent = names["logits"].isinf()
    assert is_absent.any() and not (
        names["probs"][is_absent].any() or names["sets"][is_absent].any()
    )
    assert names["coverage"] > 0.8 and names["sets"].sum() < 0.7 * (~is_absent).sum()


def test_the_page():
    from torch.nn.functional import cross_entropy

    names = run_page("language-models", [OFFLINE, ("500), 96)", "200), 4)")])

    def losses(texts, *temperatures):
        (batch,) = names["batches"](texts)
        logits, labels = (batch[key][batch["mask"] == 1] for key in ("logits", "labels"))
        return [cross_entropy(logits.double() / t, labels).item() for t in temperatures]

    texts, best = names["texts"], names["temperature"]
    assert np.argmin(losses(texts[::2], 0.999 * best, best, 1.001 * best)) == 1
    found = [names[x]["nll"] for x in ("before", "after")]
    assert_allclose(found, losses(texts[1::2], 1, best), rtol=1e-5)
    assert 3 < found[0] < 6  # labels off by one would give about 10

    # Hugging Face's own loss, of one text at a time and so without padding.
    tokenizer, model = names["tokenizer"], names["model"]
    alone = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    own = [model(ids, labels=ids).loss.item() for ids in alone]
    expected = np.average(own, weights=[ids.numel() - 1 for ids in alone])
    for side in ("left", "right"):
        tokenizer.padding_side = side
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        for batch in (*names["batches"](texts), names["as_batch"](**inputs, labels=labels)):
            state = tsmix.update_metrics(tsmix.init_metrics(), **batch)
            assert_allclose(tsmix.compute_metrics(state)["nll"], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="one position off"):
        tsmix.as_rows(model(**inputs).logits, labels, ignore_label=-100)

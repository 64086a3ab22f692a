"""A calibrator folded into the last layer of a Hugging Face classifier."""

import os
from typing import Any

import numpy as np

from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator
from tsmix._src.calibrators.stored import as_calibrator
from tsmix._src.core.intake import matching_order
from tsmix._src.core.predictions import two_classes

_MARK = "tsmix_calibrator"  # in the model's configuration, which is saved with it


def fold_into(model: Any, calibrator_or_path: Calibrator | str | os.PathLike[str]) -> None:
    """Calibrates a Hugging Face classifier in place, by changing the weights of its last layer.

    It stays a model of its own class. So it is calibrated in a `pipeline`, and after
    `save_pretrained` and `from_pretrained`, where tsmix need not be installed. The calibrator's
    rules for deciding are not carried over.

    Args:
      model: A PyTorch model from Transformers that classifies texts, tokens, images or pixels.
      calibrator_or_path: A calibrator or its file, of the method `"temperature"` or
        `"temperature_bias"`. If it names its classes, they are matched to `config.id2label`.

    Raises:
      ValueError: If the calibrator is no scale with biases, its classes are not the model's, or the
        model is calibrated already. The model is then as it was.
      OSError: If the file cannot be read.

    Example:
      >>> import transformers, tsmix  # doctest: +SKIP
      >>> classify = transformers.pipeline("text-classification", "my-model")  # doctest: +SKIP
      >>> tsmix.serve.fold_into(classify.model, "calibrator.json")  # doctest: +SKIP
      >>> classify.save_pretrained("my-calibrated-model")  # doctest: +SKIP
    """
    calibrator, config = as_calibrator(calibrator_or_path), model.config
    if getattr(config, _MARK, None):
        raise ValueError("the model is calibrated already; load the raw one again")
    names = [config.id2label[index] for index in range(config.num_labels)]
    is_multilabel = getattr(config, "problem_type", None) == "multi_label_classification"
    if len(names) > 1 and is_multilabel != calibrator.multilabel:
        raise ValueError(
            "a calibrator of several labels goes with the model's config.problem_type "
            "'multi_label_classification', and only one of the two has that"
        )
    layer = _last_layer(model, len(names))
    scale, bias = _scale_and_bias(calibrator, names)
    if layer.bias is None and abs(bias).max() > 1e-6:
        raise ValueError("the model's last layer has no biases; fit with method='temperature'")
    weight = layer.weight.detach()
    scales, biases = (weight.float().new_tensor(x) for x in (scale, bias))
    weight.copy_(weight * scales.reshape(-1, *[1] * (weight.ndim - 1)))
    if layer.bias is not None:
        layer.bias.detach().copy_(layer.bias.detach() * scales + biases)
    setattr(config, _MARK, calibrator.method)


def _last_layer(model: Any, size: int) -> Any:
    import torch

    found = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and len(layer.weight) == size
        if "auxiliary" not in name  # a head that only trains
    }
    if len(found) != 1:
        raise ValueError(f"one layer must give the model's {size} logits, not {list(found)}")
    (layer,) = found.values()
    if not layer.weight.is_floating_point() or layer.weight.is_meta:
        raise ValueError(
            "the model's last layer is quantised or offloaded; load it as it was saved"
        )
    return layer


def _scale_and_bias(calibrator: Calibrator, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """For each of the model's outputs. They are measured, and then held to the calibrator."""
    size, own = len(names), calibrator.classes
    if calibrator.num_classes not in (None, max(size, 2)):
        raise ValueError(
            f"the model has {size} labels, and the calibrator {calibrator.num_classes}"
        )
    is_named = own is not None and own != tuple(map(str, range(len(own)))) and size > 1
    try:
        matching_order(own, names) if own and is_named else None
    except ValueError:
        raise ValueError(
            f"the calibrator's classes {own} are not those of config.id2label, {tuple(names)}; set "
            "id2label to the calibrator's names, in the order of the model's outputs"
        ) from None
    is_each = calibrator.multilabel or size == 1

    def calibrated(outputs: np.ndarray) -> np.ndarray:
        if size == 1:  # the log-odds of the second class
            return np.diff(apply_calibrator(calibrator, two_classes(outputs[:, 0])))
        found = apply_calibrator(calibrator, outputs, classes=names if is_named else None)
        return found if is_each else found - found.mean(axis=1, keepdims=True)

    outputs = np.random.default_rng(0).normal(size=(64, size)) * np.geomspace(0.1, 30, 64)[:, None]
    outputs = outputs if is_each else outputs - outputs.mean(axis=1, keepdims=True)
    bias = calibrated(np.zeros((1, size)))[0]
    moved, axis = calibrated(outputs) - bias, 0 if is_each else None
    scale = np.ones(size) * np.sum(moved * outputs, axis) / np.sum(outputs**2, axis)
    if not np.allclose(moved, scale * outputs, rtol=1e-4, atol=1e-3):
        raise ValueError(
            f"this calibrator ({calibrator.method}) is more than a scale with biases, so no layer "
            "can hold it; fit with method='temperature_bias' or 'temperature', and without a clip"
        )
    return scale, bias

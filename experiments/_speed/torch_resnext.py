"""ResNeXt in PyTorch, built from a Flax model's parameters so that both compute the same."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn


class _Bottleneck(nn.Module):
    def __init__(self, params: Mapping[str, Any], stride: int) -> None:
        super().__init__()
        *_, group_width, width = params["grouped"]["conv"]["kernel"].shape
        self.branch = nn.Sequential(
            _conv_norm(params["reduce"]),
            nn.ReLU(inplace=True),
            _conv_norm(params["grouped"], stride, groups=width // group_width),
            nn.ReLU(inplace=True),
            _conv_norm(params["expand"]),
        )
        projects = "shortcut" in params
        self.shortcut = _conv_norm(params["shortcut"], stride) if projects else nn.Identity()

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return self.branch(maps).add_(self.shortcut(maps)).relu_()


def torch_resnext(params: Mapping[str, Any]) -> nn.Module:
    blocks = []
    for name in sorted(name for name in params if name.startswith("stage")):  # stage1_block1, ...
        halves = name.endswith("_block1") and not name.startswith("stage1_")
        blocks.append(_Bottleneck(params[name], stride=2 if halves else 1))
    head = nn.Linear(*params["head"]["kernel"].shape)
    head.weight = _parameter(params["head"]["kernel"].T)
    head.bias = _parameter(params["head"]["bias"])
    stem = _conv_norm(params["stem"], 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def torch_step(
    model: nn.Module, images: np.ndarray, labels: np.ndarray, name: str, device: str = "cpu"
) -> Callable[[], float]:
    """The contender's name says whether its layout is channels-last."""
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")  # as JAX's
    torch.backends.cudnn.benchmark = True  # XLA tunes its kernels too
    layout = torch.channels_last if "channels-last" in name else torch.contiguous_format
    model = model.to(device, memory_format=layout)
    inputs = torch.tensor(images, device=device).permute(0, 3, 1, 2)
    inputs = inputs.contiguous(memory_format=layout)
    targets = torch.tensor(labels, dtype=torch.int64, device=device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)  # its fastest Adam

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def lone_step(
    images: np.ndarray, labels: np.ndarray, name: str, shapes: str
) -> Callable[[], float]:
    """From the parameters' shapes as JSON, for a process that loads no JAX."""

    def filled(node: dict[str, Any]) -> dict[str, Any]:
        leaves = [key for key in node if isinstance(node[key], list)]
        return node | {key: np.broadcast_to(np.float32(0.01), node[key]) for key in leaves}

    return torch_step(torch_resnext(json.loads(shapes, object_hook=filled)), images, labels, name)


def _conv_norm(params: Mapping[str, Any], stride: int = 1, groups: int = 1) -> nn.Module:
    kernel = np.asarray(params["conv"]["kernel"])
    size, _, fan_in, features = kernel.shape
    conv = nn.Conv2d(fan_in * groups, features, size, stride, size // 2, groups=groups, bias=False)
    conv.weight = _parameter(kernel.transpose(3, 2, 0, 1))
    norm = nn.BatchNorm2d(features)
    norm.weight, norm.bias = (_parameter(params["norm"][name]) for name in ("scale", "bias"))
    return nn.Sequential(conv, norm)


def _parameter(array: Any) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(np.array(array, order="C")))

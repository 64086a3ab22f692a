"""ResNeXt in PyTorch, built from a Flax model's parameters so that both compute the same."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn


class _Bottleneck(nn.Module):
    def __init__(self, params: Mapping[str, Any], stride: int, groups: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv_norm(params["reduce"]),
            nn.ReLU(inplace=True),
            _conv_norm(params["grouped"], stride, groups),
            nn.ReLU(inplace=True),
            _conv_norm(params["expand"]),
        )
        projects = "shortcut" in params
        self.shortcut = _conv_norm(params["shortcut"], stride) if projects else nn.Identity()

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return self.branch(maps).add_(self.shortcut(maps)).relu_()


def torch_resnext(params: Mapping[str, Any], depths: tuple[int, ...], groups: int) -> nn.Module:
    blocks = [
        _Bottleneck(params[f"stage{stage}_block{block}"], 2 if stage > 1 == block else 1, groups)
        for stage, depth in enumerate(depths, 1)
        for block in range(1, depth + 1)
    ]
    head = nn.Linear(*params["head"]["kernel"].shape)
    head.weight = _parameter(params["head"]["kernel"].T)
    head.bias = _parameter(params["head"]["bias"])
    stem = _conv_norm(params["stem"], 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def torch_step(
    model: nn.Module,
    images: np.ndarray,
    labels: np.ndarray,
    *,
    channels_last: bool,
    device: str = "cpu",
) -> Callable[[], float]:
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")  # as JAX's
    torch.backends.cudnn.benchmark = True  # XLA tunes its kernels too
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = model.to(device, memory_format=layout)
    inputs = (
        torch.tensor(images, device=device).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    )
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

    model = torch_resnext(json.loads(shapes, object_hook=filled), (3, 4, 6, 3), 32)
    return torch_step(model, images, labels, channels_last="channels-last" in name)


def _conv_norm(params: Mapping[str, Any], stride: int = 1, groups: int = 1) -> nn.Module:
    kernel = np.asarray(params["conv"]["kernel"])
    size, _, fan_in, features = kernel.shape
    conv = nn.Conv2d(fan_in * groups, features, size, stride, size // 2, groups=groups, bias=False)
    conv.weight = _parameter(kernel.transpose(3, 2, 0, 1))
    norm = nn.BatchNorm2d(features)
    norm.weight, norm.bias = (_parameter(params["norm"][name]) for name in ("scale", "bias"))
    return nn.Sequential(conv, norm)


def _parameter(array: Any) -> nn.Parameter:
    return nn.Parameter(
        torch.tensor(np.asarray(array)).clone(memory_format=torch.contiguous_format)
    )

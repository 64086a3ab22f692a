"""The paper's network, and a small one for trials. Both are Flax Linen modules."""

from tsmix._src.models.mlp import MLP
from tsmix._src.models.resnext import ResNeXt

__all__ = ["MLP", "ResNeXt"]

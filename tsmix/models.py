"""The paper's network, and a small one for trials. Both are Flax Linen modules."""

from tsmix._src.models.networks import MLP, ResNeXt

__all__ = ["MLP", "ResNeXt"]

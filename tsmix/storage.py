"""Files that survive a crash or a second writer, for your own experiments. It loads no JAX."""

from tsmix._src.core.storage import locked, read_json, replacing, write_json

__all__ = ["locked", "read_json", "replacing", "write_json"]

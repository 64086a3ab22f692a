"""Files that survive a crash or a second writer, for your own experiments. It loads no JAX."""

from tsmix._src.atomic import replacing, write_json
from tsmix._src.io.documents import read_json
from tsmix._src.io.locks import locked

__all__ = ["locked", "read_json", "replacing", "write_json"]

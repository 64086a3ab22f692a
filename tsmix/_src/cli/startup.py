"""What a `tsmix` process settles before it imports anything slow."""

import os
import sys

from tsmix._src.console import process


def prepare(command: str) -> None:
    process.tune()
    # JAX would take three quarters of a GPU, and start one even for work that is all in float64.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if command in ("evaluate", "export"):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    sys.meta_path.insert(0, _WithoutPandas())


class _WithoutPandas:
    """pyarrow imports pandas where it finds it, which takes longer than a small file's work."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the tsmix command does without pandas", name=name)

"""The process-wide settings of the commands that train."""

from experiments._study.allocator import keep_freed_memory
from tsmix._src.console import process


def tune_process() -> None:
    """Call it before JAX is imported."""
    keep_freed_memory()
    process.tune()

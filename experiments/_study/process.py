"""Settings for the whole process, which a command may make and a library must not."""

import contextlib
import gc
import os
import platform
import re
import zlib
from pathlib import Path

from experiments._study.allocator import keep_freed_memory

_CACHE_BYTES = 2**31


def tune_process() -> None:
    """Call it before JAX is imported."""
    keep_freed_memory()
    _use_compilation_cache()
    # Importing and tracing make millions of objects, and a traceback for each operation.
    gc.set_threshold(100_000)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


def _use_compilation_cache() -> None:
    """Through JAX's environment variables, so that a user's own settings win."""
    with contextlib.suppress(OSError, RuntimeError):  # a read-only or missing home has no cache
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := root / "tsmix" / f"xla-{_processor()}").mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # XLA logs a false alarm about CPU features for each program that it loads.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def _processor() -> str:
    """Machines that share a home folder must not share code built for another processor."""
    description = platform.machine() + platform.processor()
    with contextlib.suppress(OSError):
        features = re.search(r"(?m)^(flags|Features).*", Path("/proc/cpuinfo").read_text())
        description += features[0] if features else ""
    return f"{zlib.crc32(description.encode()):08x}"

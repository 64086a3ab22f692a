"""Measures a Python process from outside."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

# A child starts with its parent's peak memory, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)
"""


def seconds_and_gigabytes(
    arguments: Sequence[str], cache: Path | None = None
) -> tuple[float, float]:
    """With the compiled programs in `cache`; by default it has none."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache or empty)}
        for name in ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
            environment.pop(name, None)
        command = [sys.executable, "-c", _MEASURE, *arguments]
        seconds, peak = subprocess.check_output(command, env=environment).split()
    return float(seconds), float(peak)

"""Measures a Python process from outside."""

import subprocess
import sys
from collections.abc import Sequence

# A child starts with its parent's peak memory, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)
"""


def seconds_and_gigabytes(arguments: Sequence[str]) -> tuple[float, float]:
    seconds, peak = subprocess.check_output([sys.executable, "-c", _MEASURE, *arguments]).split()
    return float(seconds), float(peak)

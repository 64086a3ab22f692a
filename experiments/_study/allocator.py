"""Makes the C allocator keep freed memory, in the commands that train."""

import contextlib
import ctypes
import mmap
import platform
import threading
import time
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_SLACK_BYTES = 2**28


def keep_freed_memory() -> None:
    """XLA frees its work space after every step, and glibc would fault each page in again.

    Call it before threads start.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    threading.Thread(target=_trim_when_grown, args=(libc,), daemon=True).start()


def _trim_when_grown(libc: ctypes.CDLL) -> None:
    """Checkpoints and compilations leave holes, which would add a gigabyte. Steps leave none."""
    settled = 0
    with contextlib.suppress(OSError):  # without /proc
        while True:
            time.sleep(0.5)
            if _resident_bytes() > settled + _SLACK_BYTES:
                libc.malloc_trim(0)
                time.sleep(2)
                settled = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

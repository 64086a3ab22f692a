"""Makes the C allocator keep freed memory, in the commands that train."""

import ctypes
import platform
import threading
import time

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_SECONDS_BETWEEN_TRIMS = 3


def keep_freed_memory() -> None:
    """XLA frees its work space after every step, and glibc would fault each page in again.

    Call it before threads start.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        libc.mallopt(option, value)

    def trim_now_and_then() -> None:  # or the holes that checkpoints leave add a gigabyte
        while True:
            time.sleep(_SECONDS_BETWEEN_TRIMS)
            libc.malloc_trim(0)

    threading.Thread(target=trim_now_and_then, daemon=True).start()

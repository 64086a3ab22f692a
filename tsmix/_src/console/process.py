"""Settings for the whole process, which a command may make and a library must not.

One is a cache of JAX's compiled programs, whose faults cost only time.
"""

import atexit
import contextlib
import gc
import glob
import os
import platform
import re
import stat
import sys
import zlib
from pathlib import Path

_MAX_BYTES = 2**31
_FOLDER = "JAX_COMPILATION_CACHE_DIR"
CACHE_COMPLAINT = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"
_may_hush = False


def tune() -> None:
    """Once JAX is imported, the process is somebody else's, and nothing is changed."""
    global _may_hush
    if "jax" in sys.modules:
        return
    _may_hush = not {"TF_CPP_MIN_LOG_LEVEL", "JAX_LOGGING_LEVEL"} & set(os.environ)
    _turn_cache_on()
    # Importing and tracing make millions of objects, and a traceback for each operation.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


def start_devices(*, also_on_cpu: bool = False) -> None:
    """Lets XLA say why an accelerator did not start, and only then turns its log off.

    It raises a false alarm about the processor for each CPU program that it loads from the cache.
    """
    if not _may_hush:
        return
    import logging

    import jax

    if jax.default_backend() == "cpu" or also_on_cpu:
        jax.config.update("jax_logging_level", "CRITICAL")
        jax.config.update("jax_logging_level", None)  # which leaves XLA's level as it is
        for name in ("jax", "jaxlib"):
            logging.getLogger(name).setLevel(logging.NOTSET)


def _turn_cache_on() -> None:
    """Through JAX's environment variables, so that a user's own settings win.

    Whoever can write the cache can run code as its user, so only a private folder is used.
    """
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    chosen = os.environ.get(_FOLDER)
    if chosen is not None and (not chosen or "://" in chosen):  # none, or not on this machine
        return
    os.environ.pop(_FOLDER, None)
    with contextlib.suppress(OSError, RuntimeError):  # a read-only or missing home has no cache
        folders = [Path(chosen)] if chosen else _own_folders()
        for folder in folders:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            exposure = _exposure(folder.resolve())
            if exposure:
                print(
                    f"Compiled programs are not kept, since {exposure}. "
                    f"Set {_FOLDER} to a folder that only you can write.",
                    file=sys.stderr,
                )
                return
        os.environ[_FOLDER] = str(folders[-1].resolve())
        if not chosen:
            _trim(folders[-1])


def heal_cache(warning: str) -> bool:
    """Whether this is JAX's complaint about the cache. If so, what it could not read is removed.

    JAX never replaces an entry, but it warns before it compiles again, and then writes a new one.
    """
    complaint, folder = re.match(CACHE_COMPLAINT, warning), os.environ.get(_FOLDER)
    # With a size limit of its own, JAX stops writing if one entry has lost its time stamp.
    unstamped = re.search(r"No such file.*/([^/]+)-atime'", warning)
    if complaint and folder and (unstamped or complaint[1] == "reading"):
        name = unstamped[1] if unstamped else complaint[2]
        with contextlib.suppress(OSError):
            for path in Path(folder).glob(f"{glob.escape(name)}-*"):
                path.unlink()
    return complaint is not None


def _own_folders() -> list[Path]:
    parent = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tsmix"
    return [parent, parent / f"xla-{_processor()}"]


def _exposure(folder: Path) -> str | None:
    """How somebody else could put a program in the folder, if at all."""
    if os.name != "posix":  # elsewhere a folder's mode says nothing
        return None
    status = folder.stat()
    if status.st_uid != os.geteuid():
        return f"somebody else owns {folder}"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"others can write {folder}"
    for parent in folder.parents:
        mode = parent.stat().st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            return f"others can replace what is in {parent}"
    return None


def _trim(folder: Path) -> None:
    """The least recently used go. JAX's own limit would take a lock, and a write for each read."""
    files = []
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > _MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


def _processor() -> str:
    """Machines that share a home folder must not share code built for another processor."""
    description = platform.machine()
    try:
        features = re.search(r"(?m)^(flags|Features).*", Path("/proc/cpuinfo").read_text())
        description += features[0] if features else ""
    except OSError:
        description += platform.processor()  # which starts a process
    return f"{zlib.crc32(description.encode()):08x}"

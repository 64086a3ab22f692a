"""Keeps JAX's compiled programs between processes, in a cache whose faults cost only time."""

import contextlib
import glob
import os
import platform
import re
import zlib
from pathlib import Path

_MAX_BYTES = 2**31
_FOLDER = "JAX_COMPILATION_CACHE_DIR"
COMPLAINT = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


def turn_on() -> None:
    """Through JAX's environment variables, so that a user's own settings win."""
    with contextlib.suppress(OSError, RuntimeError):  # a read-only or missing home has no cache
        if _FOLDER not in os.environ:
            root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := root / "tsmix" / f"xla-{_processor()}").mkdir(parents=True, exist_ok=True)
            os.environ[_FOLDER] = str(folder)
            _trim(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def heals(warning: str) -> bool:
    """Whether this is JAX's complaint about the cache. If so, what it could not read is removed.

    JAX never replaces an entry, but it warns before it compiles again, and then writes a new one.
    """
    complaint = re.match(COMPLAINT, warning)
    if complaint and (folder := os.environ.get(_FOLDER)):
        broken = f"{glob.escape(complaint[2])}-*" if complaint[1] == "reading" else None
        # With a size limit of its own, JAX stops writing if one entry has lost its time stamp.
        if unstamped := re.search(r"No such file.*/([^/]+)-atime'", warning):
            broken = f"{glob.escape(unstamped[1])}-cache"
        with contextlib.suppress(OSError):
            for path in Path(folder).glob(broken) if broken else ():
                path.unlink()
    return complaint is not None


def _trim(folder: Path) -> None:
    """The least recently used go. JAX's own limit would take a lock, and a write for each read."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    total = 0
    for status, path in sorted(files, key=lambda x: -max(x[0].st_atime, x[0].st_mtime)):
        if (total := total + status.st_size) > _MAX_BYTES:
            Path(path).unlink()


def _processor() -> str:
    """Machines that share a home folder must not share code built for another processor."""
    description = platform.machine()
    try:
        features = re.search(r"(?m)^(flags|Features).*", Path("/proc/cpuinfo").read_text())
        description += features[0] if features else ""
    except OSError:
        description += platform.processor()  # which starts a process
    return f"{zlib.crc32(description.encode()):08x}"

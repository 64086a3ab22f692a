"""Keeps JAX's compiled programs between processes, in a cache whose faults cost only time."""

import contextlib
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
COMPLAINT = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


def turn_on() -> None:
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

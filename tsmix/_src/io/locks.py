"""Keeps two processes from writing to one folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def locked(folder: str | os.PathLike[str], *, wait: bool = False) -> Iterator[None]:
    """Holds a folder's lock for the block. The system frees the lock of a process that dies.

    The lock is the file `.lock` in the folder, and keeps out only those who ask for it too.

    Args:
      folder: It is created if need be.
      wait: Whether to wait for another holder, rather than to raise.

    Yields:
      Nothing.

    Raises:
      BlockingIOError: If the lock is held already, and `wait` is false.
      OSError: If the folder cannot be made or written to.

    Example:
      >>> import pathlib, tempfile, tsmix.storage
      >>> folder = pathlib.Path(tempfile.mkdtemp(), "run")
      >>> with tsmix.storage.locked(folder):
      ...     tsmix.storage.write_json(folder / "plan.json", {"format": 1})
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(Path(folder, ".lock"))
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError(f"{folder} is in use by another process") from None
    try:
        yield
    finally:
        lock.release()

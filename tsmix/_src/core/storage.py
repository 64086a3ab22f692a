"""Files that survive a crash or a second writer, and JSON that states its version."""

import contextlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` if the block ends without an error.

    After an error or a crash, `path` is as it was. A link at `path` keeps pointing at its file,
    and the file keeps its permissions.

    Args:
      path: The file to make or to replace. Its folder must exist.

    Yields:
      A temporary file in the same folder, open for writing bytes.

    Raises:
      OSError: If the file cannot be written. The error names `path`.

    Example:
      >>> import pathlib, tempfile, numpy as np, tsmix.storage
      >>> path = pathlib.Path(tempfile.mkdtemp(), "predictions.npz")
      >>> with tsmix.storage.replacing(path) as file:
      ...     np.savez(file, labels=[0, 1])
      >>> np.load(path)["labels"].tolist()
      [0, 1]
    """
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: str | os.PathLike[str], value: Any, *, indent: int | None = 1) -> None:
    """Writes strict JSON through `replacing`. A number that is not finite becomes `null`.

    Args:
      path: The file to make or to replace.
      value: Dicts, lists, strings, numbers and arrays. For `read_json`, a dict whose `"format"` is
        the version of your layout, counted from 1.
      indent: Spaces for each level; `None` writes one line.

    Raises:
      TypeError: If `value` holds anything else. The file is then as it was.
      OSError: If the file cannot be written.

    Example:
      >>> import pathlib, tempfile, numpy as np, tsmix.storage
      >>> path = pathlib.Path(tempfile.mkdtemp(), "results.json")
      >>> tsmix.storage.write_json(path, {"format": 1, "nll": np.array([0.5, np.inf])}, indent=None)
      >>> path.read_text().strip()
      '{"format": 1, "nll": [0.5, null]}'
    """
    write_text(path, strict_json(value, indent=indent) + "\n")


def strict_json(value: Any, *, indent: int | None = 1) -> str:
    """JSON in which a number that is not finite is `null`."""
    return json.dumps(_without_non_finite(value), indent=indent, allow_nan=False)


def _without_non_finite(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and JAX's
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(
    path: str | os.PathLike[str], *, newest: int, what: str = "a versioned JSON file"
) -> dict[str, Any]:
    """Reads a JSON object that states its version as `"format"`, and refuses one that is too new.

    Args:
      path: The file.
      newest: The highest version that the caller understands.
      what: What the file should be, for errors: "PATH is not WHAT".

    Returns:
      The object, with its `"format"`, which is from 1 to `newest`.

    Raises:
      ValueError: If the file is not JSON, states no version, or states a higher one.
      OSError: If it cannot be read.

    Example:
      >>> import pathlib, tempfile, tsmix.storage
      >>> path = pathlib.Path(tempfile.mkdtemp(), "results.json")
      >>> tsmix.storage.write_json(path, {"format": 1, "nll": 0.5})
      >>> tsmix.storage.read_json(path, newest=2)
      {'format': 1, 'nll': 0.5}
    """
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not {what}: it is not valid JSON ({error})") from None
    require_format(path, document, what, newest)
    return document


def require_format(path: str | os.PathLike[str], document: Any, what: str, newest: int) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is not {what}: it states no format version")
    if version > newest:
        raise ValueError(
            f"{path} has format {version}, and this tsmix reads up to {newest}; upgrade tsmix"
        )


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
    import filelock  # which is slow to import

    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(Path(folder, ".lock")).acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError(f"{folder} is in use by another process") from None
    with held:
        yield

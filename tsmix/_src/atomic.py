"""Writes that leave either the old file or the whole new one."""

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

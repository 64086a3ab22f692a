"""Reads JSON files that state their format version."""

import json
import os
from pathlib import Path
from typing import Any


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

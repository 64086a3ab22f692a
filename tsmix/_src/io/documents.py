"""Reads the JSON files that tsmix writes, each of which states its format version."""

import json
import os
from pathlib import Path
from typing import Any


def read_document(path: str | os.PathLike[str], what: str, newest: int) -> dict[str, Any]:
    """The object in a JSON file whose `format` is between 1 and `newest`."""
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

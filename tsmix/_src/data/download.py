"""Fetches official files. TFDS's own downloader has no timeout, and retries for minutes offline."""

import concurrent.futures
import hashlib
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import requests
import rich.console
import rich.progress

from tsmix._src.atomic import replacing
from tsmix._src.data.catalogue import OfficialFile

_ANSWER_SECONDS, _STALL_SECONDS = 7, 30


def obtain(files: Sequence[OfficialFile], folder: Path) -> list[Path]:
    """The files in `folder`, verified; those that are not there yet are downloaded."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        path = folder / file.name
        if path.exists():
            _verify(file, path.stat().st_size, sha256(path), str(path))
            continue
        try:
            _download(file, path)
        except (requests.RequestException, TimeoutError) as error:
            missing = ", ".join(other.url for other in files if not (folder / other.name).exists())
            answer = getattr(error, "response", None)
            cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
            raise ConnectionError(
                f"could not download {file.name} ({cause}). Put these files in {folder}, "
                f"or give their folder as `source`: {missing}"
            ) from error
    return [folder / file.name for file in files]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(file: OfficialFile, path: Path) -> None:
    digest, size = hashlib.sha256(), 0
    with (
        _request(file.url) as response,
        replacing(path) as output,
        rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar,
    ):
        response.raise_for_status()
        print(f"Downloading {file.url} ({file.size / 1e6:.0f} MB)", file=sys.stderr)
        task = bar.add_task(file.name, total=file.size)
        for chunk in response.iter_content(2**16):
            output.write(chunk)
            digest.update(chunk)
            size += len(chunk)
            bar.update(task, completed=size)
            if size > file.size:
                break
        _verify(file, size, digest.hexdigest(), f"the download of {file.url}")


def _request(url: str) -> requests.Response:
    """In a thread of its own, because no timeout of `requests` covers the name look-up."""
    answer: concurrent.futures.Future[requests.Response] = concurrent.futures.Future()

    def ask() -> None:
        try:
            headers = {"Accept-Encoding": "identity"}
            answer.set_result(
                requests.get(url, stream=True, timeout=_STALL_SECONDS, headers=headers)
            )
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer.result(_ANSWER_SECONDS)


def _verify(file: OfficialFile, size: int, digest: str, what: str) -> None:
    if size < file.size:
        raise ValueError(f"{what} is truncated, with {size} of {file.size} bytes; fetch it again")
    if digest != file.sha256:
        raise ValueError(
            f"{what} has the wrong checksum (SHA-256 {digest[:12]}, not {file.sha256[:12]}); "
            "fetch it again, or use `source` for files that are not the official ones"
        )

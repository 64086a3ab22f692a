"""Fetches official files. TFDS's own downloader has no timeout, and retries for minutes offline."""

import contextlib
import gzip
import hashlib
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import requests
import rich.console
import rich.progress
import urllib3

from tsmix._src.atomic import replacing
from tsmix._src.data.catalogue import OfficialFile

_CONNECT_SECONDS, _ANSWER_SECONDS = 5, 60
_PATIENCE_SECONDS = 130  # of waiting between the tries of one request, all together


class _BoundedRetry(urllib3.Retry):
    """Says when it waits, and gives up at once if the host asks for too long a wait."""

    waited = 0.0

    def new(self, **changes: Any) -> Self:
        retry = super().new(**changes)
        retry.waited = self.waited
        return retry

    def increment(self, *arguments: Any, **options: Any) -> Self:
        retry = super().increment(*arguments, **options)
        if retry.waited + retry._pause(options.get("response")) > _PATIENCE_SECONDS:
            raise urllib3.exceptions.MaxRetryError(options["_pool"], retry.history[-1].url or "")
        return retry

    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        seconds = self._pause(response)
        if seconds:
            cause = "No answer" if response is None else f"HTTP {response.status}"
            print(f"{cause}; trying again in {seconds:.0f} s", file=sys.stderr)
            time.sleep(seconds)
            self.waited += seconds

    def _pause(self, response: urllib3.BaseHTTPResponse | None) -> float:
        try:
            asked = None if response is None else self.get_retry_after(response)
        except urllib3.exceptions.InvalidHeader:
            asked = None
        return asked or self.get_backoff_time()


# A host that throttles gets two minutes, and one that cannot be reached a few seconds.
_RETRIES = _BoundedRetry(
    None,
    connect=2,
    read=2,
    other=0,
    status=7,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=1,
    raise_on_status=False,
)
_FRUITLESS_TRIES = 3


def obtain(files: Sequence[OfficialFile], folder: Path) -> list[Path]:
    """The files in `folder`, verified; those that are not there yet are downloaded."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        path = folder / file.name
        if path.exists():
            _verify(file, path, str(path))
            continue
        try:
            _download(file, path)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            missing = ", ".join(other.url for other in files if not (folder / other.name).exists())
            raise ConnectionError(
                f"could not download {file.name} ({_cause(error)}); another try goes on from what "
                f"arrived. Or put these files in {folder}, or give their folder as `source`: "
                f"{missing}"
            ) from error
    return [folder / file.name for file in files]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cause(error: Exception) -> str:
    answer = getattr(error, "response", None)
    if answer is None:
        return type(error).__name__
    asked = answer.headers.get("Retry-After", "").strip()
    if not asked:
        return f"HTTP {answer.status_code}"
    when = f"in {asked[:20]} s" if asked.isdigit() else f"after {asked[:40]!r}"
    return f"HTTP {answer.status_code}; the host asks to try again {when}"


def _download(file: OfficialFile, path: Path) -> None:
    """Into a `.part` file, which outlives a failed connection but not a wrong checksum."""
    part = path.with_name(f"{path.name}.part")
    resumed = part.exists()
    print(f"Downloading {file.url} ({file.size / 1e6:.0f} MB)", file=sys.stderr)
    # Some hosts compress whatever they send; others only call a .gz file "encoded".
    if _fetch(file, part) == "gzip" and sha256(part) != file.sha256:
        with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error):
            with gzip.open(part) as packed:
                content = packed.read(file.size + 1)
            with replacing(part) as output:
                output.write(content)
    try:
        _verify(file, part, f"the download of {file.url}")
    except ValueError:
        part.unlink()
        if not resumed:
            raise
        return _download(file, path)  # what an earlier try left may have been the fault
    part.replace(path)


def _fetch(file: OfficialFile, part: Path) -> str | None:
    """Asks for the rest for as long as that brings more. The last reply's content encoding."""
    most, fruitless = _size(part), 0
    with (
        requests.Session() as session,
        rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar,
    ):
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=_RETRIES))
        task = bar.add_task(file.name, total=file.size)
        while True:
            try:
                with _request(session, file.url, _size(part)) as reply:
                    if reply.status_code == 416:  # nothing is left
                        return "gzip"
                    with part.open("ab" if reply.status_code == 206 else "wb") as output:
                        while output.tell() < 2 * file.size and (
                            chunk := reply.raw.read1(2**16, decode_content=False)
                        ):
                            bar.update(task, completed=output.tell() + output.write(chunk))
                # Where a reply states no length, a dropped connection looks like its end.
                if not most < _size(part) < file.size or "Content-Encoding" in reply.headers:
                    return reply.headers.get("Content-Encoding")
            except urllib3.exceptions.HTTPError:  # within the body, which `Retry` does not cover
                fruitless = 0 if _size(part) > most else fruitless + 1
                if fruitless == _FRUITLESS_TRIES:
                    raise
            most = max(most, _size(part))


def _request(session: requests.Session, url: str, start: int) -> requests.Response:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    timeout = _CONNECT_SECONDS, _ANSWER_SECONDS
    reply = session.get(url, stream=True, timeout=timeout, headers=headers)
    if not (start and reply.status_code == 416):
        reply.raise_for_status()
    return reply


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _verify(file: OfficialFile, path: Path, what: str) -> None:
    if (size := _size(path)) < file.size:
        raise ValueError(f"{what} is truncated, with {size} of {file.size} bytes; fetch it again")
    if (digest := sha256(path)) != file.sha256:
        raise ValueError(
            f"{what} has the wrong checksum (SHA-256 {digest[:12]}, not {file.sha256[:12]}); "
            "fetch it again, or use `source` for files that are not the official ones"
        )

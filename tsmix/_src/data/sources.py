"""Where an image set's files come from: a user's folder, or the official hosts.

`official.tsv` pins the sizes and checksums that TFDS registers. TFDS's own downloader has no
timeout, and retries for minutes offline.
"""

import contextlib
import dataclasses
import gzip
import hashlib
import re
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import requests
import urllib3

from tsmix._src.console.command import note
from tsmix._src.console.progress import stage
from tsmix._src.core.storage import replacing
from tsmix._src.data import layouts

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60
# A host that cannot be reached gets a few seconds, and one that is busy two minutes in all.
_RETRIES = urllib3.Retry(
    None, connect=2, read=2, other=0, backoff_factor=1, respect_retry_after_header=False
)
_BUSY = (429, 500, 502, 503, 504)
_PATIENCE_SECONDS = 130
_FRUITLESS_TRIES = 3


@dataclasses.dataclass(frozen=True)
class OfficialFile:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclasses.dataclass(frozen=True)
class OfficialSet:
    files: tuple[OfficialFile, ...]
    num_classes: int
    read: Callable[[Sequence[Path]], layouts.Splits]  # takes the files in their order


def _files(name: str) -> tuple[OfficialFile, ...]:
    table = Path(__file__).with_name("official.tsv").read_text()
    rows = [line.split() for line in table.splitlines()]
    return tuple(OfficialFile(url, int(size), sha) for of, url, size, sha in rows if of == name)


CATALOGUE = {
    "svhn": OfficialSet(_files("svhn"), 10, layouts.read_svhn),
    "cifar10": OfficialSet(_files("cifar10"), 10, layouts.read_cifar10),
    "cifar100": OfficialSet(_files("cifar100"), 100, layouts.read_cifar100),
    "fashion_mnist": OfficialSet(_files("fashion_mnist"), 10, layouts.read_fashion_mnist),
}


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    fingerprint: str  # "official", or a hash of the files: other data never shares an entry
    read: Callable[[], layouts.Splits]


def from_host(name: str, folder: Path) -> Source:
    official = CATALOGUE[name]
    return Source(name, "official", lambda: official.read(obtain(official.files, folder)))


def in_folder(name: str, folder: Path) -> Source:
    if not re.fullmatch(r"[^/\\\x00-\x1f]+", name):
        raise ValueError(f"the data set's name must be part of a file name, not {name!r}")
    if not folder.is_dir():
        raise FileNotFoundError(f"`source` {folder} is not a folder")
    official = CATALOGUE.get(name)
    files = official.files if official else ()
    archives = [folder / file.name for file in files]
    arrays = [folder / f"{name}_{split}.npz" for split in ("train", "test")]
    if official and all(path.is_file() for path in archives):
        paths, read = archives, official.read
    elif all(path.is_file() for path in arrays):
        paths, read = arrays, layouts.read_npz
    else:
        others = ", or else " + " and ".join(file.name for file in files) if files else ""
        raise FileNotFoundError(
            f"`source` {folder} must hold {name}_train.npz and {name}_test.npz{others}"
        )

    digests = [_sha256(path) for path in paths]
    fingerprint = hashlib.sha256(" ".join([name, *digests]).encode()).hexdigest()[:16]
    is_official = digests == [file.sha256 for file in files]
    return Source(name, "official" if is_official else fingerprint, lambda: read(paths))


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


def _sha256(path: Path) -> str:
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
    note(f"Downloading {file.url} ({file.size / 1e6:.0f} MB)")
    may_be_packed = _fetch(file, part)
    # Some hosts compress whatever they send; others only call a .gz file "encoded".
    if may_be_packed and _sha256(part) != file.sha256:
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


def _fetch(file: OfficialFile, part: Path) -> bool:
    """Asks for the rest for as long as that brings more. True if the bytes may be compressed."""
    most, fruitless = _size(part), 0
    with requests.Session() as session, stage(file.name) as show:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=_RETRIES))
        while True:
            try:
                with _request(session, file.url, _size(part)) as reply:
                    if reply.status_code == 416:  # nothing is left
                        return True
                    with part.open("ab" if reply.status_code == 206 else "wb") as output:
                        for chunk in iter(lambda: reply.raw.read1(2**16, False), b""):
                            output.write(chunk)
                            show(min(output.tell() / file.size, 1))
                            if output.tell() >= 2 * file.size:
                                break
                # Where a reply states no length, a dropped connection looks like its end.
                if not most < _size(part) < file.size or "Content-Encoding" in reply.headers:
                    return reply.headers.get("Content-Encoding") == "gzip"
            except urllib3.exceptions.HTTPError:  # within the body, which `Retry` does not cover
                fruitless = 0 if _size(part) > most else fruitless + 1
                if fruitless == _FRUITLESS_TRIES:
                    raise
            most = max(most, _size(part))


def _request(session: requests.Session, url: str, start: int) -> requests.Response:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    timeout = _CONNECT_SECONDS, _ANSWER_SECONDS
    waited = 0.0
    while True:
        reply = session.get(url, stream=True, timeout=timeout, headers=headers)
        seconds = max(waited, 1)  # unless the host asks for more, each wait doubles the total
        with contextlib.suppress(urllib3.exceptions.InvalidHeader):
            seconds = max(seconds, _RETRIES.get_retry_after(reply.raw) or 0)
        if reply.status_code not in _BUSY or waited + seconds > _PATIENCE_SECONDS:
            break
        reply.close()
        note(f"HTTP {reply.status_code}; trying again in {seconds:.0f} s")
        time.sleep(seconds)
        waited += seconds
    if not (start and reply.status_code == 416):
        reply.raise_for_status()
    return reply


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _verify(file: OfficialFile, path: Path, what: str) -> None:
    size, digest = _size(path), _sha256(path)
    if size < file.size:
        raise ValueError(f"{what} is truncated, with {size} of {file.size} bytes; fetch it again")
    if digest != file.sha256:
        raise ValueError(
            f"{what} has the wrong checksum (SHA-256 {digest[:12]}, not {file.sha256[:12]}); "
            "fetch it again, or use `source` for files that are not the official ones"
        )

"""The official sets, with a loopback server in the place of their hosts."""

import dataclasses
import functools
import hashlib
import http.server
import socket
import sys
import threading
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from tests.support import archives
from tsmix._src.data import sources
from tsmix._src.data.sources import CATALOGUE, OfficialFile
from tsmix.data import load_images


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(sources, "_RETRIES", sources._RETRIES.new(backoff_factor=0))


@pytest.fixture
def host(tmp_path, monkeypatch):
    served, asked = tmp_path / "served", []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path.lstrip("/"))

    handler = functools.partial(Handler, directory=served)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(name, port=server.server_port):
        archives.write_official(name, served, *archives.random_splits(name))
        paths = [served / file.name for file in CATALOGUE[name].files]
        files = tuple(
            OfficialFile(
                f"http://127.0.0.1:{port}/{path.name}",
                path.stat().st_size,
                hashlib.sha256(path.read_bytes()).hexdigest(),
            )
            for path in paths
        )
        monkeypatch.setitem(CATALOGUE, name, dataclasses.replace(CATALOGUE[name], files=files))
        return paths

    publish.asked = asked
    yield publish
    server.shutdown()
    server.server_close()


def files_in(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("name", list(CATALOGUE))
def test_every_pixel_and_label_comes_back(name, host, tmp_path, monkeypatch):
    paths = host(name)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    train, test = archives.random_splits(name)
    for dataset in (load_images(name), load_images(name, data_dir=tmp_path / "tfds")):
        assert dataset.official and dataset.train_images.dtype == "uint8"
        assert len(dataset.class_names) == CATALOGUE[name].num_classes
        found = dataset.train_images, dataset.train_labels, dataset.test_images, dataset.test_labels
        for array, expected in zip(found, (*train, *test), strict=True):
            assert_array_equal(array, expected)
    assert host.asked == [path.name for path in paths]
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("name", list(CATALOGUE))
def test_the_checksums_are_those_that_tfds_registers(name):
    import tensorflow_datasets

    root = Path(tensorflow_datasets.__file__).parent
    tables = [*root.glob(f"url_checksums/{name}*.txt"), *root.glob(f"datasets/{name}*/*.tsv")]
    registered = {tuple(x.split()[:3]) for path in tables for x in path.read_text().splitlines()}
    assert {(f.url, str(f.size), f.sha256) for f in CATALOGUE[name].files} <= registered


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "is truncated"),
        (lambda content: content[::-1], "wrong checksum"),
        (lambda content: content * 9, "wrong checksum"),
    ],
)
def test_a_bad_download_leaves_nothing_and_a_retry_works(damage, message, host, tmp_path):
    (path,) = host("cifar10")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with pytest.raises(ValueError, match=message):
        load_images("cifar10", data_dir=tmp_path / "tfds")
    assert files_in(tmp_path / "tfds") == []
    path.write_bytes(whole)
    assert load_images("cifar10", data_dir=tmp_path / "tfds").official


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_offline_says_which_files_to_put_where(listening, host, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_ANSWER_SECONDS", 0.3)
    manual = tmp_path / "tfds" / "downloads" / "manual"
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        paths = host("svhn", dead.getsockname()[1])
        with pytest.raises(OSError, match="could not download") as error:
            load_images("svhn", data_dir=tmp_path / "tfds")
        assert all(text in str(error.value) for text in (str(manual), *(p.name for p in paths)))
        for path in paths:
            path.rename(manual / path.name)
        assert load_images("svhn", data_dir=tmp_path / "tfds").official


def test_only_official_files_share_the_official_entry(host, tmp_path):
    served = host("svhn")[0].parent
    train, test = archives.random_splits("svhn")
    archives.write_official("svhn", tmp_path / "other", test, train)
    other, given, bare = (
        load_images("svhn", source=source, data_dir=tmp_path / "tfds")
        for source in (tmp_path / "other", served, None)
    )
    assert given.official and given.tfds_name == bare.tfds_name != other.tfds_name
    assert not other.official and "not the official set" in other.description
    assert (len(other.train_labels), len(bare.train_labels), host.asked) == (12, 30, [])

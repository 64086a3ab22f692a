"""Downloads from a loopback server that stalls, drops, throttles, redirects and compresses."""

import gzip
import hashlib
import http.server
import random
import threading
from types import SimpleNamespace

import pytest

from tsmix._src.data import sources
from tsmix._src.data.sources import OfficialFile

CONTENT = gzip.compress(random.Random(0).randbytes(30_000))


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path == "/set.gz":
            return self.reply(302, Location="/moved")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        act = self.server.acts.pop(0) if self.server.acts else "whole"
        status, rest = 206 if start else 200, CONTENT[start:]
        if act == "silent":
            self.server.over.wait()
        elif act == "throttle":
            self.reply(429, Retry_After=0)
        elif act.startswith("wait "):
            self.reply(503, Retry_After=act.removeprefix("wait "))
        elif not rest:
            self.reply(416)
        elif act == "no ranges":
            self.reply(200, CONTENT)
        elif act == "compress":
            self.reply(200, gzip.compress(CONTENT), Content_Encoding="gzip")
        elif act == "call it compressed":
            self.reply(status, rest, Content_Encoding="gzip")
        elif act == "drop with no length":
            self.reply(status, rest[:1000])
        else:
            sent = {"whole": None, "drop": 1000, "stall": 1000, "drop at once": 0}[act]
            self.reply(status, rest[:sent], Content_Length=len(rest))
            if act == "stall":
                self.server.over.wait()


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(sources, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def fetch(tmp_path, monkeypatch, waits):
    monkeypatch.setattr(sources, "_RETRIES", sources._RETRIES.new(backoff_factor=0))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.over = threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/set.gz"
    file = OfficialFile(url, len(CONTENT), hashlib.sha256(CONTENT).hexdigest())

    def fetch(*acts):
        """Where each request asked to start."""
        if {"silent", "stall"} & set(acts):
            monkeypatch.setattr(sources, "_ANSWER_SECONDS", 2)
        server.acts, server.starts = list(acts), []
        (path,) = sources.obtain([file], tmp_path)
        assert path.read_bytes() == CONTENT and list(tmp_path.iterdir()) == [path]
        return server.starts

    yield fetch
    server.over.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("acts", "starts"),
    [
        (["throttle", "silent", "throttle"], [0, 0, 0, 0]),
        (["drop", "stall", "throttle", "drop with no length"], [0, 1000, 2000, 2000, 3000]),
        (["drop"] * 12, list(range(0, 13_000, 1000))),
        (["drop", "no ranges"], [0, 1000]),
        (["compress"], [0]),
        (["drop", "call it compressed"], [0, 1000]),
    ],
)
def test_the_file_arrives_and_nothing_is_fetched_twice(fetch, acts, starts):
    assert fetch(*acts) == starts


def test_a_later_try_goes_on_from_what_arrived(fetch):
    with pytest.raises(ConnectionError, match="another try goes on"):
        fetch("drop", *["drop at once"] * 3)
    assert fetch() == [1000]


@pytest.mark.parametrize(
    ("left", "starts"), [(b"other", [5, 0]), (CONTENT, [len(CONTENT)])], ids=["wrong", "whole"]
)
def test_what_an_earlier_try_left_is_verified(fetch, tmp_path, left, starts):
    (tmp_path / "set.gz.part").write_bytes(left)
    assert fetch() == starts


def test_endless_throttling_is_named(fetch, waits):
    with pytest.raises(ConnectionError, match="HTTP 429"):
        fetch(*["throttle"] * 20)
    assert waits == [1, 1, 2, 4, 8, 16, 32, 64]


@pytest.mark.parametrize(
    ("asked", "message", "expected"),
    [
        ("3600", "HTTP 503; the host asks to try again in 3600 s", []),
        ("Fri, 01 Jan 2100 00:00:00 GMT", "try again after 'Fri, 01 Jan 2100", []),
        ("60", "try again in 60 s", [60, 60]),
    ],
)
def test_a_long_wait_is_refused(fetch, waits, asked, message, expected):
    with pytest.raises(ConnectionError, match=message):
        fetch(*[f"wait {asked}"] * 20)
    assert waits == expected


def test_a_short_wait_is_announced(fetch, waits, capsys):
    assert fetch("wait 20", "wait a little") == [0, 0, 0]
    assert waits == [20, 20] and "HTTP 503; trying again in 20 s" in capsys.readouterr().err

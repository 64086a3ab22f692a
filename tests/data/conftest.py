import importlib.util
import socket

import pytest


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails a test in which anything, TFDS included, looks up another host."""
    if importlib.util.find_spec("array_record") is None:
        pytest.skip("array_record is not installed")
    real, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(host)
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    assert not others

import contextlib
import io
import socket
import subprocess

import pytest


@pytest.fixture(scope="session")
def call():
    """As the fixture `python`, but in this process, where imports and programs are shared."""

    def run(command, *flags):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = command.main(list(map(str, flags)))
        return subprocess.CompletedProcess(flags, code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def with_calibrators():
    """The fixtures' rows name no calibrator, and gain one when they are read."""
    names = {False: "none", True: "temperature"}
    return lambda rows: [row | {"calibrator": names[row["scaled"]]} for row in rows]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]

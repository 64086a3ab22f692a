import contextlib
import io
import socket
import subprocess
from unittest import mock

import jax
import pytest
from matplotlib.figure import Figure


@pytest.fixture(scope="session")
def call():
    """As the fixture `python`, but in this process, where imports and programs are shared.

    Several devices and rendered figures would be most of the time, so a test has to ask for them.
    """

    def run(command, *flags, devices=1, renders=False):
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            mock.patch.object(jax, "devices", return_value=jax.devices()[:devices]),
            contextlib.nullcontext() if renders else mock.patch.object(Figure, "savefig"),
        ):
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

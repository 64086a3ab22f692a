"""The command line keeps its compiled programs, and no fault of that cache matters."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tsmix._src.console import compilation_cache

OWN = ("JAX_COMPILATION_CACHE", "JAX_PERSISTENT", "TF_CPP", "XLA_PYTHON")


@pytest.fixture
def evaluate(command_environment, tmp_path):
    environment = {k: v for k, v in command_environment.items() if not k.startswith(OWN)}

    def run(rows, **changes):
        logits = np.random.default_rng(0).normal(size=(rows, 3))
        np.savez(file := tmp_path / "rows.npz", logits=logits, labels=np.arange(rows) % 3)
        done = subprocess.run(
            [sys.executable, "-m", "tsmix", "evaluate", file, "--json"],
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)} | changes,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def entries(folder):
    return {path: path.read_bytes() for path in folder.glob("tsmix/*/*-cache")}


def test_another_size_reuses_the_programs_and_broken_ones_are_replaced(evaluate, tmp_path):
    first, whole = evaluate(300), entries(tmp_path)
    assert evaluate(9000) != first and entries(tmp_path) == whole != {}
    for index, (path, content) in enumerate(whole.items()):
        path.write_bytes(content[: len(content) // 2 * (index % 2)])
    assert evaluate(300) == first
    mended = entries(tmp_path)
    assert mended.keys() == whole.keys()
    assert all(len(mended[path]) > 0.9 * len(content) for path, content in whole.items())


def test_a_cache_that_cannot_be_written_does_not_matter(evaluate, tmp_path):
    (tmp_path / "file").touch()
    assert '"n": 300' in evaluate(300, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "file" / "cache"))


def test_a_home_that_cannot_be_written_has_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path / "file")})
    compilation_cache.turn_on()
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ


def test_the_least_recently_used_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MAX_BYTES", 25)
    for name, times in {"old": (1, 1), "read": (9, 0), "new": (5, 5)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, times)
    compilation_cache._trim(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"read", "new"}


def test_xla_may_speak_until_the_devices_have_started(python):
    """A plugin that fails stands in for a GPU's."""
    script = """
import os
del os.environ["TF_CPP_MIN_LOG_LEVEL"]
from tsmix._src.console import process
process.tune()
import jax, jax.extend
def fail():
    print(os.environ["TF_CPP_MIN_LOG_LEVEL"], jax.config.jax_logging_level)
    raise RuntimeError("no driver")
jax.extend.backend.register_backend_factory("absent", fail)
process.start_devices()
"""
    run = python("-c", script, environment={"JAX_PLATFORMS": ""})
    assert run.stdout.split()[0] in "01" and "CRITICAL" not in run.stdout, run.stderr

"""The experiments keep their compiled programs, and no fault of that cache matters."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tsmix._src.console import process

OWN = ("JAX_COMPILATION_CACHE", "JAX_PERSISTENT", "TF_CPP", "XLA_PYTHON")
PROGRAM = """
from tsmix._src.console import process
process._turn_cache_on()
import warnings, jax, numpy as np
warnings.showwarning = lambda message, *_: process.heal_cache(str(message)) or print(message)
print(jax.jit(lambda x: x @ x)(np.arange(4)))
"""


@pytest.fixture
def compile_and_run(command_environment, tmp_path):
    environment = {k: v for k, v in command_environment.items() if not k.startswith(OWN)}

    def run(**changes):
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM],
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)} | changes,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (0, "14\n"), done.stderr

    return run


def entries(folder):
    return {path: path.read_bytes() for path in folder.glob("tsmix/*/*-cache")}


def test_programs_are_kept_and_broken_ones_are_replaced(compile_and_run, tmp_path):
    compile_and_run()
    ((path, content),) = entries(tmp_path).items()
    path.write_bytes(content[: len(content) // 2])
    compile_and_run()
    assert len(entries(tmp_path)[path]) > 0.9 * len(content)


def turn_on(monkeypatch, **environment):
    """The folder that JAX is given."""
    monkeypatch.setattr(os, "environ", {name: str(x) for name, x in environment.items()})
    process._turn_cache_on()
    return os.environ.get("JAX_COMPILATION_CACHE_DIR")


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_new_folders_are_private(variable, tmp_path, monkeypatch):
    mask = os.umask(0o002)
    try:
        folder = turn_on(monkeypatch, **{variable: tmp_path / "cache"})
    finally:
        os.umask(mask)
    ours = [folder, *tmp_path.glob("cache/tsmix")]
    assert {stat.S_IMODE(Path(path).stat().st_mode) for path in ours} == {0o700}


@pytest.mark.parametrize(
    ("pattern", "mode"), [("*/tsmix/*", 0o770), ("*/tsmix", 0o707), ("cache", 0o777)]
)
def test_a_folder_that_others_can_write_is_skipped(pattern, mode, tmp_path, monkeypatch, capsys):
    folder = turn_on(monkeypatch, XDG_CACHE_HOME=tmp_path / "cache")
    (exposed,) = tmp_path.glob(pattern)
    exposed.chmod(mode)
    assert turn_on(monkeypatch, XDG_CACHE_HOME=tmp_path / "cache") is None
    assert str(exposed) in capsys.readouterr().err
    assert turn_on(monkeypatch, JAX_COMPILATION_CACHE_DIR=folder) is None


def test_somebody_elses_folder_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert turn_on(monkeypatch, XDG_CACHE_HOME=tmp_path) is None


def test_a_home_that_cannot_be_written_has_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert turn_on(monkeypatch, XDG_CACHE_HOME=tmp_path / "file") is None


def test_the_least_recently_used_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_MAX_BYTES", 25)
    (tmp_path / "inner").mkdir()
    for name, times in {"inner/old": (2, 2), "old": (1, 1), "read": (9, 0), "new": (5, 5)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, times)
    process._trim(tmp_path)
    assert {path.name for path in tmp_path.rglob("*")} == {"inner", "read", "new"}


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

"""Several processes, shards and crashes, all with real processes.

The undisturbed run has one too: this process has more devices, and rounds in another way.
"""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from experiments import gaussian, report

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

TRIAL = ["--mu", "0.05", "--model", "mlp", "--epochs", "4", "--methods", "2-mixup"]
EVERY_STEP = "--checkpoint-seconds", 0
# A background job inherits an ignored Ctrl-C, so that is reset before the command starts.
# Figures are slow to render, and other tests do that.
LAUNCH = """
import resource, runpy, signal, matplotlib.figure
signal.signal(signal.SIGINT, signal.default_int_handler)
matplotlib.figure.Figure.savefig = lambda *_, **__: None
{}
runpy.run_module("experiments.gaussian", run_name="__main__", alter_sys=True)
"""
RUN = "runs/mu0.05-2-mixup-seed0"


@pytest.fixture(scope="module")
def start(command_environment):
    with contextlib.ExitStack() as stack:

        def launch(out, *flags, environment=None, first=""):
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    LAUNCH.format(first),
                    *TRIAL,
                    "--out",
                    out,
                    *map(str, flags),
                ],
                env=command_environment | (environment or {}),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield launch


def finish(process, code=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == code and "Traceback" not in err, err
    return out + err


def wait_for(process, folder, pattern):
    deadline = time.monotonic() + 240
    while True:
        with contextlib.suppress(OSError):  # folders come and go
            if any(folder.glob(f"{RUN}/{pattern}")):
                return
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.002)


def rows(folder, key="rows"):
    return json.loads((folder / "results.json").read_text())[key]


def assert_close(folder, undisturbed):
    ours, theirs = (np.load(x / RUN / "test-standard.npz")["logits"] for x in (folder, undisturbed))
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.fixture(scope="module")
def undisturbed(start, tmp_path_factory):
    finish(start(folder := tmp_path_factory.mktemp("undisturbed")))
    return folder


@pytest.fixture(scope="module")
def stopped(start, call, tmp_path_factory):
    """A run with two checkpoints. While it was alive, a second process tried the same run."""
    folder = tmp_path_factory.mktemp("stopped")
    process = start(folder, *EVERY_STEP)
    wait_for(process, folder, "checkpoints/step-[3-9]")
    process.send_signal(signal.SIGSTOP)
    second = call(gaussian, *TRIAL, "--out", folder)
    assert second.returncode == 2 and "is in use by another process" in second.stderr
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    assert "The same command goes on" in finish(process, 143)
    return folder


def checkpoints(folder):
    return sorted((folder / RUN).glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))


@pytest.mark.parametrize("trials", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_nothing(start, undisturbed, tmp_path, trials):
    """Each trial is killed during a save, and again at any moment up to its scoring."""
    random = np.random.default_rng(0)
    for trial in range(trials):
        folder = tmp_path / str(trial)
        for pattern, longest in (
            ("checkpoints/step-[2-9].*tmp*", 0.01),
            ("checkpoints/step-[12]?", 4),
        ):
            process = start(folder, *EVERY_STEP)
            wait_for(process, folder, pattern)
            time.sleep(random.uniform(0, longest))
            process.kill()
            process.wait()
        finish(start(folder))
        assert rows(folder) == rows(undisturbed)
        assert rows(folder, "curves") == rows(undisturbed, "curves")
        kept = {path.name for path in (folder / RUN).iterdir() if path.suffix != ".npz"}
        assert kept - {".lock"} == {"run.json", "weights"}


def test_ctrl_c_saves_at_once(start, tmp_path):
    process = start(tmp_path, "--epochs", 10**5)
    next(line for line in process.stderr if "epoch 1/" in line)
    assert not checkpoints(tmp_path)
    process.send_signal(signal.SIGINT)
    assert "The same command goes on" in finish(process, 130)
    assert len(checkpoints(tmp_path)) == 1


def test_a_full_disk_and_then_a_damaged_checkpoint(start, stopped, undisturbed, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "out")
    older, newest = checkpoints(folder)

    fill_disk = "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    error = finish(start(folder, *EVERY_STEP, first=fill_disk), 2).splitlines()[-1]
    assert re.fullmatch(r"error: could not write .*step-\d+ \(File too large\); .* is kept", error)
    assert checkpoints(folder) == [older, newest]

    largest = max(newest.rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    assert re.search(
        f"warning: .*{newest.name} cannot be read.*from {older.name}", finish(start(folder))
    )
    assert rows(folder) == rows(undisturbed)


@pytest.mark.slow
def test_two_processes_take_over_from_one_and_stop_together(
    start, stopped, undisturbed, port, tmp_path
):
    folder = shutil.copytree(stopped, tmp_path / "out")
    flags = "--distributed", "--coordinator", f"127.0.0.1:{port}", "--num-processes", 2
    team = [start(folder, *EVERY_STEP, *flags, "--process-id", rank) for rank in (0, 1)]
    wait_for(team[0], folder, "checkpoints/step-1?")
    team[1].send_signal(signal.SIGTERM)
    leader, _ = (finish(process, 143) for process in team)
    assert "on 2 x cpu" in leader and "resumed after step" in leader
    assert "resumed after step" in finish(start(folder))
    assert_close(folder, undisturbed)


def test_two_slurm_tasks_give_one_set_of_outputs(start, undisturbed, port, tmp_path):
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    flags = "--distributed", "--coordinator", f"127.0.0.1:{port}"
    team = [
        start(tmp_path, *flags, environment=job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in "01"
    ]
    leader, follower = map(finish, team)
    assert "paper protocol" in leader and "μ" not in follower
    assert len(rows(tmp_path)) == len(rows(undisturbed))
    assert_close(tmp_path, undisturbed)


def test_shards_share_a_folder_and_the_report_names_what_is_missing(
    start, call, undisturbed, tmp_path
):
    parts = [start(tmp_path, "--seeds", 3, "--shard", part) for part in ("1/3", "3/3")]
    assert all("Runs of this shard: 1," in finish(part) for part in parts)
    (tmp_path / "table.md").unlink()
    run = call(report, tmp_path)
    assert run.returncode == 0
    for text in (run.stdout, (tmp_path / "table.md").read_text(encoding="utf-8")):
        assert "not finished (1): mu0.05-2-mixup-seed2." in text and "paper protocol" in text
    assert [row for row in rows(tmp_path) if row["seed"] == 0] == rows(undisturbed)
    assert {row["seed"] for row in rows(tmp_path)} == {0, 1}


def test_a_report_before_any_run_has_ended(stopped, tmp_path, capsys):
    assert report.main([str(shutil.copytree(stopped, tmp_path / "out"))]) == 0
    assert "not finished (1)" in capsys.readouterr().out
    assert report.main([str(tmp_path)]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--process-id 0", "need --distributed"),
        ("--distributed --num-processes 2 --process-id 2", "must be below"),
        ("--distributed --coordinator 127.0.0.1", "HOST:PORT"),
    ],
)
def test_a_bad_cluster_is_refused(flags, message, tmp_path, capsys):
    assert gaussian.main([*flags.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err

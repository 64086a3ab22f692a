"""What JAX is told on a cluster. test_at_scale.py joins real processes."""

import argparse
import os

import jax
import pytest

from experiments._study import execution

FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def slurm(tasks, place=0):
    ids = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    step = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_STEP_NODELIST": "localhost"}
    return ids | step | {"SLURM_LOCALID": str(place)}


def mpirun(tasks, place=0):
    ranks = {"SIZE": 1, "RANK": 0, "LOCAL_SIZE": tasks, "LOCAL_RANK": place}
    named = {f"OMPI_COMM_WORLD_{name}": str(x) for name, x in ranks.items()}
    return named | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("environment", "keeps_all"),
    [
        (slurm("1(x4)") | FOUR, True),
        (mpirun(1) | FOUR, True),
        (slurm("4", 3) | {"CUDA_VISIBLE_DEVICES": "0"}, True),
        (slurm("4", 3) | {"ROCR_VISIBLE_DEVICES": "3"}, True),
        (slurm("1(x2),4") | FOUR, False),
        (slurm("12") | FOUR, False),
        (slurm("1") | {"JAX_LOCAL_DEVICE_IDS": "1"}, False),
        (mpirun(4) | slurm("1(x2)") | {"SLURM_GPUS_PER_TASK": "1"} | FOUR, False),
        (mpirun(2), False),
    ],
)
def test_jax_chooses_unless_a_task_is_alone_or_sees_one_gpu(environment, keeps_all):
    assert execution.keeps_all_gpus(environment) == keeps_all


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [(slurm("1"), "all"), (mpirun(4, 2) | {"SLURM_GPUS_PER_TASK": "1"} | FOUR, "2")],
    ids=["Slurm", "Open MPI"],
)
def test_jax_finds_the_launcher_and_the_tasks_gpus(environment, gpus, python, port):
    script = f"""
import jax
from experiments._study.execution import join
join("127.0.0.1:{port}", None, None)
print(jax.process_count(), jax.config.values["jax_cuda_visible_devices"])
"""
    run = python("-c", script, environment=environment)
    assert run.stdout.split()[-2:] == ["1", gpus], run.stderr


def test_deterministic_is_a_flag_that_xla_knows(python, monkeypatch):
    execution.add_flags(parser := argparse.ArgumentParser())
    jax.devices()  # so that the flag does not reach this process
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    execution.start(parser.parse_args(["--deterministic"]))
    flags = os.environ["XLA_FLAGS"]
    assert "optimization_level=0" in flags and "deterministic_ops=true" in flags
    assert (
        python("-c", "import jax; jax.devices()", environment={"XLA_FLAGS": flags}).returncode == 0
    )

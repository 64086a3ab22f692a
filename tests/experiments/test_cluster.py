"""What JAX is told on a cluster. test_at_scale.py joins real processes."""

import argparse
import os

import jax
import pytest

from experiments._study import execution

FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def slurm(tasks, place=0, node=0):
    ids = {"SLURM_LOCALID": str(place), "SLURM_NODEID": str(node)}
    return {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_STEP_NODELIST": "localhost"} | ids


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (FOUR, []),
        (slurm("1(x4)") | FOUR, []),
        (slurm("2(x4)", 1) | FOUR, [2, 3]),
        (slurm("4(x2),1", 3, 1) | FOUR, [3]),
        (slurm("4(x2),1", 0, 2) | FOUR, []),
        (slurm("4", 3) | {"CUDA_VISIBLE_DEVICES": "3"}, []),
        (slurm("2", 1) | {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, []),
        (slurm("4", 3), [3]),
        (slurm("1") | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"} | FOUR, [0, 1]),
    ],
)
def test_every_gpu_goes_to_one_task(environment, gpus):
    assert execution.own_gpus(environment) == gpus


@pytest.mark.parametrize(
    "environment",
    [
        slurm("1") | {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"},
        {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_SIZE": "1"}
        | {f"OMPI_COMM_WORLD_{x}": "0" for x in ("RANK", "LOCAL_RANK")}
        | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"},
    ],
    ids=["Slurm", "Open MPI"],
)
def test_jax_finds_the_launcher_and_a_lone_task_sees_all_gpus(environment, python, port):
    script = f"""
import jax
from experiments._study.execution import join
join("127.0.0.1:{port}", None, None)
print(jax.process_count(), jax.config.values["jax_cuda_visible_devices"])
"""
    run = python("-c", script, environment=environment)
    assert run.stdout.split()[-2:] == ["1", "all"], run.stderr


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

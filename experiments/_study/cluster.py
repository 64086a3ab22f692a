"""Joins the processes that share a run, and deals a machine's GPUs out among its own."""

import os
import re
import signal
from collections.abc import Mapping


def join(coordinator: str | None, size: int | None, rank: int | None) -> None:
    """JAX finds what is left out: under Slurm or Open MPI, on a TPU pod, or on Kubernetes."""
    import jax

    if size is not None and rank is not None and rank >= size:
        raise ValueError(f"--process-id must be below --num-processes, {size}, not {rank}")
    if coordinator is not None and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise ValueError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    on_terminate = signal.getsignal(signal.SIGTERM)
    # JAX listens on every interface unless told; a run on one machine has no need to.
    local = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            coordinator,
            size,
            rank,
            local_device_ids=own_gpus(os.environ),
            coordinator_bind_address=coordinator if local else None,
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"--distributed could not start ({error}); run it under srun or mpirun, or give "
            "--coordinator, --num-processes and --process-id"
        ) from error
    signal.signal(signal.SIGTERM, on_terminate)  # JAX takes it over, and would ignore it


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """None leaves it to JAX, which gives each task of a launcher one. An empty list takes all."""
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        place, tasks = (int(environment[f"OMPI_COMM_WORLD_LOCAL_{x}"]) for x in ("RANK", "SIZE"))
    elif "SLURM_STEP_TASKS_PER_NODE" in environment:
        # Such as "2(x3),1": three nodes with two tasks each, then a node with one.
        parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
        by_node = [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]
        place, tasks = int(environment["SLURM_LOCALID"]), by_node[int(environment["SLURM_NODEID"])]
    else:
        return None if "SLURM_STEP_NODELIST" in environment else []
    lists = (environment.get(f"{maker}_VISIBLE_DEVICES", "") for maker in ("CUDA", "ROCR"))
    visible = len(re.findall(r"[^,]+", max(lists, key=len)))
    if tasks == 1 or "SLURM_GPUS_PER_TASK" in environment or 0 < visible < tasks:
        return []  # what it can see is its own
    share = max(1, visible // tasks)
    return list(range(place * share, (place + 1) * share))

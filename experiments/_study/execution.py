"""How and where a study runs: the process, the cluster, the shard and the logs.

None of this changes its results beyond rounding. Importing it loads no JAX.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import mmap
import os
import platform
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments._study.settings import add_number
from tsmix._src.console import process
from tsmix._src.console.command import integer, number

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_SLACK_BYTES = 2**28


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="also log the curves, in tensorboard/ under --out",
    )
    group = parser.add_argument_group("running at scale")
    add = group.add_argument
    add(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="run part I of N; I may count from 0 or from 1, and the parts share --out",
    )
    add_number(group, "--checkpoint-seconds", number(0, 1e9), 120.0, "the time between checkpoints")
    add(
        "--deterministic",
        action="store_true",
        help="on a GPU, use only kernels that give the same numbers every time; it is slower",
    )
    add(
        "--distributed",
        action="store_true",
        help="share each run among several processes; under Slurm or Open MPI, or on a TPU "
        "pod, the next three are found",
    )
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--num-processes", type=integer(1), metavar="N", help="how many take part")
    add("--process-id", type=integer(0), metavar="I", help="this one, from 0")


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", text)
    if match is None or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I at most N, such as 3/8")
    return int(match[1]) % int(match[2]), int(match[2])


def start(flags: argparse.Namespace) -> None:
    """Sets JAX up. Call it before anything is computed."""
    cluster = flags.coordinator, flags.num_processes, flags.process_id
    if flags.tensorboard and importlib.util.find_spec("tensorboardX") is None:
        raise ValueError(
            '--tensorboard needs tensorboardX; in the clone, pip install ".[tensorboard]"'
        )
    if flags.deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()
    if flags.distributed:
        join(*cluster)
    elif cluster != (None, None, None):
        raise ValueError("--coordinator, --num-processes and --process-id need --distributed")
    process.start_devices()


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
            local_device_ids=[] if keeps_all_gpus(os.environ) else None,  # [] hides none
            coordinator_bind_address=coordinator if local else None,
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"--distributed could not start ({error}); run it under srun or mpirun, or give "
            "--coordinator, --num-processes and --process-id"
        ) from error
    signal.signal(signal.SIGTERM, on_terminate)  # JAX takes it over, and would ignore it


def keeps_all_gpus(environment: Mapping[str, str]) -> bool:
    """JAX gives a node's i-th task its i-th GPU. That suits no lone task, nor one that sees one."""
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return False
    # Open MPI comes first, since its ranks may inherit the variables of a Slurm step.
    by_slurm = environment.get("SLURM_STEP_TASKS_PER_NODE", "")  # "1(x4)": four nodes, one each
    tasks = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", by_slurm)
    is_alone = re.fullmatch(r"1(\(x\d+\))?", tasks) is not None
    lists = [environment.get(f"{maker}_VISIBLE_DEVICES") for maker in ("CUDA", "ROCR")]
    return is_alone or any(x and "," not in x for x in lists)


def tune_process() -> None:
    """The process-wide settings of the commands that train. Call it before JAX is imported."""
    keep_freed_memory()
    process.tune()


def keep_freed_memory() -> None:
    """XLA frees its work space after every step, and glibc would fault each page in again.

    Call it before threads start.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    threading.Thread(target=_trim_when_grown, args=(libc,), daemon=True).start()


def _trim_when_grown(libc: ctypes.CDLL) -> None:
    """Checkpoints and compilations leave holes, which would add a gigabyte. Steps leave none."""
    settled = 0
    with contextlib.suppress(OSError):  # without /proc
        while True:
            time.sleep(0.5)
            if _resident_bytes() > settled + _SLACK_BYTES:
                libc.malloc_trim(0)
                time.sleep(2)
                settled = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@contextlib.contextmanager
def curve_log(path: Path, so_far: Sequence[Any]) -> Iterator[Callable[[Any], None]]:
    """For TensorBoard. It starts afresh from `so_far`, so a resumed run has each epoch once."""
    from tensorboardX import SummaryWriter

    def log(point: Mapping[str, float]) -> None:
        for name in sorted(point.keys() - {"epoch"}):
            writer.add_scalar(name, point[name], point["epoch"])
        writer.flush()

    shutil.rmtree(path, ignore_errors=True)
    with SummaryWriter(str(path.resolve())) as writer:
        for point in so_far:
            log(point)
        yield log

"""How and where a study runs. None of this changes its results beyond rounding."""

import argparse
import dataclasses
import os
import re

from experiments._study.cluster import join
from tsmix._src.console import process
from tsmix._src.console.command import integer, number

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


@dataclasses.dataclass(frozen=True)
class Execution:
    shard: tuple[int, int]
    checkpoint_seconds: float
    tensorboard: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="also log the curves, in tensorboard/ under --out",
    )
    add = parser.add_argument_group("running at scale").add_argument
    add(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="run part I of N; I may count from 0 or from 1, and the parts share --out",
    )
    add(
        "--checkpoint-seconds",
        type=number(0, 1e9),
        default=120.0,
        metavar="X",
        help="the time between checkpoints (default: 120)",
    )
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


def start(flags: argparse.Namespace) -> Execution:
    """Sets JAX up. Call it before anything is computed."""
    cluster = flags.coordinator, flags.num_processes, flags.process_id
    if flags.deterministic:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()
    if flags.distributed:
        join(*cluster)
    elif cluster != (None, None, None):
        raise ValueError("--coordinator, --num-processes and --process-id need --distributed")
    process.start_devices()
    return Execution(flags.shard, flags.checkpoint_seconds, flags.tensorboard)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", text)
    if match is None or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I at most N, such as 3/8")
    return int(match[1]) % int(match[2]), int(match[2])

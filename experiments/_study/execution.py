"""How and where a study runs. None of this changes its results beyond rounding."""

import argparse
import dataclasses
import os
import re
import signal

from tsmix._src.console.command import integer, number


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
        "--distributed",
        action="store_true",
        help="share each run among several processes; under Slurm, the next three are found",
    )
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--num-processes", type=integer(1), metavar="N", help="how many take part")
    add("--process-id", type=integer(0), metavar="I", help="this one, from 0")


def start(flags: argparse.Namespace) -> Execution:
    """Sets JAX up. Call it before anything is computed."""
    cluster = flags.coordinator, flags.num_processes, flags.process_id
    if flags.distributed:
        _join(*cluster)
    elif cluster != (None, None, None):
        raise ValueError("--coordinator, --num-processes and --process-id need --distributed")
    return Execution(flags.shard, flags.checkpoint_seconds, flags.tensorboard)


def _join(coordinator: str | None, size: int | None, rank: int | None) -> None:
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
            cluster_detection_method="slurm"
            if "SLURM_STEP_NODELIST" in os.environ
            else "deactivate",
            coordinator_bind_address=coordinator if local else None,
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"--distributed could not start ({error}); run it under srun, or give --coordinator, "
            "--num-processes and --process-id"
        ) from error
    signal.signal(signal.SIGTERM, on_terminate)  # JAX takes it over, and would ignore it


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", text)
    if match is None or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I at most N, such as 3/8")
    return int(match[1]) % int(match[2]), int(match[2])

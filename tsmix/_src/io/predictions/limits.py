"""How large a file of predictions may be. Each limit is far above what models produce."""

MAX_LINE = 2**24  # characters
MOST = {"bytes": 2**34, "values": 2**30, "columns": 100_000, "different labels": 10**6}
# Real predictions compress by less than ten. Past this size and ratio a file is refused at once.
_FREE_BYTES, _MAX_RATIO = 2**28, 500


def require(count: int, units: str) -> None:
    if count > MOST[units]:
        raise ValueError(f"it holds over {MOST[units]:,} {units}, the limit")


def require_size(packed: int, unpacked: int) -> None:
    require(unpacked, "bytes")
    if unpacked > max(_FREE_BYTES, _MAX_RATIO * packed):
        raise ValueError(f"it unpacks to over {_MAX_RATIO} times its size, the limit; unpack it")

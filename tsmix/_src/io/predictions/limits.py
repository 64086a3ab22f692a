"""How large a file of predictions may be. Each limit is far above what models produce."""

MAX_BYTES = 2**34  # after decompression
MAX_VALUES = 2**30  # rows times classes
MAX_COLUMNS = 100_000
MAX_LINE = 2**24  # characters
MAX_DISTINCT_LABELS = 10**6
# Real predictions compress by less than ten. Past this size and ratio a file is refused at once.
_FREE_BYTES, _MAX_RATIO = 2**28, 500


def require_size(packed: int, unpacked: int) -> None:
    if unpacked > MAX_BYTES:
        raise ValueError(f"it unpacks to over {MAX_BYTES >> 30} GiB, the limit; split it")
    if unpacked > max(_FREE_BYTES, _MAX_RATIO * packed):
        raise ValueError(
            f"it unpacks to over {_MAX_RATIO} times its size, the limit; store it uncompressed"
        )


def require_values(count: int) -> None:
    if count > MAX_VALUES:
        raise ValueError(f"it holds over {MAX_VALUES:,} values, the limit; split it")


def require_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(f"it has over {MAX_COLUMNS:,} columns, the limit; use .npz")

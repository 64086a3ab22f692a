"""Checkpoints, through Orbax. They hold host arrays, so they open on any number of devices."""

import contextlib
import errno
import glob
import json
import os
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from tsmix._src.core.storage import require_format
from tsmix._src.training.passes import Variables
from tsmix._src.training.step import TrainState

_FORMAT = 1
_KEPT = 2
_METADATA_BYTES = 2**20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How TensorStore reports bytes that are missing, cut short or changed; and a failed request.
_DAMAGE = re.compile(r"^(NOT_FOUND|OUT_OF_RANGE|DATA_LOSS)|Error decoding|ZSTD_\w+\(\) failed")
_FAILURE = re.compile(r"(OS error |os_error_code=')(?!2\b)|RESOURCE_EXHAUSTED|Allocation error")

Settings = dict[str, Any]


class _DamagedError(ValueError):
    """Raised only on evidence that the files are wrong, never because reading them failed."""


def save_variables(path: str | os.PathLike[str], variables: Mapping[str, Any]) -> None:
    """Saves a model's variables as an Orbax checkpoint in a new folder, all or nothing.

    Args:
      path: The folder to make.
      variables: Nested mappings of arrays, such as `state.variables`.

    Raises:
      FileExistsError: If `path` exists.
      OSError: If it cannot be written, as on a full disk.

    Example:
      >>> import tempfile, numpy as np
      >>> from tsmix import training
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     training.save_variables(f"{folder}/weights", {"params": {"bias": np.ones(2)}})
    """
    if Path(path).exists():
        raise FileExistsError(f"{path} exists already; save the variables to a new folder")
    _save(Path(path), {"variables": dict(variables)}, {})


def load_variables(path: str | os.PathLike[str]) -> Variables:
    """Loads a model's variables, on any number of devices.

    Args:
      path: A folder from `save_variables`, or a `step-N` folder from `train`. The latter holds
        batch norm's running averages, so after Mixup it needs `reestimate_batch_stats`.

    Returns:
      The variables, as nested dictionaries of NumPy arrays.

    Raises:
      ValueError: If the folder is damaged, not ours, or of a newer format.
      OSError: If it is missing, or cannot be read just now.

    Example:
      >>> import tempfile, numpy as np
      >>> from tsmix import training
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     training.save_variables(f"{folder}/weights", {"params": {"bias": np.ones(2)}})
      ...     training.load_variables(f"{folder}/weights")
      {'params': {'bias': array([1., 1.])}}
    """
    if not Path(path).is_dir():
        raise FileNotFoundError(f"{path} is not a checkpoint folder")
    return _load(Path(path))[0]["variables"]


def save_state(folder: Path, state: TrainState, settings: Settings) -> None:
    """Adds a checkpoint, and only then drops older ones. The caller holds the folder's lock."""
    _save(folder / f"step-{int(state.step)}", vars(state), settings)
    for old in _newest_first(folder)[_KEPT:]:
        shutil.rmtree(old)


def restore_state(folder: Path, like: TrainState) -> tuple[TrainState, Settings]:
    """The newest undamaged state and its settings; or `like`, if the folder holds none."""
    _remove_unfinished(folder, "step-*")
    damaged: list[tuple[Path, Exception]] = []
    for path in _newest_first(folder):
        try:
            tree, settings = _load(path)
        except _DamagedError as error:
            damaged.append((path, error))
            continue
        state = _as_state(path, tree, like)
        for newer, reason in damaged:
            warnings.warn(f"{reason}; going on from {path.name}", stacklevel=2)
            shutil.rmtree(newer.with_suffix(".damaged"), ignore_errors=True)
            newer.rename(newer.with_suffix(".damaged"))
        return state, settings
    if damaged:
        raise ValueError(f"{damaged[0][1]}; remove {folder} to start again")
    return like, {}


def _remove_unfinished(folder: Path, name: str) -> None:
    """Clears what a killed save left behind."""
    for path in folder.glob(f"{name}.orbax-checkpoint-tmp*"):
        shutil.rmtree(path, ignore_errors=True)


def _newest_first(folder: Path) -> list[Path]:
    paths = [path for path in folder.iterdir() if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: -int(path.name.removeprefix("step-")))


def _save(path: Path, tree: dict[str, Any], settings: Settings) -> None:
    arrays = jax.tree.map(np.asarray, serialization.to_state_dict(tree))
    metadata = {"format": _FORMAT, "settings": settings, "crc32": _checksum(arrays)}
    try:
        _require_room(path.parent, sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)))
        if jax.process_count() > 1:
            _save_without_the_others(path.resolve(), arrays, metadata)
        else:
            with _orbax() as orbax:
                orbax.save(path.resolve(), arrays, custom_metadata=metadata)
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a ValueError
        _remove_unfinished(path.parent, glob.escape(path.name))
        cause = re.search("|".join(map(os.strerror, _NO_ROOM)), str(error))
        raise OSError(
            f"could not write {path} ({cause[0] if cause else _first_line(error)}); "
            "what was saved before is kept"
        ) from error


def _require_room(folder: Path, size: int) -> None:
    """Tries the space out, quotas too: when a write fails, Orbax prints pages of tracebacks."""
    folder.mkdir(parents=True, exist_ok=True)
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as trial:
            try:
                os.posix_fallocate(trial.fileno(), 0, size + _METADATA_BYTES)
            except OSError as error:
                if error.errno in _NO_ROOM:
                    raise


def _save_without_the_others(path: Path, arrays: Any, metadata: dict[str, Any]) -> None:
    """Orbax's v1 save always waits for every process. This writes the same layout through v0."""
    from orbax import checkpoint as v0

    if jax.process_index() != 0:
        raise ValueError("of several processes, only process 0 can save")
    options = v0.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = v0.CompositeCheckpointHandler(
        composite_options=v0.CompositeOptions(multiprocessing_options=options),
        state=v0.PyTreeCheckpointHandler(multiprocessing_options=options),
    )
    with v0.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        state = v0.args.Composite(state=v0.args.PyTreeSave(arrays))
        checkpointer.save(path, args=state, custom_metadata=metadata)


def _load(path: Path) -> tuple[dict[str, Any], Settings]:
    # Orbax reports these two files alike whether they are missing or could not be read just now.
    metadata = _read_index(path, "_CHECKPOINT_METADATA").get("custom_metadata")
    if not isinstance(metadata, dict) or not metadata:
        raise _DamagedError(f"{path} has no tsmix metadata")
    require_format(path, metadata, "a tsmix checkpoint", _FORMAT)
    _read_index(path, "state/_METADATA")
    try:
        with _orbax() as orbax:
            tree = orbax.load(path.resolve())
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises many types, the plain one among them
        causes = list(_causes(error))
        failed = any(
            isinstance(x, OSError | MemoryError) or _FAILURE.search(str(x)) for x in causes
        )
        if failed or not any(_DAMAGE.search(str(x)) for x in causes):
            raise _not_now(path, causes[-1]) from error
        raise _DamagedError(f"{path} cannot be read ({_first_line(error)})") from error
    if "crc32" in metadata and metadata["crc32"] != _checksum(tree):
        raise _DamagedError(f"{path} cannot be read (its checksum is wrong)")
    return tree, metadata["settings"]


def _read_index(path: Path, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads((path / name).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError) as error:
        raise _DamagedError(f"{path} cannot be read ({name} is missing or damaged)") from error
    except OSError as error:
        raise _not_now(path, error) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _not_now(path: Path, cause: BaseException) -> OSError:
    code = re.search(r"(?:Errno |OS error |os_error_code=')(\d+)", str(cause))
    reason = os.strerror(int(code[1])) if code else _first_line(cause) or type(cause).__name__
    return OSError(
        f"could not read {path} ({reason}); it may be whole, so it is kept. "
        "Try again, or move it away if the error stays"
    )


def _checksum(arrays: Any) -> int:
    """Orbax does not notice a changed byte inside an array."""
    checksum = 0
    for leaf in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, checksum)
    return checksum


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax, set to wait for no other process. It is slow to import, so not before it is needed."""
    from orbax.checkpoint import v1 as orbax

    context = orbax.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        yield orbax


def _as_state(path: Path, tree: dict[str, Any], like: TrainState) -> TrainState:
    def shapes(arrays: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(arrays)
        return {jax.tree_util.keystr(key): (leaf.shape, str(leaf.dtype)) for key, leaf in leaves}

    saved = shapes(tree)
    wanted = shapes(serialization.to_state_dict(vars(like)))
    for name in sorted(saved | wanted, reverse=True):  # the variables come first
        if saved.get(name) != wanted.get(name):
            raise ValueError(
                f"{path} is of another model or optimiser: {name} is "
                f"{saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
            )
    fields = serialization.from_state_dict(vars(like), tree)
    return TrainState(**jax.tree.map(jax.numpy.array, fields))


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:300]

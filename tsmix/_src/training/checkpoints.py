"""Checkpoints, through Orbax. They hold host arrays, so they open on any number of devices."""

import contextlib
import errno
import glob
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

from tsmix._src.io.documents import require_format
from tsmix._src.training.forward import Variables
from tsmix._src.training.state import TrainState

_FORMAT = 1
_KEPT = 2
_METADATA_BYTES = 2**20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _UnreadableError(ValueError):
    pass


def save_variables(path: str | os.PathLike[str], variables: Mapping[str, Any]) -> None:
    """Saves a model's variables as an Orbax checkpoint in a new folder, all or nothing."""
    if Path(path).exists():
        raise FileExistsError(f"{path} exists already; save the variables to a new folder")
    _save(Path(path), {"variables": dict(variables)}, {})


def load_variables(path: str | os.PathLike[str]) -> Variables:
    """The variables from `save_variables`, or from a `step-N` folder of `train`."""
    if not Path(path).is_dir():
        raise FileNotFoundError(f"{path} is not a checkpoint folder")
    return _load(Path(path))[0]["variables"]


def save_state(folder: Path, state: TrainState, settings: dict[str, Any]) -> None:
    """Adds a checkpoint, and only then drops older ones. The caller holds the folder's lock."""
    _save(folder / f"step-{int(state.step)}", vars(state), settings)
    for old in _newest_first(folder)[_KEPT:]:
        shutil.rmtree(old)


def restore_state(folder: Path, like: TrainState, settings: dict[str, Any]) -> TrainState | None:
    """The newest state that can be read, or None if the folder holds no checkpoint."""
    unreadable: list[tuple[Path, Exception]] = []
    for path in _newest_first(folder):
        try:
            tree, saved_settings = _load(path)
        except _UnreadableError as error:
            unreadable.append((path, error))
            continue
        for name, value in settings.items():
            if saved_settings.get(name, value) != value:
                raise ValueError(
                    f"{folder} holds a run with another {name} ({saved_settings[name]}, "
                    f"not {value}); use a new checkpoint folder"
                )
        state = _as_state(path, tree, like)
        for damaged, reason in unreadable:
            warnings.warn(f"{reason}; going on from {path.name}", stacklevel=2)
            shutil.rmtree(damaged.with_suffix(".damaged"), ignore_errors=True)
            damaged.rename(damaged.with_suffix(".damaged"))
        return state
    if unreadable:
        raise ValueError(f"{unreadable[0][1]}; remove {folder} to start again")
    return None


def remove_unfinished(folder: Path, name: str = "step-*") -> None:
    """Clears what a killed save left behind."""
    for path in folder.glob(f"{name}.orbax-checkpoint-tmp*"):
        shutil.rmtree(path, ignore_errors=True)


def _newest_first(folder: Path) -> list[Path]:
    paths = [path for path in folder.iterdir() if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: -int(path.name.removeprefix("step-")))


def _save(path: Path, tree: dict[str, Any], settings: dict[str, Any]) -> None:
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
        remove_unfinished(path.parent, glob.escape(path.name))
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


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        with _orbax() as orbax:
            metadata = orbax.metadata(path.resolve()).custom_metadata
            tree = orbax.load(path.resolve())
    except Exception as error:  # Orbax raises many types, the plain one among them
        raise _UnreadableError(f"{path} cannot be read ({_first_line(error)})") from error
    if metadata is None:
        raise _UnreadableError(f"{path} has no tsmix metadata")
    require_format(path, metadata, "a tsmix checkpoint", _FORMAT)
    if "crc32" in metadata and metadata["crc32"] != _checksum(tree):
        raise _UnreadableError(f"{path} cannot be read (its checksum is wrong)")
    return tree, metadata["settings"]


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

    saved, wanted = shapes(tree), shapes(serialization.to_state_dict(vars(like)))
    for name in sorted(saved | wanted, reverse=True):  # the variables come first
        if saved.get(name) != wanted.get(name):
            raise ValueError(
                f"{path} is of another model or optimiser: {name} is "
                f"{saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
            )
    fields = serialization.from_state_dict(vars(like), tree)
    return TrainState(**jax.tree.map(jax.numpy.array, fields))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:300]

"""This project's entries in a TFDS data folder."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

BUILDER, VERSION = "tsmix_images", "1.0.0"


@dataclasses.dataclass(frozen=True)
class Entry:
    root: Path
    name: str
    fingerprint: str  # "official", or a hash of the files: other data never shares an entry

    @property
    def config(self) -> str:
        return f"{re.sub('[^a-z0-9]+', '_', self.name.lower())[:40]}_{self.fingerprint}"

    @property
    def tfds_name(self) -> str:
        return f"{BUILDER}/{self.config}:{VERSION}"

    @contextlib.contextmanager
    def preparing(self) -> Iterator[bool]:
        """Whether the entry is still to be written. A second process waits for the first."""
        folder = self.root / BUILDER / self.config
        if (folder / VERSION).exists():  # TFDS renames a finished entry into place
            yield False
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f".{self.config}.lock")):
            for unfinished in folder.glob("*incomplete*"):
                shutil.rmtree(unfinished)
            yield not (folder / VERSION).exists()

"""Keeping the state of long sampling runs on disk."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from dkjax.files.store import write_atomically


@dataclass(frozen=True)
class Checkpoints:
    """A folder with one file for each run, rewritten every `seconds` and when the run stops.

    A file's name is a digest of the run's key, data and settings, so no run can resume from another's.
    """

    folder: str | os.PathLike[str]
    seconds: float = 10.0

    def read(self, run: str) -> list[np.ndarray] | None:
        if not self._path(run).exists():
            return None
        arrays = safetensors.numpy.load(self._path(run).read_bytes())
        return [arrays[str(index)].copy() for index in range(len(arrays))]

    def write(self, run: str, arrays: list[np.ndarray]) -> None:
        named = {str(index): np.asarray(array, order="C") for index, array in enumerate(arrays)}
        write_atomically(self._path(run), safetensors.numpy.save(named), overwrite=True)

    def clear(self) -> None:
        """Delete the runs' files, and the folder if they were all that it held."""
        for path in Path(self.folder).glob("*.chains"):
            path.unlink()
        with suppress(OSError):
            Path(self.folder).rmdir()

    def _path(self, run: str) -> Path:
        return Path(self.folder) / f"{run}.chains"

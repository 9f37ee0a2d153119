"""Keeping the state of long sampling runs on disk."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dkjax.files.checksums import read_tensors, require_intact, with_checksum
from dkjax.files.writing import DRAFT_PREFIX, write_atomically

_FORMAT = "dkjax checkpoint"


@dataclass(frozen=True)
class Checkpoints:
    """A folder with one file for each run, rewritten every `seconds` and when the run stops.

    A file's name is a digest of the run's key, data and settings, so no run can resume from another's.
    """

    folder: str | os.PathLike[str]
    seconds: float = 10.0

    def read(self, run: str) -> list[np.ndarray] | None:
        path = self._path(run)
        if not path.exists():
            return None
        try:
            tensors, metadata = read_tensors(path, _FORMAT)
            require_intact(tensors, metadata)
        except ValueError as error:
            raise ValueError(f"the checkpoint {path} is damaged; delete it to start that run again") from error
        return [tensors[str(index)].copy() for index in range(len(tensors))]

    def write(self, run: str, arrays: list[np.ndarray]) -> None:
        tensors = {str(index): array for index, array in enumerate(arrays)}
        write_atomically(self._path(run), with_checksum(tensors, {"format": _FORMAT}), overwrite=True)

    def clear(self) -> None:
        """Delete the runs' files, and the folder if they were all that it held."""
        ours = re.compile(rf"[0-9a-f]{{16,}}\.chains|{re.escape(DRAFT_PREFIX)}.*")
        paths = [path for path in Path(self.folder).glob("*") if ours.fullmatch(path.name)]
        for path in paths:
            path.unlink(missing_ok=True)
        if paths:
            with suppress(OSError):
                Path(self.folder).rmdir()

    def _path(self, run: str) -> Path:
        return Path(self.folder) / f"{run}.chains"

"""Reading saved activations, one array at a time."""

from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors


def read_arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            yield path.stem, np.lib.format.open_memmap(path, mode="r")
        elif suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                yield from archive.items()
        elif suffix == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        else:
            raise ValueError("expected a .npy, .npz or .safetensors file")
    except (ValueError, EOFError, BadZipFile, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error

"""Saving results as safetensors files: arrays and JSON, never code."""

import json
import os
from pathlib import Path
from typing import Any

from dkjax.files import tree
from dkjax.files.checksums import Metadata, Tensors, read_tensors, require_intact, with_checksum
from dkjax.files.record import Stored
from dkjax.files.writing import write_atomically

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"  # in the folder that `dkjax fit` writes


def save(result: object, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a network, spectrum, analysis, shrunk model, posterior or `Regressor` to one file.

    The file appears whole or not at all, and an existing one is replaced only with `overwrite=True`.
    """
    write_atomically(Path(path), as_bytes(result), overwrite=overwrite)


def as_bytes(result: object) -> bytes:
    """The content of the file that `save` writes."""
    if tree.record_of(result) is None:
        raise TypeError(f"dkjax cannot save a {type(result).__name__}")
    tensors: Tensors = {}
    root = json.dumps(tree.encode(result, tensors))
    return with_checksum(tensors, {"format": "dkjax", "version": str(FORMAT_VERSION), "tree": root})


def load(path: str | os.PathLike[str], *, like: object = None) -> Any:
    """Read back what `save` wrote. A shrunk model other than a `Network` needs the original's code as `like`."""
    try:
        return tree.build(_stored_result(*read_tensors(Path(path), "dkjax")), like)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _stored_result(tensors: Tensors, metadata: Metadata) -> Stored:
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer dkjax")
    if version != "1" or "sha256" in metadata:
        require_intact(tensors, metadata)
    try:
        stored = tree.decode(json.loads(metadata["tree"]), tensors)
        return tree.checked(tree.from_format_1(stored) if version == "1" else stored)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        # Format 1 has no checksum, so its steps can meet anything.
        raise ValueError(f"it is damaged, or not a dkjax file ({error!r:.200})") from error

"""Saving results as safetensors files: arrays and JSON, never code."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from dkjax.files import tree
from dkjax.files.checksums import Metadata, Tensors, read_tensors, require_intact, with_checksum

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"  # in the folder that `dkjax fit` writes


def save(result: object, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a network, spectrum, analysis, shrunk model, posterior or fitted `Regressor` to one file.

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
    """Read back what `save` wrote. A shrunk Flax model needs the original module as `like`."""
    try:
        return tree.build(_stored_tree(*read_tensors(Path(path))), like)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError) as error:
        raise ValueError(f"cannot load {path}: it is damaged, or not a dkjax file ({error!r})") from error


def _stored_tree(tensors: Tensors, metadata: Metadata) -> object:
    if metadata.get("format") != "dkjax":
        raise ValueError("it was not written by dkjax")
    version = int(metadata["version"])
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer dkjax")
    if version != 1:
        require_intact(tensors, metadata)
    stored = tree.decode(json.loads(metadata["tree"]), tensors)
    return tree.from_format_1(stored) if version == 1 else stored


def write_atomically(path: Path, content: bytes, *, overwrite: bool) -> None:
    """Write beside `path`, then rename, so that a kill or a full disk leaves any earlier file whole."""
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

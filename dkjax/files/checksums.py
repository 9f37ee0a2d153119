"""Safetensors files with a checksum over their tensors and metadata."""

import hashlib
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
import safetensors
import safetensors.numpy

Tensors = dict[str, np.ndarray]
Metadata = dict[str, str]


def with_checksum(tensors: Tensors, metadata: Metadata) -> bytes:
    """The content of a file."""
    tensors = {name: np.asarray(a, order="C") for name, a in tensors.items()}  # safetensors scrambles other layouts
    return safetensors.numpy.save(tensors, metadata | {"sha256": _checksum(tensors, metadata)})


def read_tensors(path: Path, format_name: str) -> tuple[Tensors, Metadata]:
    path.open("rb").close()  # Python's own errors name the path and the cause
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != format_name:  # before reading what may be gigabytes
                raise ValueError("it was not written by dkjax as a saved result, or it is damaged")
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two: a type NumPy lacks
        raise ValueError(f"it is damaged, or not a dkjax file ({error})") from error


def require_intact(tensors: Tensors, metadata: Metadata) -> None:
    if metadata.get("sha256") != _checksum(tensors, metadata):
        raise ValueError("it is damaged (its checksum does not match its content)")


def _checksum(tensors: Tensors, metadata: Metadata) -> str:
    entries = {key: text for key, text in metadata.items() if key != "sha256"}
    layout = {name: [tensor.dtype.name, tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([entries, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()

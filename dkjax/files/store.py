"""Saving results as safetensors files: arrays and JSON, never code."""

import dataclasses
import json
import os
import secrets
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from dkjax.models.adapt import flax_arrays, flax_model

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"  # in the folder that `dkjax fit` writes

# The only classes that a file can name. Their fields are part of the format.
_KINDS = {
    "Analysis": "shrinking.analyze",
    "Encoding": "regression.encoding",
    "Layer": "network.layers",
    "Network": "network.layers",
    "Radii": "network.ball",
    "ErmFit": "training.erm",
    "Regressor": "regression.regressor",
    "RowSample": "spectra.spectrum",
    "Scaling": "regression.encoding",
    "Sizing": "regression.sizing",
    "Spectrum": "spectra.spectrum",
    "Shrunk": "shrinking.shrink",
    "Candidate": "shrinking.search",
    "Calibration": "regression.bayes",
    "Posterior": "posterior.posterior",
    "Verdict": "posterior.verdict",
}


def save(result: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a network, spectrum, analysis, shrunk model, posterior or fitted `Regressor` to one file.

    The file appears whole or not at all, and an existing one is replaced only with `overwrite=True`.
    """
    arrays: dict[str, np.ndarray] = {}
    if _kind(result) is None:
        raise TypeError(f"dkjax cannot save a {type(result).__name__}")
    if _kind(result) == "Shrunk" and _kind(result.model) is None:
        result = dataclasses.replace(result, model=flax_arrays(result.model))
    tree = json.dumps(_encode(result, "", arrays))
    metadata = {"format": "dkjax", "version": str(FORMAT_VERSION), "tree": tree}
    write_atomically(Path(path), safetensors.numpy.save(arrays, metadata), overwrite=overwrite)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read back what `save` wrote. A shrunk Flax model needs the original module as `like`."""
    Path(path).open("rb").close()  # Python's own errors name the path and the cause
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "dkjax":
                raise ValueError("it was not written by dkjax")
            if int(metadata["version"]) > FORMAT_VERSION:
                raise ValueError(f"it has format version {metadata['version']}, which needs a newer dkjax")
            result = _decode(json.loads(metadata["tree"]), file.get_tensor)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(f"cannot load {path}: it is damaged, or not a dkjax file ({error})") from error
    if _kind(result) == "Shrunk" and isinstance(result.model, dict):
        result = dataclasses.replace(result, model=flax_model(like, result.model))
    return result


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


def _kind(value: Any) -> str | None:
    name = type(value).__name__
    return name if type(value).__module__ == f"dkjax.{_KINDS.get(name)}" else None


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return value._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    fields = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if isinstance(fields["random_state"], np.random.RandomState):
        fields["random_state"] = None  # a generator in mid-stream is no setting
    return fields


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    def each(items: Any) -> dict[str, Any]:
        return {key: _encode(item, f"{name}/{key}", arrays) for key, item in items}

    if kind := _kind(value):
        return {"kind": kind, "fields": each(_fields(value).items())}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"names": value.tolist()}
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name] = np.asarray(value, order="C")  # safetensors scrambles any other layout
        return {"jax" if isinstance(value, jax.Array) else "numpy": name}
    if isinstance(value, dict):
        return {"dict": each(value.items())}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": list(each(enumerate(value)).values())}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"dkjax cannot save the {type(value).__name__} at {name}")


def _decode(node: Any, array: Callable[[str], np.ndarray]) -> Any:
    def each(nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: _decode(item, array) for key, item in nodes.items()}

    match node:
        case {"kind": kind, "fields": fields}:
            cls = getattr(import_module(f"dkjax.{_KINDS[kind]}"), kind)
            fields = each(fields)
            fitted = {name: fields.pop(name) for name in list(fields) if name.endswith("_")}
            value = cls(**fields)
            for name, item in fitted.items():
                setattr(value, name, item)
            return value
        case {"names": names}:
            return np.array(names, object)
        case {"numpy": name}:
            return array(name)
        case {"jax": name}:
            return jax.device_put(array(name))
        case {"dict": nodes}:
            return each(nodes)
        case {"tuple": nodes}:
            return tuple(_decode(item, array) for item in nodes)
        case {"list": nodes}:
            return [_decode(item, array) for item in nodes]
    return node

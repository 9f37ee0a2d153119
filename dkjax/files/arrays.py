"""Reading saved activations, one array at a time, also in the small float types that NumPy lacks."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the float8 types)
import numpy as np
import safetensors

_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
# `np.save` cannot name these types. It writes "V1" for all the other 8-bit ones, of which e4m3fn is the usual.
_UNNAMED_TYPES = {"V2": "bfloat16", "f1": "float8_e5m2", "V1": "float8_e4m3fn"}


def read_arrays(path: Path, dtype: str | None = None) -> Iterator[tuple[str, np.ndarray]]:
    """Each array with its name. `dtype` says what the bits mean where they were saved as integers or raw bytes."""
    readers = {".npy": _read_npy, ".npz": _read_npz, ".safetensors": _read_safetensors}
    try:
        if path.suffix.lower() not in readers:
            raise ValueError("expected a .npy, .npz or .safetensors file")
        for name, array in readers[path.suffix.lower()](path):
            if dtype is not None and array.itemsize != np.dtype(dtype).itemsize:
                raise ValueError(f"{name} has {array.itemsize}-byte values, so they are not {dtype}")
            yield name, array if dtype is None else array.view(dtype)
    except (
        ValueError,
        TypeError,
        KeyError,
        SyntaxError,
        EOFError,
        BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_npy(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with path.open("rb") as file:
        dtype, shape, fortran = _npy_header(file)
        yield path.stem, np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _read_npz(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                dtype, shape, fortran = _npy_header(file)
                values = np.frombuffer(file.read(), dtype)
            yield name.removesuffix(".npy"), values.reshape(shape, order="F" if fortran else "C")


def _npy_header(file: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], bool]:
    """NumPy's own reader refuses the header that it writes for float8_e5m2."""
    major, _ = np.lib.format.read_magic(file)
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    header = ast.literal_eval(file.read(min(length, 10_000)).decode())
    dtype = np.dtype(_UNNAMED_TYPES.get(str(header["descr"])[1:], header["descr"]))
    if dtype.hasobject:
        raise ValueError("it holds Python objects, not numbers")
    return dtype, header["shape"], header["fortran_order"]


def _read_safetensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The library checks the file, but its NumPy reader knows no float8."""
    with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in checked.keys():  # noqa: SIM118
            entry = header[name]
            if entry["dtype"] not in _SAFETENSORS_TYPES:
                raise ValueError(f"{name} has the type {entry['dtype']}; save it as floats of 8 bits or more")
            dtype, start = _SAFETENSORS_TYPES[entry["dtype"]], entry["data_offsets"][0]
            yield name, np.memmap(path, dtype, "r", file.tell() + start, tuple(entry["shape"]))

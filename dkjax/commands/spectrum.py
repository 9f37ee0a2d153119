"""`dkjax spectrum`: the spectra of saved activations."""

from pathlib import Path

from dkjax.files.arrays import read_arrays
from dkjax.shrinking.analyze import Analysis
from dkjax.spectra.stream import SpectrumStream


def print_spectra(path: Path, lam: float, axis: int = -1, dtype: str | None = None) -> None:
    layers, assumed = {}, []
    for name, activations in read_arrays(path, dtype):
        stream = SpectrumStream(repr(name))
        stream.add(activations, axis=axis)
        layers[name] = stream.finish()
        if dtype is None and activations.dtype == "float8_e4m3fn" and path.suffix.lower() != ".safetensors":
            assumed.append(name)
    if not layers:
        raise ValueError(f"{path} holds no arrays")
    print(Analysis(layers, lam))
    if assumed:
        print(
            f"Read as float8_e4m3fn, since the file names no type: {', '.join(assumed)}. Give another with --dtype."
        )

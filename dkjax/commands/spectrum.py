"""`dkjax spectrum`: the spectra of saved activations."""

from pathlib import Path

from dkjax.files.arrays import read_arrays
from dkjax.shrinking.analyze import Analysis
from dkjax.spectra.stream import SpectrumStream


def print_spectra(path: Path, lam: float) -> None:
    layers = {}
    for name, activations in read_arrays(path):
        stream = SpectrumStream(repr(name))
        stream.add(activations)
        layers[name] = stream.finish()
    if not layers:
        raise ValueError(f"{path} holds no arrays")
    print(Analysis(layers, lam))

"""`dkjax spectrum` reads activations as people save them."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from dkjax.commands.spectrum import print_spectra
from dkjax.files.arrays import read_arrays

WRITERS = {
    "npy": np.save,
    "npz": lambda path, a: np.savez_compressed(path, mlp=a),
    "safetensors": lambda path, a: save_file({"mlp": np.ascontiguousarray(a)}, path),
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("dtype", ["float64", "int8", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_type_is_read_exactly_and_a_cut_file_is_refused(suffix, dtype, tmp_path, random):
    a, path = (9 * random.standard_normal((16, 50))).astype(dtype).T, tmp_path / f"mlp.{suffix}"
    WRITERS[suffix](path, a)
    ((name, found),) = read_arrays(path)
    assert (name, found.dtype, found.tolist()) == ("mlp", a.dtype, a.tolist())
    for length in (0, 30, 200):
        WRITERS[suffix](path, a)
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(ValueError, match="cannot read"):
            list(read_arrays(path))


def test_axis_and_dtype(tmp_path, random, capsys):
    a = np.einsum("nkhw,kc->nchw", random.standard_normal((50, 3, 2, 2)), random.standard_normal((3, 16)))
    np.save(tmp_path / "conv.npy", a.astype(ml_dtypes.bfloat16).view(np.uint16))
    print_spectra(tmp_path / "conv.npy", 1e-3, axis=1, dtype="bfloat16")
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == ["conv", "16", "0", "3"]
    with pytest.raises(ValueError, match="2-byte values, so they are not float32"):
        print_spectra(tmp_path / "conv.npy", 1e-3, dtype="float32")


def test_a_guessed_float8_type_is_named(tmp_path, random, capsys):
    np.save(tmp_path / "mlp.npy", random.standard_normal((50, 16)).astype(ml_dtypes.float8_e4m3fn))
    print_spectra(tmp_path / "mlp.npy", 1e-3)
    assert "Read as float8_e4m3fn" in capsys.readouterr().out

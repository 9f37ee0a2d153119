import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import dkjax as dk


@pytest.fixture(scope="module")
def network():
    return dk.init_network(jax.random.key(0), (3, 7, 5, 1), activation="leaky_relu")


def test_uneven_widths_reload_in_a_new_process(network, tmp_path):
    transposed = jax.tree.map(np.asfortranarray, network)
    dk.save(transposed, tmp_path / "net")
    script = "import sys, numpy, dkjax as dk; print(*dk.forward(dk.load(sys.argv[1]), numpy.eye(3)).ravel())"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "net"], text=True)
    np.testing.assert_allclose(np.array(printed.split(), float), dk.forward(network, np.eye(3)).ravel(), rtol=1e-6)


def test_a_spectrum_keeps_its_float64_digits(tmp_path, random):
    spectrum = dk.spectrum(100 + random.standard_normal((50, 8)))
    dk.save(spectrum, tmp_path / "spectrum")
    assert dk.load(tmp_path / "spectrum").dof_range(0.1) == spectrum.dof_range(0.1)


def test_an_existing_file_is_replaced_only_when_asked_and_never_by_half(network, tmp_path, monkeypatch):
    path = tmp_path / "net"
    path.write_bytes(b"earlier")
    with pytest.raises(FileExistsError):
        dk.save(network, path)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        dk.save(network, path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
    dk.save(network, path, overwrite=True)
    assert dk.load(path).sizes == network.sizes


def test_damaged_foreign_and_newer_files_are_named(network, tmp_path):
    path = tmp_path / "net"
    dk.save(network, path)
    unknown = {"format": "dkjax", "version": "1", "tree": '{"kind": "Popen", "fields": {}}'}
    for content, message in [
        (path.read_bytes()[:-9], "damaged"),
        (b"a,b\n1,2\n", "not a dkjax file"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not written by dkjax"),
        (safetensors.numpy.save({"w": np.ones(2)}, {"format": "dkjax", "version": "99"}), "newer dkjax"),
        (safetensors.numpy.save({"w": np.ones(2)}, unknown), "not a dkjax file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            dk.load(path)

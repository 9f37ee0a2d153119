"""Several devices, and several hosts, give what one device gives."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.runtime import jobs


@pytest.fixture(scope="module")
def alone():
    return jobs.over_rows(jax.device_put) | jobs.over_chains(None)


def check(alone, tmp_path, *launches):
    command, environment = [sys.executable, "-m", "tests.runtime.jobs"], os.environ | {"JAX_PLATFORMS": "cpu"}
    files = [tmp_path / f"{rank}.npz" for rank in range(len(launches))]
    processes = [
        subprocess.Popen([*command, file, *arguments], cwd=Path(__file__).parents[2], env=environment)
        for file, arguments in zip(files, launches, strict=True)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    rows = jobs.ACTIVATIONS[jobs.USED].astype(float)
    for file in files:
        with np.load(file) as found:
            assert found["devices"] == 4
            assert found["complaint"] == alone["complaint"] == "x holds a NaN or an infinity in row 170, column 0"
            np.testing.assert_allclose(found["covariance"], np.cov(rows.T, bias=True), atol=1e-4)
            for name in ("covariance", "mean", "dof", "fit", "unmasked", "draws"):
                np.testing.assert_allclose(found[name], alone[name], rtol=1e-4, atol=1e-4, err_msg=name)
            assert found["draws"].std(axis=1).max() > 1e-3  # the chains moved by more than the tolerance


def test_four_devices(alone, tmp_path):
    check(alone, tmp_path, ["4"])
    with np.load(tmp_path / "0.npz") as found:
        for name, expected in jobs.in_other_layouts(jax.make_mesh((1,), ("rows",))).items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)


def test_two_processes_with_two_devices_each(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    check(alone, tmp_path, ["2", address, "0"], ["2", address, "1"])

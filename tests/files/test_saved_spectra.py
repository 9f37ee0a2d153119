"""A saved spectrum holds no row, and gives what it gave before."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import dkjax as dk
from tests.files.test_releases import SAVED, X


@pytest.mark.parametrize("shape", [(60, 32), (3000, 32), (12, 50, 32)])
def test_ranges_and_doubts_survive_without_the_rows(shape, random, tmp_path):
    a = (random.standard_normal(shape) / np.arange(1, 33)).astype("f")
    a.reshape(-1, 32)[7] *= 300
    spectrum = dk.spectrum([a, a])
    dk.save(spectrum, tmp_path / "saved")
    loaded, content = dk.load(tmp_path / "saved"), (tmp_path / "saved").read_bytes()
    assert not any(row[:2].tobytes() in content for row in a.reshape(-1, 32))
    assert sum(array.size for array in load_file(tmp_path / "saved").values()) < 32 * 32 + 32 + 150
    assert repr(loaded) == repr(spectrum)
    for lam in np.geomspace(spectrum.resolution, 1e4 * spectrum.trace, 17):
        found, expected = loaded.dof_range(lam), spectrum.dof_range(lam)
        assert (found[:3], found.doubt) == (pytest.approx(expected[:3], rel=1e-4), expected.doubt)


def test_format_1_gives_the_leave_one_out_value_of_its_rows():
    rows = X.astype(float)
    for lam in (1e-4, 0.07, 3.0):
        h = np.diag(rows @ np.linalg.solve(rows.T @ rows + 40 * lam * np.eye(2), rows.T))
        high = dk.load(SAVED / "v1" / "spectrum.safetensors").dof_range(lam).high
        assert high == pytest.approx(min(np.sum(h / (1 - h)), 2), rel=1e-5)

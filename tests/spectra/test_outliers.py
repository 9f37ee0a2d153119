"""A few rows or units that hold the trace are named, and ordinary layers raise no alarm."""

import jax
import numpy as np
import pytest

import dkjax as dk
from tests import oracles


@pytest.fixture(scope="module")
def trained():
    x = np.random.default_rng(0).standard_normal((3000, 8)).astype("f")
    y = np.abs(x[:, 0]) + np.sin(x[:, 1])
    return dk.fit_erm(jax.random.key(0), x, y, hidden=(32, 32), radii=dk.Radii(4.0, 2.0), steps=500).network, x


@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_one_large_row_is_named_at_any_lam(factor, random):
    a = oracles.planted(random, 5000, np.arange(1, 257) ** -2.0)
    a[1234] *= factor
    spectrum = dk.spectrum(np.split(a, 5))
    assert "row 1234 holds" in repr(spectrum)
    with pytest.warns(dk.UnresolvedWarning, match="row 1234 holds"):
        spectrum.dof(1e-4 * spectrum.trace)
    assert "row 1234 holds" in spectrum.dof_range(spectrum.resolution).doubt
    with pytest.raises(ValueError, match=r"below what float32 sums resolve.*row 1234 holds"):
        spectrum.dof_range(1e-6)


def test_massive_activations_are_named_by_unit_and_position(random):
    a = random.standard_normal((40, 64, 32))
    a[:, 0, [5, 20]] = np.array([2000, 500]) * np.linspace(1, 0.9, 40)[:, None]
    rows, units = dk.spectrum(a).outliers
    assert (rows.number, rows.largest[:2], units.largest) == (40, ["(0, 0)", "(1, 0)"], ["5", "20"])
    assert rows.share == pytest.approx(np.sum(a[:, 0] ** 2) / np.sum(a**2))
    assert units.share == pytest.approx(np.sum(a[..., [5, 20]] ** 2) / np.sum(a**2))


def test_analyze_names_the_row_with_a_missing_value_code(trained):
    network, x = trained
    x = x.copy()
    x[2500, 1] = -9999
    assert repr(dk.analyze(network, x)).count("row 2500 holds") == 2


def test_analyze_counts_copies_once(trained):
    network, x = trained
    assert "10 rows are too few" in repr(dk.analyze(network, np.tile(x[:10], (300, 1)), lam=1e-6))


def test_ordinary_layers_raise_no_alarm(trained, random):
    network, x = trained
    normal = random.standard_normal((3000, 32))
    layers = [
        *oracles.layer_inputs(network, x)[1:-1],
        normal + 100,
        normal + 100 * random.standard_normal(32),
        normal * np.arange(1, 33) ** -1.5,
        normal * (random.random((3000, 1)) < 0.02),
        np.maximum(normal - 2, 0),
    ]
    spectra = [*map(dk.spectrum, layers), *dk.analyze(network, x).layers.values()]
    assert [spectrum.outliers for spectrum in spectra] == [()] * 9


def test_scaling_a_rare_large_unit_back_clears_the_alarm(random):
    a, scales = random.standard_normal((1000, 32)), np.append(1e-3, np.ones(31))
    a[:, 0] = 3000 * (np.arange(1000) < 3)
    assert len(dk.spectrum(a).outliers) == 2
    assert dk.spectrum(a).scaled(scales).outliers == ()

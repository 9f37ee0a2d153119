import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dkjax as dk
from tests import oracles


def test_low_rank_activations_at_a_large_scale(random):
    a = (1000 * random.standard_normal((500, 3)) @ random.standard_normal((3, 64))).astype("f")
    mu, streamed = dk.gram_eigenvalues(a), dk.spectrum(a)
    assert min(mu.min(), streamed.eigenvalues.min()) >= 0
    assert dk.degrees_of_freedom(mu, 1.0) == pytest.approx(3, abs=0.01)
    assert streamed.dof(1e-5 * streamed.trace) == pytest.approx(3, abs=0.01)
    assert streamed.dof(streamed.resolution) == pytest.approx(3, abs=0.5)
    with pytest.raises(ValueError, match="below what float32 sums resolve"):
        streamed.dof(1e-3)


@pytest.mark.parametrize("share", [1e-4, 1e-6, 1e-8])
def test_a_mean_of_a_hundred_deviations(share, random):
    a = oracles.planted(random, 8192, np.arange(1, 65) ** -3.0)
    a = (a + 100 * a.std(axis=0)).astype("f")
    lam = share * oracles.eigenvalues(a).sum()
    expected = pytest.approx(oracles.dof(a, lam), rel=1e-3)
    assert dk.degrees_of_freedom(dk.gram_eigenvalues(a), lam) == expected
    assert dk.spectrum(np.split(a, 32)).dof(lam, "sample") == expected


@given(st.integers(0, 2**31 - 1), st.integers(0, 24))
def test_merged_moments_are_those_of_the_masked_rows(seed, cut):
    random = np.random.default_rng(seed)
    a, used = 5 + random.standard_normal((24, 5)), np.append(True, random.random(23) < 0.7)
    first = np.arange(24) < cut
    parts = [
        dk.Moments.zeros(5).update(np.where(used[:, None], a, np.nan), used & part) for part in (first, ~first)
    ]
    rows, mean, covariance = jax.jit(dk.Moments.merge)(*parts).finalize()
    assert rows == used.sum()
    np.testing.assert_allclose(mean, a[used].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(covariance, np.cov(a[used].T, bias=True), atol=1e-5)


def test_tiles_cover_a_wide_layer(random):
    a = random.standard_normal((40, 777))
    np.testing.assert_allclose(dk.Moments.zeros(777).update(a).finalize()[2], np.cov(a.T, bias=True), atol=1e-5)


def test_sums_keep_digits_that_float32_drops():
    """After 2^25 rows, a float32 count or sum no longer feels one more."""
    start = dk.Moments.zeros(1).update(np.array([[-1.0], [1.0]]), np.full(2, 2.0**24))
    total = jax.lax.fori_loop(0, 1000, lambda _, moments: moments.update(np.ones((1, 1))), start)
    rows, mean, covariance = total.finalize()
    assert rows == 2**25 + 1000
    assert covariance[0, 0] + mean[0] ** 2 == pytest.approx(1, abs=1e-7)

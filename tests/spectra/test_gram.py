import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dkjax as dk
from tests import oracles


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
def test_gram_and_its_eigenpairs_match_numpy(shape, random):
    a, b = random.standard_normal(shape), random.standard_normal((3, shape[1]))
    np.testing.assert_allclose(dk.gram(a, b), a @ b.T, atol=1e-5)
    np.testing.assert_allclose(dk.gram_eigenvalues(a), oracles.eigenvalues(a), rtol=1e-5)
    mu, vectors = map(np.asarray, dk.gram_eigh(a))
    np.testing.assert_allclose((vectors * mu) @ vectors.T, a @ a.T / len(a), atol=1e-5)


@pytest.mark.parametrize("shape", [(10**6, 4), (4, 10**6)])
def test_the_larger_matrix_is_never_formed(shape):
    program = dk.gram_eigh.lower(jax.ShapeDtypeStruct(shape, "float32")).as_text()
    assert "1000000x4" in program or "4x1000000" in program
    assert "1000000x1000000" not in program


@given(st.lists(st.floats(0, 1e3), min_size=5, max_size=5), st.floats(1e-3, 1e3))
def test_degrees_of_freedom_is_equation_5(mu, lam):
    lams = np.array([lam, 2 * lam])
    expected = [sum(m / (m + value) for m in mu) for value in lams]
    np.testing.assert_allclose(dk.degrees_of_freedom(np.array(mu), lams), expected, atol=1e-5)


def test_at_zero_lam_it_is_the_rank():
    assert dk.degrees_of_freedom(np.array([2.0, 1e-9, 0.0]), 0.0) == 2


def test_leverage_scores_match_the_resolvent(random):
    a = random.standard_normal((30, 8)) * np.arange(8)
    second = a.T @ a / 30
    expected = np.diag(second @ np.linalg.inv(second + 2 * np.eye(8)))
    np.testing.assert_allclose(dk.leverage_scores(a, 2.0), expected, atol=1e-5)
    np.testing.assert_allclose(dk.spectrum(a).leverage(2.0), expected, atol=1e-5)

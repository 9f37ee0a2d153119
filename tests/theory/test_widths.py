import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkjax import theory
from dkjax.network.ball import Radii

RANKS = np.arange(1.0, 201)
decays = st.floats(0.2, 0.9)
lam_for_width = jax.jit(theory.lam_for_width)
balanced_widths = jax.jit(theory.balanced_widths)


def dof(mu, lam):
    return np.sum(mu / (mu + float(lam)))


def eq_9(mu, lam):
    return 5 * dof(mu, lam) * np.log(32 * dof(mu, lam) / 0.1)


@given(decays, st.integers(1, 1000), st.sampled_from([1e-9, 1.0, 1e9]))
def test_lam_for_width_inverts_eq_9(s, width, unit):
    mu = unit * RANKS ** (-1 / s)
    assert width * (1 - 1e-4) < eq_9(mu, lam_for_width(mu, width)) <= width
    assert dof(mu, lam_for_width(mu, width, oversampling=20.0)) == pytest.approx(width / 20, rel=1e-4)


def test_lam_stops_at_the_resolution_when_the_width_covers_the_rank():
    assert 1e-10 < lam_for_width(1.0 * (RANKS <= 2), 1000) < 1e-9


@given(decays, decays, st.floats(2, 9), st.floats(0.5, 3))
def test_balance_solves_eq_10_in_each_layer(first, second, digits, norm):
    spectra, n, variance = [RANKS ** (-1 / first), RANKS ** (-1 / second)], 10**digits, 0.3
    found = balanced_widths(spectra, Radii(np.array([7.0, norm, 2.0]), 0.0), n=n, variance=variance)
    kappas = [4 * (4 / 0.9) * norm**2 * 2**2, 4 * 2**2]
    for mu, kappa, width, lam, count in zip(spectra, kappas, *jax.device_get(found), strict=True):
        assert kappa * lam == pytest.approx(variance * eq_9(mu, lam) ** 2 / n, rel=1e-4)
        assert width == pytest.approx(eq_9(mu, lam) + 0.5, abs=0.501)
        assert count == pytest.approx(dof(mu, lam), rel=1e-5)


def test_balance_reproduces_the_closed_forms():
    a, s, n = 2.0, 0.4, 1e6
    problem = theory.Problem((3, 1, 1), theory.class_radii(Radii(1.5, 0.0)), 1.0, n, 0.5)
    variance = 0.5**2 + (4 / 0.9 * 1.5**2) ** 2

    def balance(**rule):
        return theory.balanced_widths([lambda lam: (a / lam) ** s], Radii(1.5, 0.0), n=n, variance=variance, **rule)

    @jax.jit
    def pairs():
        deep = balance(oversampling=1.0).lam, theory.polynomial_lam(problem, a, s)
        return deep, (balance(oversampling=np.log(n) ** 2, inputs=3).lam[0], theory.kernel_lam(problem, a, s))

    for solved, closed in pairs():
        np.testing.assert_allclose(solved, closed, rtol=1e-4)


def test_balance_is_free_of_units_unlike_the_printed_eq_10():
    spectra = [RANKS**-2, RANKS**-3]
    plain = balanced_widths(spectra, Radii(np.ones(3), 0.0), n=1e5, variance=0.3)
    # The same function, with the last hidden layer's activations 100 times larger.
    scaled = balanced_widths(
        [spectra[0], 1e4 * spectra[1]], Radii(np.array([1, 100, 0.01]), 0.0), n=1e5, variance=0.3
    )
    assert plain.widths.tolist() == scaled.widths.tolist()
    printed = [min(m for m in range(1, 2000) if m >= eq_9(unit * spectra[1], m**2 / 1e5)) for unit in (1, 1e4)]
    assert printed[1] > 3 * printed[0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one spectrum for each hidden layer"):
        theory.balanced_widths([RANKS, RANKS], Radii(1.0, 0.0), n=10, variance=1.0, inputs=2)
    with pytest.raises(ValueError, match="dof must be at least 0"):
        theory.sufficient_width(-1.0)

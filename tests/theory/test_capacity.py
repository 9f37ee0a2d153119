"""The bounds on F hold on random networks and are attained by aligned ones; the printed forms fail."""

import math
from itertools import pairwise

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from dkjax import theory
from dkjax.network.ball import Radii

SIZES = (3, 4, 2, 1)
radius_lists = st.lists(st.floats(0.1, 4), min_size=3, max_size=3).map(np.array)


@jax.jit
def growth(radii, reach):
    return theory.sup_bound(SIZES, radii, reach), theory.sensitivity_bound(SIZES, radii, reach)


def evaluate(layers, x):
    for index, (weight, bias) in enumerate(layers):
        x = (np.maximum(x, 0) if index else x) @ weight + bias
    return x[..., 0]


def with_norm(block, norm):
    return block * norm / np.linalg.norm(block)


def on_surface(draw, radii):
    return [
        (with_norm(draw(shape), weight), with_norm(draw(shape[1]), bias))
        for shape, weight, bias in zip(pairwise(SIZES), *radii, strict=True)
    ]


@given(st.integers(0, 999), radius_lists, radius_lists, st.floats(0.1, 4))
def test_sup_and_sensitivity_bounds_hold(seed, weight, bias, reach):
    random, radii = np.random.default_rng(seed), Radii(weight, bias)
    sup, sensitivity = growth(radii, reach)
    # Mostly positive weights come near the bounds, where a mistake would show.
    first, second = (on_surface(lambda shape: random.normal(1, 0.7, shape), radii) for _ in range(2))
    x = np.array([with_norm(row, reach) for row in random.normal(1, 1, (50, 3))])
    eps = max(np.linalg.norm(a - b) for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True))
    assert np.abs(evaluate(first, x)).max() <= sup
    assert np.abs(evaluate(first, x) - evaluate(second, x)).max() <= sensitivity * eps


@given(radius_lists, radius_lists, st.floats(0.1, 4))
def test_aligned_networks_attain_both(weight, bias, reach):
    x, eps = with_norm(np.ones(3), reach), 1e-7
    top = evaluate(on_surface(np.ones, (weight, bias)), x)
    moved = evaluate(on_surface(np.ones, (weight - eps, bias - eps)), x)
    np.testing.assert_allclose(growth(Radii(weight, bias), reach), [top, (top - moved) / eps], rtol=2e-5)


def test_printed_lemma_1_fails_for_several_inputs():
    output = evaluate([(np.full((4, 1), 0.5), 0), (np.ones((1, 1)), 0)], np.ones(4))
    printed = 1.0**2 * 1.0  # Rbar^L D_x
    assert printed < output
    assert theory.sup_bound((4, 1, 1), Radii(1.0, 0.0), math.sqrt(4)) == pytest.approx(output)


def test_printed_eq_20_forgets_the_biases():
    def output(eps):
        return evaluate([(np.array([[1 - eps]]), 10 - eps)] * 2, np.ones(1))

    slope, printed = (output(0) - output(1e-7)) / 1e-7, 2 * 1 + 2
    assert printed < slope
    assert theory.sensitivity_bound((1, 1, 1), Radii(1.0, 10.0), 1.0) == pytest.approx(slope, rel=1e-5)


def test_printed_bernstein_tail_fails_for_large_deviations():
    # f* - f is 2 Rinf with probability 0.001, and otherwise 0. Here Rinf = 1 and delta1^2 = (1 - delta) lam.
    n, u, bias = 1000, 9, 0.004
    problem = theory.Problem((1, 1, 1), Radii(1.0, 0.0), 1.0, n, 1.0, lam=2 * bias, delta=0.5)
    found, bound = jax.jit(lambda: (theory.delta1(problem), theory.bernstein_bound(problem, u)))()
    assert found**2 == pytest.approx(bias, rel=1e-5)
    assert math.exp(-n * bias * u**2 / 11) < binom.sf(1 + u, n, 0.001) < bound


def test_printed_lower_tail_constant_fails():
    # g is 2 Rinf with probability 0.01; the event: its sample mean square is at most half the true one.
    n, chance = 10_000, 0.01
    exponent, tail = n * 4 * chance, binom.cdf(n * chance / 2, n, chance)
    assert math.exp(-exponent / 11) < tail < math.exp(-exponent / 32)


def test_eq_13_needs_its_constant():
    dof = np.sum(1 / (1 + 0.01 * np.arange(1.0, 1e6) ** 2))
    assert (1 / 0.01) ** 0.5 < dof < jax.jit(theory.power_law_dof_bound)(1.0, 0.5, 0.01) < dof + 1


def test_printed_eq_9_can_ask_for_no_units():
    assert 5 * 1e-3 * math.log(32 * 1e-3 / 0.1) < 0
    assert jax.jit(theory.sufficient_width)(np.array([0, 1e-3, 1e12])).tolist() == [1, 1, 2**31 - 1]


def test_printed_table_1_forgets_to_square():
    teacher, lam = Radii(10.0, 0.0), np.array([0.01])
    assert jax.jit(theory.approximation_bound)(teacher, lam) ** 2 > 10 * (2 * 10.0 * lam[0])


@jax.jit
def line_class(eps):
    """`w x + b` with |w|, |b|, |x| <= 1: the sup distance between two members is |dw| + |db|."""
    arguments = (1, 1), Radii(1.0, 1.0), 1.0, eps
    return theory.log_covering_bound(*arguments), theory.log_prior_mass_bound(*arguments)


@pytest.mark.parametrize("eps", [0.05, 0.3, 1.0, 20.0])
def test_covering_and_prior_mass_against_brute_force(eps):
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), axis=-1).reshape(-1, 2)
    left, packed = grid, 0
    while len(left):
        left, packed = left[np.abs(left - left[0]).sum(axis=1) > eps], packed + 1
    corner_mass = np.mean(np.abs(grid - 1).sum(axis=1) <= eps)
    covering, mass = line_class(eps)
    assert math.log(packed) <= covering <= math.log(packed) + 2.5
    assert mass <= math.log(corner_mass) <= mass + 1.5


def test_printed_eq_22_can_claim_a_mass_above_one():
    assert -2 * math.log(2 * 2 / 20) > 0 == line_class(20.0)[1]

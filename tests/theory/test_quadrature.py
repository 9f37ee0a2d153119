"""Theorem 1's construction, checked in float64 NumPy."""

from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkjax import theory
from dkjax.network.layers import Layer, Network
from tests.oracles import layer_inputs

DEEP, DEEP_WIDTHS = (3, 24, 16, 2), (60, 40)
X = np.random.default_rng(0).uniform(-1, 1, (64, 3))
KEY = jax.random.key(0)


def random_network(seed, sizes):
    random = np.random.default_rng(seed)
    layers = [Layer(random.normal(0, m**-0.5, (m, k)), random.normal(0, 0.2, k)) for m, k in pairwise(sizes)]
    return Network(tuple(layers))


def build(teacher, key=KEY, **settings):
    return jax.device_get(theory.build_quadrature(key, teacher, X, DEEP_WIDTHS, **settings))


def assert_meets_eqs_6_and_7(teacher, built):
    for (weight, bias), *radii in zip(built.network.layers, *built.radii, strict=True):
        assert np.linalg.norm(weight) <= radii[0]
        assert np.linalg.norm(bias) <= radii[1] * (1 + 1e-6)
    error = np.linalg.norm(layer_inputs(teacher, X)[-1] - layer_inputs(built.network, X)[-1]) / len(X) ** 0.5
    assert built.error == pytest.approx(error, rel=1e-3, abs=1e-6)
    assert error <= built.delta1 + 1e-7


@given(st.integers(0, 999), st.floats(0.1, 0.9))
def test_meets_eqs_6_to_8_when_the_widths_meet_eq_9(seed, delta):
    # Each layer fails 1,000 draws with probability below (1 - delta / 2)^1000 < 1e-22.
    teacher = random_network(seed, DEEP)
    built = build(teacher, jax.random.key(seed), delta=delta, max_draws=1000)
    assert built.wide_enough and built.conditions_hold and built.network.hidden == DEEP_WIDTHS
    np.testing.assert_allclose(5 * built.dof * np.log(32 * built.dof / delta), DEEP_WIDTHS, rtol=1e-4)
    assert_meets_eqs_6_and_7(teacher, built)
    sup = 1.0  # Eq. 8 as printed, with D_x
    for weight, bias in zip(*built.radii, strict=True):
        sup = weight * sup + bias
    assert np.linalg.norm(layer_inputs(built.network, np.sign(X))[-1], axis=1).max() <= sup


@given(st.integers(0, 999))
def test_each_layer_is_the_ridge_fit_on_its_sources(seed):
    teacher = random_network(seed, DEEP)
    built, seen = build(teacher, jax.random.key(seed)), layer_inputs(teacher, X)
    sources, scales = [*built.sources, np.arange(2)], [*built.scales, np.ones(2)]
    np.testing.assert_allclose(layer_inputs(built.network, X)[1], seen[1][:, sources[0]] * scales[0], atol=1e-6)
    for index, lam in enumerate(built.lam):
        a, (weight, bias) = seen[index + 1][:, sources[index]] * scales[index], teacher.layers[index + 1]
        targets = (seen[index + 1] @ weight)[:, sources[index + 1]] * scales[index + 1]
        ridge = np.linalg.solve(a.T @ a + len(X) * lam * np.eye(a.shape[1]), a.T @ targets)
        np.testing.assert_allclose(built.network.layers[index + 1].weight, ridge, atol=1e-5)
        wanted = bias[sources[index + 1]] * scales[index + 1]
        np.testing.assert_allclose(built.network.layers[index + 1].bias, wanted, atol=1e-6)


def test_rescaling_the_teachers_units_changes_nothing():
    teacher, gains = random_network(1, DEEP), np.geomspace(1e-3, 1e3, 24)
    (w1, b1), (w2, b2), last = teacher.layers
    rescaled = Network((Layer(w1 * gains, b1 * gains), Layer(w2 / gains[:, None], b2), last))
    for one, other in zip(*(jax.tree.leaves(build(net).network) for net in (teacher, rescaled)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_dead_units_are_never_drawn_and_a_dead_layer_is_exact():
    first, *rest = random_network(2, DEEP).layers
    half_dead = Network((Layer(first.weight, np.r_[np.full(12, -99.0), first.bias[12:]]), *rest))
    assert build(half_dead).sources[0].min() >= 12
    dead = Network((Layer(first.weight, np.full(24, -99.0)), *rest))
    built = build(dead)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(built.network))
    assert built.conditions_hold
    assert_meets_eqs_6_and_7(dead, built)


# One hidden layer of disjoint units: 28 copies of the first and one each of four more. Row i fires unit i.
OWNERS = np.r_[np.zeros(28, int), 1, 2, 3, 4]
COPIES = Network((Layer(np.eye(5)[:, OWNERS], np.zeros(32)), Layer(np.ones((32, 1)), np.zeros(1))))
KEYS = jax.random.split(KEY, 400)


@partial(jax.jit, static_argnames="sampling")
def many(lam, max_draws, sampling="leverage"):
    settings = {"lam": lam, "max_draws": max_draws, "sampling": sampling}
    return jax.vmap(lambda key: theory.build_quadrature(key, COPIES, np.eye(5), (12,), **settings))(KEYS)


def test_units_are_drawn_by_leverage_or_uniformly():
    mu = np.array([28, 1, 1, 1, 1]) / 32
    shares = mu / (mu + 0.01)
    leverage, uniform = (jax.device_get(many(0.01, 1, sampling)) for sampling in ("leverage", "uniform"))
    for built, wanted in [(leverage, shares / shares.sum()), (uniform, mu)]:
        # 4,800 draws: by Hoeffding a share is 0.04 out with probability below 1e-6.
        np.testing.assert_allclose(np.bincount(OWNERS[built.sources[0]].ravel()) / 4800, wanted, atol=0.04)
    # Leverage draws usually reach all five directions, and uniform ones rarely do.
    assert np.median(leverage.error) < 0.7 * np.median(uniform.error)


def test_conditions_are_the_proofs():
    built = jax.device_get(many(0.01, 1))
    mu = np.array([28, 1, 1, 1, 1]) / 32
    p = mu / (mu + 0.01) / np.sum(mu / (mu + 0.01))
    np.testing.assert_allclose(built.weight_ratio[:, 0], 0.9 * (mu / p)[OWNERS[built.sources[0]]].mean(1), 1e-4)
    # The ridge problem splits by direction. Each holds a share mu of R^2, and is sampled at `counts / (m p)`.
    counts = np.array([np.bincount(OWNERS[sources], minlength=5) for sources in built.sources[0]])
    minima = np.sum(mu * 0.01 * mu / (mu * counts / (12 * p) + 0.01), axis=1)
    np.testing.assert_allclose(built.ridge_ratio[:, 0], minima / (4 * 0.01), rtol=1e-4)
    np.testing.assert_allclose(built.delta1, 2 * (32 / 5**0.5) * 0.01**0.5, rtol=1e-5)


def test_narrow_widths_say_so_and_keep_the_best_draw():
    once, often = (jax.device_get(many(1e-6, draws)) for draws in (1, 3))
    assert not often.wide_enough.any()
    assert 0 < once.conditions_hold.mean() < often.conditions_hold.mean() < 1
    violations = [np.maximum(built.weight_ratio, built.ridge_ratio)[:, 0] for built in (once, often)]
    assert np.all(violations[1] <= violations[0])
    assert np.all(often.draws[once.conditions_hold] == 1) and np.all(often.draws[~often.conditions_hold] == 3)
    passed = np.asarray(often.conditions_hold)
    assert np.all(often.error[passed] <= often.delta1[passed])
    assert np.any(often.error[~passed] > often.delta1[~passed])


def test_teacher_radii_meet_assumption_1():
    network = random_network(3, (3, 5, 4, 1))
    radii = jax.jit(theory.teacher_radii)(network)
    before = np.full(3, 1 / 3)
    for index, (weight, bias) in enumerate(network.layers):
        after = (np.sum(weight**2, axis=0) / np.sum(weight**2) + bias**2 / np.sum(bias**2)) / 2
        h = weight / np.sqrt(after) / (np.sqrt(before) if index else before)[:, None]
        assert radii.weight[index] == pytest.approx(np.sqrt(before @ h**2).max(), rel=1e-5)
        assert radii.bias[index] == pytest.approx(np.abs(bias / np.sqrt(after)).max(), rel=1e-5)
        before = after


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"widths": (4,)}, "each of the 2 hidden layers"),
        ({"widths": (4, 0)}, "positive integers"),
        ({"lam": 0.0}, "lam must be positive"),
        ({"lam": 0.1, "oversampling": 2}, "not both"),
        ({"sampling": "greedy"}, "'leverage' or 'uniform'"),
        ({"x": np.where(X > 0.9, np.nan, X)}, "NaN"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        theory.build_quadrature(KEY, random_network(0, DEEP), **({"x": X, "widths": (4, 4)} | change))

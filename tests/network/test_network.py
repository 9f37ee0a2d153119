import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dkjax as dk
from dkjax.network.ball import norms
from dkjax.network.rescaling import balanced, rescale
from tests import oracles

SIZES = (3, 7, 5, 2)
init = jax.jit(dk.init_network, static_argnums=1, static_argnames="activation")
project = jax.jit(dk.project)
seeds = st.integers(0, 2**31 - 1)


@pytest.mark.parametrize("activation", list(oracles.SLOPES))
def test_forward_and_activations_match_numpy(activation, random):
    network, x = init(jax.random.key(0), SIZES, activation=activation), random.standard_normal((9, 3))
    *hidden, output = oracles.layer_inputs(network, x)[1:]
    np.testing.assert_allclose(dk.forward(network, x), output, atol=1e-5)
    for found, expected in zip(dk.activations(network, x), hidden, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert network.parameters == sum(leaf.size for leaf in jax.tree.leaves(network))


@given(seeds, st.floats(0, 6, width=32), st.floats(0, 0.5, width=32))
def test_each_block_is_projected_onto_its_own_ball(seed, weight, bias):
    network = init(jax.random.key(seed), SIZES)
    limits = [weight, bias, 2 * weight, bias, weight / 2, bias]
    projected = project(network, dk.Radii(np.array(limits[::2]), bias))
    for before, after, radius in zip(*map(jax.tree.leaves, (network, projected)), limits, strict=True):
        before = np.asarray(before, float)
        np.testing.assert_allclose(after, before * min(1, radius / np.linalg.norm(before)), atol=1e-5)


def test_projection_has_a_gradient_at_zero():
    zero = jax.tree.map(np.zeros_like, init(jax.random.key(0), SIZES))
    gradient = jax.jit(jax.grad(lambda net: dk.project(net, dk.Radii(1.0, 1.0)).layers[0].weight.sum()))(zero)
    np.testing.assert_array_equal(gradient.layers[0].weight, 1)


@given(seeds)
def test_canonical_form_keeps_the_function_and_forgets_the_units_scales(seed):
    random = np.random.default_rng(seed)
    network, x = init(jax.random.key(seed), SIZES), random.standard_normal((50, 3))
    scrambled = jax.jit(rescale)(network, [np.exp(2 * random.standard_normal(m)) for m in network.hidden])
    one, other = dk.canonical(network, x), dk.canonical(scrambled, x)
    np.testing.assert_allclose(dk.forward(other, x), oracles.forward(network, x), atol=1e-4)
    for a, b in zip(dk.activations(one, x), dk.activations(other, x), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)
        assert np.sum(np.square(a)) / len(x) == pytest.approx(1, rel=1e-4)


def test_balancing_keeps_the_function_and_lowers_the_norms(random):
    network, x = init(jax.random.key(0), SIZES), random.standard_normal((50, 3))
    even = balanced(jax.jit(rescale)(network, [np.exp(3 * random.standard_normal(m)) for m in network.hidden]))
    np.testing.assert_allclose(dk.forward(even, x), oracles.forward(network, x), atol=1e-4)
    assert np.sum(np.square(norms(even))) < np.sum(np.square(norms(network)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: dk.forward(net, np.ones((2, 4))), "rows of 3 inputs"),
        (lambda net: dk.project(net, dk.Radii((1.0, 2.0), 1.0)), "each of the 3 layers"),
        (lambda net: dk.project(net, dk.Radii(-1.0, 1.0)), "zero or positive"),
        (lambda net: dk.Network(net.layers, "tanh"), "activation must be"),
        (lambda net: dk.init_network(jax.random.key(0), (3, 0, 1)), "positive integers"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(init(jax.random.key(0), SIZES))

"""What holds for the whole API."""

import subprocess
import sys
from operator import itemgetter

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import dkjax as dk
from tests import oracles

SIZES, RADII = (3, 6, 2), dk.Radii(1.0, 0.1)


def fit(key, network, x, optimizer):
    return dk.fit_erm(
        key, x, x[:, :2], init=network, radii=RADII, steps=3, batch_size=4, optimizer=optimizer
    ).network


PURE = {
    "forward": lambda key, net, x: dk.forward(net, x),
    "activations": lambda key, net, x: dk.activations(net, x),
    "init_network": lambda key, net, x: dk.init_network(key, SIZES),
    "project": lambda key, net, x: dk.project(net, RADII),
    "canonical": lambda key, net, x: dk.canonical(net, x),
    "gram": lambda key, net, x: dk.gram(x),
    "gram_eigh": lambda key, net, x: abs(dk.gram_eigh(x)[1]),
    "degrees_of_freedom": lambda key, net, x: dk.degrees_of_freedom(dk.gram_eigenvalues(x), 0.1),
    "leverage_scores": lambda key, net, x: dk.leverage_scores(x, 0.1),
    "Moments": lambda key, net, x: dk.Moments.zeros(3).update(x),
    "sample_prior": lambda key, net, x: dk.sample_prior(key, SIZES, RADII),
    "fit_erm": lambda key, net, x: fit(key, net, x, "auto"),
    "fit_erm with a new optimiser": lambda key, net, x: fit(key, net, x, optax.adam(0.01)),
}


@pytest.fixture(scope="module")
def cases():
    """Two sets of arguments of one shape, stacked."""
    keys, x = jax.random.split(jax.random.key(0)), np.random.default_rng(0).standard_normal((2, 10, 3), "f")
    return keys, jax.vmap(lambda key: dk.init_network(key, SIZES))(keys), x


@pytest.mark.parametrize("name", PURE)
def test_the_core_compiles_once_and_gives_the_same_under_jit_and_vmap(name, cases):
    first, second = (jax.tree.map(itemgetter(index), cases) for index in range(2))
    results = [PURE[name](*first)]
    with oracles.compilations() as names:
        results.append(PURE[name](*second))
    assert names == []
    with oracles.compilations() as names:
        together = jax.jit(jax.vmap(PURE[name]))(*cases)
    assert names  # so compilations are being counted
    chex.assert_trees_all_close(together, jax.tree.map(lambda *leaves: np.stack(leaves), *results), atol=1e-4)


@pytest.mark.parametrize("name", ["init_network", "sample_prior", "fit_erm"])
def test_keys_of_another_generator_are_taken_and_used(name, cases):
    _, network, x = jax.tree.map(itemgetter(0), cases)
    results = [PURE[name](jax.random.key(seed, impl="rbg"), network, x) for seed in (0, 0, 1)]
    first, again, other = (result.layers[0].weight for result in results)
    assert np.array_equal(first, again) and not np.allclose(first, other)


def test_a_model_keeps_its_own_generators_keys():
    rngs, x = nnx.Rngs(jax.random.key(0, impl="rbg")), np.random.default_rng(0).standard_normal((400, 3), "f")
    dropout = nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.relu, dropout, nnx.Linear(8, 1, rngs=rngs))
    small = dk.shrink(model, x, keep=0.5, tune=False).model
    assert small.layers[2].rngs.key[...] == dropout.rngs.key[...]


def test_importing_loads_nothing_and_no_name_starts_a_backend():
    script = """
import sys, dkjax, dkjax.commands.main
assert not {"jax", "numpy", "pandas"} & set(sys.modules)
for name in dkjax.__all__:
    getattr(dkjax, name)
import jax
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert jax.device_count("cpu") == 3 and not jax.config.jax_enable_x64
"""
    subprocess.run([sys.executable, "-c", script], check=True)

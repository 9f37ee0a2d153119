"""What holds for the whole API."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import dkjax as dk

SIZES, RADII = (3, 6, 2), dk.Radii(1.0, 0.1)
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
    "fit_erm": lambda key, net, x: dk.fit_erm(key, x, x[:, :2], init=net, radii=RADII, steps=3).network,
}


@pytest.mark.parametrize("name", PURE)
def test_the_core_works_under_jit_and_vmap_and_traces_once(name, random):
    keys, x = jax.random.split(jax.random.key(0)), random.standard_normal((2, 10, 3)).astype("f")
    inputs = keys, jax.vmap(lambda key: dk.init_network(key, SIZES))(keys), x
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(PURE[name], n=1))
    each = [jitted(*jax.tree.map(lambda leaf, index=index: leaf[index], inputs)) for index in range(2)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    chex.assert_trees_all_close(jax.jit(jax.vmap(PURE[name]))(*inputs), stacked, atol=1e-4)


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

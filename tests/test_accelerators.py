"""What can be checked of GPUs and TPUs without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dkjax as dk
from dkjax.models.model import read_model
from dkjax.posterior import predictive, samplers, sampling
from dkjax.posterior.density import Architecture, Problem
from dkjax.shrinking.sensitivities import _pulled_back, _stretches
from dkjax.spectra.device_rows import _gather, measure_batch
from tests import oracles

X = np.random.default_rng(0).standard_normal((64, 3)).astype("f")
Y, RADII = np.abs(X[:, :1]), dk.Radii(2.0, 1.0)


def problem(x):
    ones = jnp.ones(1)
    return Problem(
        x, jnp.asarray(Y), jnp.ones(len(x)), None, None, ones, ones, Architecture((3, 4, 1), "relu", True)
    )


def chains(sampler):
    def advance(key, x):
        first = samplers.start(key, jnp.zeros(problem(x).dimension))
        return samplers.advance(first, problem(x), samplers.Settings(5, 8), sampler, 2)

    return advance


def intervals(key, x):
    draws, _ = jax.vmap(problem(x).unpack)(jax.random.normal(key, (5, problem(x).dimension)))
    return predictive.observation_quantiles(draws, x, jnp.array([0.1, 0.9]))


def streaming(key, x):
    rows, used = jnp.tile(x, (200, 1)), jnp.ones(12_800, bool)
    return (
        dk.Moments.zeros(3).update(rows, used),
        measure_batch(None, dk.Moments.zeros(3), rows, used),
        _gather(None, rows, jnp.arange(8)),
    )


def flax_gradients():
    module = nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)), nnx.gelu, nnx.Linear(8, 2, rngs=nnx.Rngs(1)))
    model = read_model(module, X)
    ((segment, weights, layers),) = _stretches(model, X, model.params)
    return lambda key, x: _pulled_back(segment, tuple(layers.values()), True, [x], weights, [x[:, :2]])


PROGRAMS = {
    "moments": lambda: streaming,
    "eigenvalues": lambda: lambda key, x: dk.leverage_scores(dk.gram(x), 0.1),
    "blockwise": lambda: lambda key, x: dk.fit_erm(key, x, Y, hidden=(32,), radii=RADII, batch_size=8).risk,
    "soap": lambda: lambda key, x: dk.fit_erm(key, x, Y, hidden=(4,), radii=RADII, optimizer="soap").risk,
    "nuts": lambda: chains("nuts"),
    "mclmc": lambda: chains("mclmc"),
    "intervals": lambda: intervals,
    "flax": flax_gradients,
}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_core_lowers_as_one_vmapped_program_with_full_float32_products(name, platform):
    program, keys = PROGRAMS[name](), jax.random.split(jax.random.key(0))
    batched = jax.jit(lambda keys, x: jax.tree.leaves(jax.vmap(program)(keys, x)))
    module = jax.export.export(batched, platforms=[platform])(keys, np.stack([X, X])).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products and all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(r"[<x]f64>|callback", module)


def test_an_accelerator_runs_all_chains_at_once(monkeypatch):
    monkeypatch.setattr(sampling, "has_accelerator", lambda: True)
    with oracles.compilations() as names:
        posterior = dk.sample_posterior(jax.random.key(0), X, Y, hidden=(4,), warmup=30, draws=20, effort=32)
    assert names.count("jit(advance_together)") == 1 and "jit(advance)" not in names
    np.testing.assert_allclose(posterior.predict(X), Y, atol=0.1)

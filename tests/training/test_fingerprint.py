"""Equal Optax optimisers share a compiled program, and no others do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dkjax as dk
from dkjax.training.fingerprint import fingerprint

PARAMS = {"weight": np.ones((3, 2), "f"), "bias": np.ones(2, "f")}


def from_table(rate):
    """A schedule that hides its setting in the middle of a long constant, inside a `jit` of its own."""
    table = jnp.ones(5000).at[2500].set(rate)
    return optax.sgd(jax.jit(lambda step: table[step]))


def from_python(rate):
    return optax.sgd(lambda step: jax.pure_callback(lambda: np.float32(rate), jax.ShapeDtypeStruct((), "f")))


@pytest.mark.parametrize(
    ("build", "setting", "other"),
    [
        (optax.adam, 0.1, float(np.nextafter(np.float32(0.1), np.float32(1)))),
        (lambda eps: optax.adam(0.1, eps=eps), 1e-30, 2e-30),
        (lambda nesterov: optax.sgd(0.1, 0.9, nesterov), False, True),
        (lambda steps: optax.sgd(optax.cosine_decay_schedule(0.1, steps)), 100, 101),
        (lambda bias: optax.adamw(0.1, mask={"weight": True, "bias": bias}), False, True),
        (optax.inject_hyperparams(optax.sgd), 0.1, 0.2),  # these two differ only in their first state
        (lambda seed: optax.noisy_sgd(0.1, key=seed), 0, 1),
        (from_table, 1.0, 2.0),
    ],
)
def test_any_setting_tells_optimisers_apart_and_nothing_else_does(build, setting, other):
    first = fingerprint(build(setting), PARAMS)
    assert fingerprint(build(setting), PARAMS) == first
    assert fingerprint(build(other), PARAMS) != first


def one_step(optimizer):
    """From zero, on the one row (1, 1), the gradient of the squared error is -2."""
    start, one = dk.Network((dk.Layer(np.zeros((1, 1), "f"), np.zeros(1, "f")),)), np.ones((1, 1))
    fit = dk.fit_erm(jax.random.key(0), one, one, init=start, radii=dk.Radii(9, 9), steps=1, optimizer=optimizer)
    return fit.network.layers[0].weight[0, 0]


@pytest.mark.parametrize("build", [optax.sgd, from_python])
def test_each_fit_takes_its_own_optimisers_step(build):
    assert [one_step(build(rate)) for rate in (0.25, 0.5, 0.25)] == [0.5, 1, 0.5]


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # `vmap` widens the state, which then cannot be reused
def test_a_setting_may_be_traced():
    sweep = jax.vmap(lambda rate: one_step(optax.sgd(rate)))
    assert sweep(jnp.array([0.25, 0.5])).tolist() == [0.5, 1]
    assert sweep(jnp.array([1.0, 2.0])).tolist() == [2, 4]

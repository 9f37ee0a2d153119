from functools import partial

import jax
import numpy as np
import optax
import pytest
from scipy.optimize import brentq

import dkjax as dk
from dkjax.network.ball import norms
from dkjax.network.resizing import resized
from dkjax.training.descent import descend
from tests import oracles

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    x = random.standard_normal((200, 4)) * [3, 1, 0.5, 0.2]
    x -= x.mean(axis=0)
    return x, x @ [0.3, 1, -2, 3] + 0.1 * random.standard_normal(200)


def constrained_least_squares(x, y, radius):
    """Ridge regression, with the penalty at which the weight's norm is the radius."""

    def ridge(penalty):
        return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)

    return ridge(brentq(lambda penalty: np.linalg.norm(ridge(penalty)) - radius, 0, 1e6))


def linear_fit(table, **options):
    return dk.fit_erm(KEY, *table, hidden=(), radii=dk.Radii(1.0, 1.0), steps=2000, **options)


@pytest.mark.parametrize("optimizer", ["blockwise", "soap"])
def test_it_solves_a_problem_with_a_known_constrained_optimum(table, optimizer):
    fit = linear_fit(table, optimizer=optimizer)
    np.testing.assert_allclose(fit.network.layers[0].weight[:, 0], constrained_least_squares(*table, 1), atol=3e-3)
    assert fit.stationarity < 0.02
    assert (fit.binding.weight[0], fit.binding.bias[0]) == (True, False)


def test_projected_adam_does_not_and_stationarity_shows_it(table):
    fit = linear_fit(table, optimizer=optax.adam(optax.linear_schedule(0.03, 0, 2000)))
    assert np.abs(fit.network.layers[0].weight[:, 0] - constrained_least_squares(*table, 1)).max() > 0.1
    assert fit.stationarity > 0.2


def test_vmap_over_seeds_and_radii_stays_in_each_class(table):
    x, y = table
    radii = np.array([0.5, 1.0, 3.0], "f")

    def fit(key, radius):
        return dk.fit_erm(key, x, y, hidden=(8,), radii=dk.Radii(radius, radius), steps=400, batch_size=16)

    fits = jax.jit(jax.vmap(fit))(jax.random.split(KEY, 3), radii)
    assert np.all(np.diff(fits.risk) < 0)
    assert np.all(np.asarray(jax.vmap(norms)(fits.network)) <= radii[:, None] * (1 + 1e-5))
    last = jax.tree.map(lambda leaf: leaf[-1], fits.network)
    assert fits.risk[-1] == pytest.approx(np.mean((oracles.forward(last, x)[:, 0] - y) ** 2), rel=1e-3)


@pytest.mark.parametrize("batch_size", [None, 32])
def test_masked_rows_have_no_say(table, batch_size):
    x, y = table
    used = np.arange(200) % 3 > 0
    options = {"mask": used, "batch_size": batch_size, "optimizer": "blockwise"}
    clean, spoiled = (
        linear_fit((x, y), **options),
        linear_fit((x, np.where(used, y, 1e3)[:, None]), **options),
    )
    np.testing.assert_array_equal(clean.network.layers[0].weight, spoiled.network.layers[0].weight)
    assert clean.risk == spoiled.risk


def test_padding_units_stay_empty_and_twenty_fits_compile_once(table):
    start = resized(dk.init_network(KEY, (4, 3, 3, 1)), (8, 8))
    with oracles.compilations() as names:
        for radius in np.linspace(1, 3, 20):
            fit = dk.fit_erm(KEY, *table, init=start, radii=dk.Radii(radius, radius), steps=100)
    assert names.count("jit(_descend)") == 1
    assert fit.risk < 0.1 * fit.losses[0]
    assert [np.count_nonzero(layer.weight) for layer in fit.network.layers] == [12, 9, 3]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the deadlock is in the CPU's kernels")
def test_vmap_never_batches_an_eigendecomposition_which_could_deadlock(table):
    fit = jax.jit(jax.vmap(lambda key: dk.fit_erm(key, *table, hidden=(8,), radii=dk.Radii(1.0, 1.0)).risk))
    calls = [line for line in fit.lower(jax.random.split(KEY, 3)).as_text().splitlines() if "syevd" in line]
    assert calls and all("tensor<3x" not in line for line in calls)


def test_bad_rows_are_named(table):
    x, y = table[0].copy(), table[1]
    with pytest.raises(ValueError, match=r"y must be \(200,\)"):
        linear_fit((x, y[:-1]))
    x[7, 2] = np.inf
    with pytest.raises(ValueError, match="row 7, column 2"):
        linear_fit((x, y))


def test_stepping_from_the_host_gives_what_the_compiled_loop_gives(monkeypatch):
    x = np.linspace(-1, 1, 64, dtype="f")[:, None]
    options = {"hidden": (4,), "radii": dk.Radii(2.0, 1.0), "steps": 20, "batch_size": 8, "optimizer": "blockwise"}
    looped = dk.fit_erm(jax.random.key(0), x, np.abs(x), **options)
    monkeypatch.setattr("dkjax.training.erm.descend", partial(descend, step_by_step=True))
    np.testing.assert_allclose(
        dk.fit_erm(jax.random.key(0), x, np.abs(x), **options).losses, looped.losses, rtol=1e-3
    )

"""Fitting networks to a teacher's data, for the experiments on learning rates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import dkjax as dk
from dkjax.network.ball import norms

TEST_ROWS = 20_000


def keys(seed, count):
    return jax.random.split(jax.random.key(seed), count)


def test_inputs(teacher):
    return teacher.sample_inputs(jax.random.key(2**31), TEST_ROWS)


def excess_risk(teacher, network):
    x = test_inputs(teacher)
    return jnp.mean((dk.forward(network, x) - teacher(x)) ** 2)


def signal(teacher):
    """The standard deviation of the teacher's output."""
    return float(jnp.std(teacher(test_inputs(teacher))))


def small_teacher():
    """A 4-4-1 network with orthogonal units, and a class that holds it with room to spare."""
    first = dk.Layer(2 * jnp.eye(4), jnp.array([0.3, -0.3, 0.1, -0.1]))
    network = dk.Network((first, dk.Layer(jnp.array([[1.0], [-1.0], [1.0], [-1.0]]), jnp.zeros(1))))
    return dk.theory.finite_teacher(jax.random.key(0), network), dk.Radii(1.5 * norms(network).weight, 1.0)


@partial(jax.jit, static_argnames=("most", "hidden", "steps"))
def erm_over_seeds(teacher, seeds, n, sigma, radii, most, hidden, steps):
    """Fit `n` of `most` rows, so that every `n` shares one program.

    Returns each seed's excess risk, and its training risk less the teacher's.
    """

    def one(key):
        data_key, fit_key = jax.random.split(key)
        (x, y), used = teacher.sample(data_key, most, sigma), jnp.arange(most) < n
        fit = dk.fit_erm(fit_key, x, y, hidden=hidden, radii=radii, steps=steps, batch_size=256, mask=used)
        return excess_risk(teacher, fit.network), fit.risk - jnp.mean((y - teacher(x))[:, 0] ** 2, where=used)

    return jax.vmap(one)(seeds)


def posterior_distances(teacher, key, n, sigma, radii, hidden, draws):
    """The posterior mean's excess risk, each draw's distance to the teacher, and the R-hat."""
    data_key, chain_key = jax.random.split(key)
    options = {"hidden": hidden, "radii": radii, "sigma": sigma, "chains": 2, "warmup": draws, "draws": draws}
    posterior = dk.sample_posterior(chain_key, *teacher.sample(data_key, n, sigma), effort=64, **options)
    x = test_inputs(teacher)[:4096]
    misses = jax.vmap(jax.vmap(lambda network: dk.forward(network, x) - teacher(x)))(posterior.networks)
    used = np.array([reason is None for reason in posterior.verdict.left_out])
    distances = np.sqrt(np.mean(np.square(misses), axis=(2, 3)))[used].ravel()
    return np.mean((posterior.predict(x) - teacher(x)) ** 2), distances, posterior.verdict.r_hat

"""Each Kolmogorov-Smirnov test here has a false-alarm rate of 1e-4."""

import jax
import numpy as np
import numpyro
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dkjax as dk
from dkjax.posterior.prior import from_balls, to_balls


@pytest.mark.parametrize("d", [1, 2, 30, 10_000])
def test_draws_are_uniform_on_the_ball(d):
    draw = jax.jit(jax.vmap(lambda key: dk.sample_prior(key, (d, 1), dk.Radii(3.0, 1.0)).layers[0].weight[:, 0]))
    weights = np.asarray(draw(jax.random.split(jax.random.key(0), 1000)), float)
    lengths = np.linalg.norm(weights, axis=1)
    assert lengths.max() <= 3
    assert stats.kstest((lengths / 3) ** d, "uniform").pvalue > 1e-4
    cosines = weights.sum(axis=1) / lengths / d**0.5
    if d == 1:
        assert stats.binomtest(int(np.sum(cosines > 0)), 1000).pvalue > 1e-4
    else:
        assert stats.kstest((1 + cosines) / 2, stats.beta((d - 1) / 2, (d - 1) / 2).cdf).pvalue > 1e-4


@given(st.integers(0, 2**31 - 1), st.sampled_from([0.0, 0.3, 1.0]))
def test_any_point_of_the_ball_has_coordinates(seed, depth):
    block = np.random.default_rng(seed).standard_normal((3, 2)).astype("f")
    block *= 2 * depth / np.linalg.norm(block)
    radii = np.array([2.0], "f")
    np.testing.assert_allclose(to_balls(from_balls([block], radii), [(3, 2)], radii)[0], block, atol=1e-5)


def test_the_prior_in_a_model_of_ones_own_with_a_sampled_radius():
    def model():
        dk.ball_prior("w", (2, 2), numpyro.sample("radius", numpyro.distributions.LogNormal()))

    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=5000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = jax.device_get(mcmc.get_samples())
    shares = np.linalg.norm(draws["w"], axis=(1, 2)) / draws["radius"]
    assert shares.max() <= 1
    assert stats.kstest(shares[::10] ** 4, "uniform").pvalue > 1e-4

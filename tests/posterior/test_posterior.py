"""Moments are judged at 4.5 Monte Carlo standard errors, and distributions at a false-alarm rate of 1e-4."""

import inspect
import threading
from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy import stats
from scipy.special import logsumexp, softmax

import dkjax as dk
from dkjax.posterior import chains, sampling
from dkjax.posterior.verdict import judge
from experiments.calibration import ranks
from tests import oracles

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 8)[:, None]
Y = 2 * np.maximum(X[:, 0], 0)  # steeper than the balls allow
TINY = {"hidden": (2,), "radii": dk.Radii(1.0, 0.5), "sigma": 0.4}


def standard_error(draws):
    return draws.std(axis=(0, 1)) / np.sqrt(effective_sample_size(np.asarray(draws, float)))


@pytest.fixture(scope="module")
def posterior():
    return dk.sample_posterior(KEY, X, Y, **TINY, warmup=200, draws=1500)


@pytest.fixture(scope="module")
def weighted_prior():
    """Importance sampling from a prior drawn by rejection from a cube: values, and their weights."""
    random, count = np.random.default_rng(0), 400_000

    def disc(radius):
        points = random.uniform(-radius, radius, (2 * count, 2))
        return points[np.linalg.norm(points, axis=1) <= radius][:count]

    w1, b1, w2, b2 = disc(1), disc(0.5), disc(1), random.uniform(-0.5, 0.5, (count, 1))
    f = np.einsum("dru,du->dr", np.maximum(X * w1[:, None] + b1[:, None], 0), w2) + b2
    return summaries(f, w1), softmax(-np.sum((f - Y) ** 2, axis=1) / (2 * 0.4**2))


def summaries(f, first_weight):
    ends = f[..., [0, -1]]
    return np.concatenate([ends, ends**2, np.sum(first_weight**2, axis=-1, keepdims=True)], axis=-1)


def outputs(posterior, x):
    return np.asarray(jax.vmap(jax.vmap(lambda network: dk.forward(network, x)))(posterior.networks))[..., 0]


@pytest.mark.parametrize(("sampler", "bias"), [("nuts", 0), ("mclmc", 0.01)])
def test_moments_match_importance_sampling_where_the_ball_binds(weighted_prior, sampler, bias):
    posterior = dk.sample_posterior(KEY, X, Y, **TINY, sampler=sampler, warmup=200, draws=1500)
    values, weights = weighted_prior
    expected = weights @ values
    assert expected[-1] > 0.7  # 0.5 under the prior
    drawn = summaries(outputs(posterior, X), posterior.networks.layers[0].weight[:, :, 0])
    error = np.hypot(standard_error(drawn), np.sqrt(weights**2 @ (values - expected) ** 2))
    assert np.all(np.abs(drawn.mean(axis=(0, 1)) - expected) < 4.5 * error + bias)
    assert drawn[..., -1].max() <= 1
    assert posterior.verdict.status == "converged"


@pytest.mark.parametrize("d", [1, 10_000])
def test_with_no_data_the_sampler_draws_from_the_prior(d):
    options = {"hidden": (), "radii": dk.Radii(2.0, 1.0), "sigma": 1.0, "chains": 2, "draws": 300}
    prior = dk.sample_posterior(KEY, np.empty((0, d)), np.empty(0), **options)
    weights = prior.networks.layers[0].weight[..., 0].astype(float)
    lengths = np.linalg.norm(weights, axis=-1)
    assert lengths.max() <= 2
    uniform, cosine = (lengths / 2) ** d, weights.sum(axis=-1) / lengths
    for values, expected in [(uniform, 1 / 2), (uniform**2, 1 / 3), (cosine, 0)]:
        assert abs(values.mean() - expected) < 4.5 * standard_error(values)


def test_simulation_based_calibration():
    found = ranks(KEY, (2, 3, 1), rows=10, simulations=200, draws=19, thinning=5)
    assert stats.chisquare(np.bincount(found[:, 0] // 4, minlength=5)).pvalue > 1e-4
    assert stats.chisquare(np.bincount(found[:, -1] // 4, minlength=5)).pvalue > 1e-4


def test_predictions_are_those_of_the_mixture(posterior):
    f = outputs(posterior, X).reshape(-1, len(X)).astype(float)
    np.testing.assert_allclose(posterior.predict(X)[:, 0], f.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(posterior.std(X)[:, 0], np.sqrt(f.var(axis=0) + 0.4**2), atol=1e-4)
    expected = logsumexp(stats.norm.logpdf(Y, f, 0.4), axis=0, b=1 / len(f))
    np.testing.assert_allclose(posterior.log_likelihood(X, Y), expected, atol=1e-4)
    ends = zip(posterior.interval(X, 0.8), posterior.interval(X, 0.8, of="mean"), (0.1, 0.9), strict=True)
    for observation, mean, level in ends:
        np.testing.assert_allclose(stats.norm.cdf(observation[:, 0], f, 0.4).mean(axis=0), level, atol=1e-4)
        np.testing.assert_allclose(mean[:, 0], np.quantile(f, level, axis=0), atol=1e-4)


def test_each_draws_degree_of_freedom(posterior):
    network = jax.tree.map(lambda leaf: leaf[0, 7], posterior.networks)
    (a,) = dk.activations(dk.canonical(network, X), X)
    assert posterior.dof(X, lam=0.01)[7, 0] == pytest.approx(oracles.dof(a, 0.01), abs=1e-3)


def test_prediction_works_in_small_chunks(posterior, monkeypatch):
    """Memory is that of one chunk, whatever the number of rows."""
    shapes = set()
    monkeypatch.setattr("dkjax.posterior.predictive.mean", lambda draws, rows: shapes.add(rows.shape) or rows)
    assert len(posterior.predict(np.zeros((100_000, 1)))) == 100_000
    assert shapes == {(256, 1)}


@pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing")
def test_export_to_arviz(posterior):
    arviz = pytest.importorskip("arviz", reason="ArviZ is optional")
    exported = posterior.to_arviz(X, Y)
    assert float(arviz.rhat(exported, var_names=["prediction"])["prediction"].max()) < 1.05
    assert exported["log_likelihood"]["y"].shape == (4, 1500, 8)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_a_killed_run_resumes_to_the_same_draws(generator, tmp_path):
    key, options = jax.random.key(0, impl=generator), TINY | {"warmup": 25, "draws": 32}
    checkpoints, seen = dk.Checkpoints(tmp_path, seconds=0), []

    def kill(stage, done):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dk.sample_posterior(key, X, Y, **options, checkpoint=checkpoints, progress=kill)
    resumed = dk.sample_posterior(
        key, X, Y, **options, checkpoint=checkpoints, progress=lambda _, done: seen.append(done)
    )
    jax.tree.map(
        np.testing.assert_array_equal, resumed.networks, dk.sample_posterior(key, X, Y, **options).networks
    )
    assert seen[1] > 0.5
    other_data = dk.sample_posterior(key, X, -Y, **options, checkpoint=checkpoints)
    assert other_data.predict(X)[-1] < 0 < resumed.predict(X)[-1]


def test_the_draws_depend_on_the_key_alone_and_not_on_the_number_of_cores(monkeypatch):
    def draws(key, cores):
        monkeypatch.setattr("joblib.cpu_count", lambda: cores)
        return dk.sample_posterior(key, X, Y, **TINY, warmup=25, draws=32).networks.layers[0].weight

    with jax.default_prng_impl("rbg"):
        raw = draws(jax.random.PRNGKey(0), cores=1)
    np.testing.assert_array_equal(draws(jax.random.key(0, impl="rbg"), cores=3), raw)
    assert len(np.unique(np.concatenate([raw, draws(jax.random.key(1, impl="rbg"), cores=3)])[:, -1, 0, 0])) == 8


def test_threaded_chains_and_predictions_are_float64_when_the_caller_asks():
    x = np.linspace(-1, 1, 3000)[:, None]  # enough batches to predict in threads
    with jax.enable_x64(True):
        posterior = dk.sample_posterior(KEY, X, Y, **TINY, chains=2, warmup=20, draws=10)
        predicted = posterior.predict(x)
    weights = posterior.networks.layers[0].weight
    assert np.all(weights != weights.astype("f"))
    networks = [jax.tree.map(itemgetter(index), posterior.networks) for index in np.ndindex(2, 10)]
    np.testing.assert_allclose(predicted, np.mean([oracles.forward(net, x) for net in networks], 0), atol=1e-13)


@pytest.mark.parametrize("scale", [0.0, 100.0])
def test_starts_at_zero_and_on_the_surface_with_ten_seeds_and_one_compilation(posterior, scale):
    start = jax.tree.map(lambda leaf: np.full(leaf.shape[2:], scale, "f"), posterior.networks)
    runs = [dk.sample_posterior(jax.random.key(0), X, Y, **TINY, init=start)]
    with oracles.compilations() as names:
        runs += [dk.sample_posterior(jax.random.key(seed), X, Y, **TINY, init=start) for seed in range(1, 10)]
    assert names == []
    np.testing.assert_allclose(np.mean([run.predict(X) for run in runs], axis=0), posterior.predict(X), atol=0.03)


def test_very_low_noise():
    y = 0.5 * np.maximum(X[:, 0], 0)
    np.testing.assert_allclose(
        dk.sample_posterior(KEY, X, y, **TINY | {"sigma": 1e-3}).predict(X)[:, 0], y, atol=5e-3
    )


def test_chains_run_side_by_side(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    meeting, advance = threading.Barrier(2, timeout=60), sampling.advance
    arrivals = []
    monkeypatch.setattr(sampling, "_compile", lambda *_: None)  # it calls `advance` once, alone
    monkeypatch.setattr(chains, "advance", lambda *state: arrivals.append(meeting.wait()) or advance(*state))
    dk.sample_posterior(KEY, X, Y, **TINY, chains=2, warmup=0, draws=10)
    assert sorted(arrivals) == [0, 1]


def test_verdicts(random):
    good, errors, calm = random.standard_normal((4, 200, 5)), np.ones((4, 200)), np.zeros((4, 200), bool)
    assert judge(good, errors, good, calm).status == "converged"
    assert judge(good + np.arange(4)[:, None, None], errors, good, calm).status == "ensemble"
    assert judge(good, errors, good, ~calm).status == "failed"
    bad, positions = good.copy(), good.copy()
    bad[0], positions[1], errors[2] = np.nan, 0, 20
    verdict = judge(bad, errors, positions, calm)
    assert [why and why.split()[-1] for why in verdict.left_out] == ["finite", "moved", "others'", None]
    assert "Chain 2 is left out" in str(verdict)


def test_a_chain_that_is_left_out_has_no_say(posterior):
    spoiled = jax.tree.map(np.array, posterior.networks)
    spoiled.layers[1].bias[0] = np.nan
    verdict = posterior.verdict._replace(left_out=["spoiled", None, None, None])
    predicted = replace(posterior, networks=spoiled, verdict=verdict).predict(X)[:, 0]
    np.testing.assert_allclose(predicted, outputs(posterior, X)[1:].mean(axis=(0, 1)), atol=1e-4)
    with pytest.raises(ValueError, match="cannot predict"):
        replace(posterior, verdict=verdict._replace(status="failed")).predict(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "sigma must be positive"),
        ({"radii": dk.Radii(np.inf, 1)}, "finite radii"),
        ({"sampler": "gibbs"}, "sampler must be"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        inspect.unwrap(dk.sample_posterior)(KEY, X, Y, **TINY | options)  # past the tests' own type checks


def test_too_large_a_network_is_refused_early_with_a_way_out():
    oracles.assert_refused_early(
        lambda: dk.sample_posterior(KEY, X, Y, hidden=(400, 400)), "past the limit.*fit_erm"
    )

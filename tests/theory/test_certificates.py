import math
from itertools import pairwise, product

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import rel_entr
from scipy.stats import binom

from dkjax import theory
from dkjax.network.layers import Layer, Network

SIZES, NARROW = (2, 6, 5, 2), (2, 3, 3, 2)
X = np.random.default_rng(0).uniform(-1, 1, (40, 2))
KEPT = [np.array([0, 2, 5]), np.array([4, 1, 3])]
kept_units = jax.jit(theory.kept_units_certificate)
reconstruction = jax.jit(theory.reconstruction_certificate)
held_out = jax.jit(theory.held_out_certificate)
mean_bound = jax.jit(theory.mean_bound)


def network_of(draw, sizes):
    return Network(tuple(Layer(draw((m, k)), draw(k)) for m, k in pairwise(sizes)))


def evaluate(network, x):
    for index, (weight, bias) in enumerate(network.layers):
        x = (np.maximum(x, 0) if index else x) @ weight + bias
    return x


def distances(first, second, x):
    return np.linalg.norm(evaluate(first, x) - evaluate(second, x), axis=1)


def compression(seed, noise=0.1):
    random = np.random.default_rng(seed)
    original, keep = network_of(random.standard_normal, SIZES), [np.arange(2), *KEPT, np.arange(2)]
    layers = [
        Layer(weight[np.ix_(rows, columns)] + random.normal(0, noise, (len(rows), len(columns))), bias[columns])
        for (weight, bias), (rows, columns) in zip(original.layers, pairwise(keep), strict=True)
    ]
    return original, Network(tuple(layers))


@given(st.integers(0, 999), st.floats(0, 1))
def test_both_sample_certificates_hold(seed, noise):
    original, narrow = compression(seed, noise)
    error = np.sqrt(np.mean(distances(original, narrow, X) ** 2))
    for found in (kept_units(original, narrow, X, KEPT), reconstruction(original, narrow, X)):
        assert found.error == pytest.approx(error, rel=1e-4)
        assert error <= found.bound * (1 + 1e-5)


def test_aligned_networks_attain_the_kept_units_certificate():
    # Constant weights on positive inputs: every layer loses signal along the next one's top direction.
    original, narrow = network_of(np.ones, SIZES), network_of(lambda shape: np.full(shape, 0.5), NARROW)
    found = kept_units(original, narrow, np.ones_like(X), KEPT)
    assert found.residuals.min() > 1
    assert found.bound == pytest.approx(distances(original, narrow, np.ones((1, 2)))[0], rel=1e-5)


def test_aligned_networks_attain_the_reconstruction_certificate():
    # The second hidden layer gets 1 + |t|, and the narrow network its best constant fit, 1 + mean |t|.
    t = X[:, 0]
    first = Layer(np.array([[1.0, -1, 0, 0, 0, 0], [0] * 6]), np.zeros(6))
    original = Network((first, *network_of(np.ones, SIZES).layers[1:]))
    constant = Layer(np.zeros((3, 2)), np.full(2, 1 + 5 * (1 + np.abs(t).mean())))
    found = reconstruction(original, Network((*network_of(np.zeros, NARROW).layers[:2], constant)), X)
    assert found.residuals[1] == pytest.approx(5**0.5 * np.abs(t).std(), rel=1e-5)
    assert found.bound == pytest.approx(5 * 2**0.5 * np.abs(t).std(), rel=1e-4)
    assert found.bound == pytest.approx(float(found.error), rel=1e-4)


def test_kept_residuals_with_the_original_norms_are_no_bound():
    # The kept unit is 0.001 t and stands in for the dropped unit t, so a small residual is amplified.
    original = Network((Layer(np.array([[1e-3, 1.0]]), np.zeros(2)), Layer(np.array([[0], [1.0]]), np.zeros(1))))
    narrow = Network((Layer(np.array([[2e-3]]), np.zeros(1)), Layer(np.array([[1e3]]), np.zeros(1))))
    found = jax.device_get(kept_units(original, narrow, np.ones((1, 1)), [np.array([0])]))
    assert 100 * found.residuals.sum() < found.error <= found.bound * (1 + 1e-5)


def test_scaled_units_leave_no_residual_when_nothing_is_lost():
    original, scales = compression(0)[0], [np.linspace(1, 3, 6), np.ones(5)]
    (w1, b1), (w2, b2), last = original.layers
    same = Network((Layer(w1 * scales[0], b1 * scales[0]), Layer(w2 / scales[0][:, None], b2), last))
    assert kept_units(original, same, X, [np.arange(6), np.arange(5)], scales=scales).bound < 1e-4


@given(st.floats(0, 0.99, width=64, allow_subnormal=False), st.integers(1, 10**6), st.floats(1e-6, 0.5))
def test_mean_bound_inverts_the_divergence(q, n, alpha):
    def excess(p):
        return rel_entr(q, p) + rel_entr(1 - q, 1 - p) + math.log(alpha) / n

    found = float(mean_bound(q, n, alpha=alpha))
    wanted = brentq(excess, q + 1e-12, 1 - 1e-12, xtol=1e-15) if excess(1 - 1e-12) > 0 else 1
    assert found == pytest.approx(wanted, rel=1e-4)
    k = math.sqrt(-2 * math.log(alpha) / n)
    assert math.sqrt(found) <= k / 2 + math.sqrt(q + k**2 / 4)


@pytest.mark.parametrize("n", [10, 1e4, 1e9, 1e12])
@pytest.mark.parametrize("q", [1e-6, 0.3, 0.5])
def test_mean_bound_errs_only_upwards_in_float32(q, n):
    def excess(p):
        return -q * math.log1p((p - q) / q) - (1 - q) * math.log1p((q - p) / (1 - q)) + math.log(0.05) / n

    wanted = brentq(excess, q, 1 - 1e-12, xtol=1e-18)  # 0.3000355 for 0.3 and 1e9
    assert wanted <= float(mean_bound(q, n)) <= wanted * (1 + 1e-5)


def test_certificates_allow_for_what_float32_cannot_see():
    """Beside a bias of 1, a weight of 1e-9 changes no float32 output."""
    first = Layer(np.ones((2, 1), "f"), np.zeros(1, "f"))
    original, narrow = (Network((first, Layer(np.full((1, 1), w, "f"), np.ones(1, "f")))) for w in (1e-9, 0))
    distance = 1e-9 * np.sqrt(np.mean(np.maximum(X.sum(axis=1), 0) ** 2))
    assert kept_units(original, narrow, X, [np.array([0])]).bound >= distance
    assert reconstruction(original, narrow, X).bound >= distance
    assert theory.gap_bound(original, narrow, low=-1.0, high=1.0) >= 2e-9


def test_mean_bound_has_its_coverage_and_nearly_no_more():
    counts, p = np.arange(101), np.linspace(0.001, 0.999, 999)[:, None]
    misses = np.sum(binom.pmf(counts, 100, p) * (np.asarray(mean_bound(counts / 100, 100)) < p), axis=1)
    assert 0.045 < misses.max() <= 0.05


@given(st.integers(0, 999))
def test_held_out_certificate(seed):
    original, narrow = compression(seed)
    found = jax.device_get(held_out(original, narrow, X, low=-1.0, high=1.0))
    everywhere = distances(original, narrow, np.array(list(product(np.linspace(-1, 1, 41), repeat=2))))
    gap, sample = np.exp(np.float64(found.log_gap)), distances(original, narrow, X)
    assert np.sqrt(np.mean(everywhere**2)) < found.bound < gap and everywhere.max() <= gap
    q, p = np.mean(sample**2) / gap**2, (float(found.bound) / gap) ** 2
    assert rel_entr(q, p) + rel_entr(1 - q, 1 - p) == pytest.approx(math.log(20) / 40, rel=1e-3)
    assert found.worst == pytest.approx(sample.max(), rel=1e-4)
    assert (1 - found.exceeding) ** 40 == pytest.approx(0.05, rel=1e-4)


def test_gap_is_attained_and_survives_fifty_layers():
    layer = Layer(np.array([[10.0]]), np.ones(1))
    last = Layer(np.array([[-1.0]]), np.zeros(1))
    up, down = Network((layer,) * 50), Network((layer, last))
    found = jax.jit(lambda: theory.gap_bound(up, down, low=0.0, high=2.0, log=True))()
    assert found == pytest.approx(math.log(distances(up, down, np.array([[2.0]]))[0]), rel=1e-5)


def test_rows_outside_the_box_void_the_bound():
    assert held_out(*compression(0), X, low=-1.0, high=0.5).bound == np.inf
    with pytest.raises(ValueError, match="rows outside low and high"):
        theory.held_out_certificate(*compression(0), X, low=-1.0, high=0.5)


def test_bad_input_is_named():
    original, narrow = compression(0)
    with pytest.raises(ValueError, match="indices below 6"):
        theory.kept_units_certificate(original, narrow, X, [[0, 1, 6], [0, 1, 2]])
    with pytest.raises(ValueError, match=r"lengths \(3, 3\)"):
        theory.kept_units_certificate(original, narrow, X, KEPT[:1])
    with pytest.raises(ValueError, match="same inputs, outputs and activation"):
        theory.reconstruction_certificate(original, Network(narrow.layers, "identity"), X)
    with pytest.raises(ValueError, match="high - low"):
        theory.gap_bound(original, narrow, low=1.0, high=0.0)

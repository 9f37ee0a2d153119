import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import comb, eval_gegenbauer, gamma, rgamma

from dkjax import theory
from dkjax.network.layers import Layer, Network
from dkjax.spectra.stream import spectrum
from dkjax.theory.sphere import SphereTeacher
from tests.oracles import layer_inputs

SPHERES = json.loads((Path(__file__).parent / "golden.json").read_text())["arccos_sphere"]
KEY = jax.random.key(0)
ANGLES = 2 * np.pi * (np.arange(4096) + 0.5) / 4096
CIRCLE = np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)


def eigenvalues(a):
    return np.linalg.eigvalsh(a.T @ a / len(a))[::-1]


def unit_rows(seed, rows, d):
    normal = np.random.default_rng(seed).normal(size=(rows, d))
    return normal / np.linalg.norm(normal, axis=1, keepdims=True)


def bare_sphere(d):
    """The spectrum does not depend on the output function."""
    return SphereTeacher(*jax.device_put((np.eye(d)[:1], np.ones(1))))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("golden", SPHERES, ids=lambda golden: f"d={golden['d']}")
def test_golden_sphere_spectra(golden, x64):
    mu = np.repeat(golden["eigenvalue_by_degree"], golden["multiplicity"])
    mu, lam, teacher = mu[mu > 0], np.array(list(map(float, golden["N"]))), bare_sphere(golden["d"])
    with jax.enable_x64(x64):
        found = jax.device_get(
            jax.jit(lambda lam: (teacher.eigenvalues(len(mu)), teacher.dof(lam), teacher.s))(lam)
        )
    for values, wanted in zip(found, [mu, list(golden["N"].values()), golden["s"]], strict=True):
        np.testing.assert_allclose(values[0], wanted, rtol=1e-10 if x64 else 1e-5)


@pytest.mark.parametrize("d", [2, 3, 4, 6])
def test_dof_grows_at_the_stated_decay(d):
    dof, s = jax.jit(lambda lam: (bare_sphere(d).dof(lam), bare_sphere(d).s))(np.array([1e-11, 1e-12]))
    assert np.log10(dof[0, 1] / dof[0, 0]) == pytest.approx(float(s[0]), abs=0.02)


def test_spectrum_recovers_the_spheres_dof():
    # The finite width biases it by up to -0.6%; between seeds it varies by 0.05%.
    a = np.maximum(unit_rows(0, 4096, 3) @ unit_rows(1, 768, 3).T, 0) / 768**0.5
    lam = np.array([1e-2, 1e-3, 1e-4])
    np.testing.assert_allclose(spectrum(a).dof(lam), jax.jit(bare_sphere(3).dof)(lam)[0], rtol=0.012)


def test_sphere_kernel_is_the_mean_over_units():
    x, a = CIRCLE[::500], np.maximum(CIRCLE[::500] @ CIRCLE.T, 0)
    np.testing.assert_allclose(jax.jit(theory.sphere_kernel)(x, x), a @ a.T / len(CIRCLE), atol=1e-6)


def test_sphere_teacher_is_its_harmonic_series_in_six_dimensions():
    d, x = 6, unit_rows(0, 50, 6)
    teacher = jax.jit(lambda: theory.sphere_teacher(KEY, d, norm=3.0))()
    k = np.r_[0, 1, 2:65:2]
    sizes = np.abs(gamma(d / 2) / 4 * rgamma((3 - k) / 2) * rgamma((k + d + 1) / 2))
    counts = comb(k + d - 1, d - 1) - comb(k + d - 3, d - 1)
    legendre = eval_gegenbauer(k, d / 2 - 1, x @ np.float64(teacher.poles).T) / eval_gegenbauer(k, d / 2 - 1, 1)
    b = (1 + k) ** -0.55 * 3 / np.linalg.norm((1 + k) ** -0.55)
    np.testing.assert_allclose(teacher(x)[:, 0], legendre @ (sizes * b * counts**0.5), atol=1e-6)


@pytest.mark.parametrize("doubling", [False, True])
def test_deep_teachers_are_their_integrals(doubling):
    @jax.jit
    def make():
        settings = {"hidden_layers": 3, "degree": 6}
        teacher = (
            theory.doubling_teacher(KEY, **settings) if doubling else theory.sphere_teacher(KEY, 2, **settings)
        )
        return (
            teacher.discretize(KEY, 257),
            teacher(CIRCLE[::4]),
            teacher.eigenvalues(9),
            teacher.radii.weight,
        )

    network, values, mu, radii = jax.device_get(make())
    _, *hidden, output = layer_inputs(network, CIRCLE[::4])
    np.testing.assert_allclose(output, values, atol=2e-4)
    np.testing.assert_allclose([eigenvalues(a)[:9] for a in hidden], mu, rtol=0.02)
    norms = [np.linalg.norm(layer.weight) for layer in network.layers]
    np.testing.assert_allclose(norms * np.array([2**0.5, 1, 1, 1]), radii, rtol=1e-4)
    assert np.allclose(values, np.roll(values, len(values) // 4), atol=1e-5) == doubling


def test_pass_through_layer_in_three_dimensions():
    x = unit_rows(0, 64, 3)

    @jax.jit
    def make():
        teacher = theory.sphere_teacher(KEY, 3, hidden_layers=2, degree=4)
        return teacher.discretize(KEY, 2048), teacher(x)

    network, values = jax.device_get(make())
    # Monte Carlo over 2,048 units: the error's root mean square is near 0.01, beside a signal of 0.2.
    assert np.sqrt(np.mean((layer_inputs(network, x)[-1] - values) ** 2)) < 0.04 < 0.5 * np.sqrt(np.mean(values**2))


@pytest.mark.parametrize("rank", [2, 16])
def test_decay_teacher_has_the_chosen_spectra(rank):
    @jax.jit
    def make(s, a):
        teacher = theory.decay_teacher(s, a=a, rank=rank)
        return teacher.network, teacher(CIRCLE), teacher.eigenvalues(rank + 1), teacher.dof(0.01)

    network, values, mu, dof = jax.device_get(make(np.array([0.5, 0.25]), np.array([2.0, 3.0])))
    j = np.arange(1.0, rank + 1)
    wanted, (_, *hidden, output) = np.array([2 * j**-2, 3 * j**-4]), layer_inputs(network, CIRCLE)
    np.testing.assert_allclose([eigenvalues(a) for a in hidden], wanted, rtol=1e-4)
    np.testing.assert_allclose(mu, np.pad(wanted, ((0, 0), (0, 1))), rtol=1e-5)
    np.testing.assert_allclose(dof, np.sum(wanted / (wanted + 0.01), axis=1), rtol=1e-5)
    np.testing.assert_allclose(values, output, atol=1e-4)


def test_narrow_bumps_keep_their_mean_square():
    rank, offsets = 4096, (np.arange(1000) + 0.5) / 500 - 1
    x = np.stack([np.cos(offsets * np.pi / rank), np.sin(offsets * np.pi / rank)], axis=1)
    first_bump = np.asarray(jax.jit(lambda: theory.decay_teacher(0.5, rank=rank)(x))())
    assert np.mean(first_bump**2) / rank == pytest.approx(1 / np.sum(1 / np.arange(1, rank + 1)), rel=1e-4)


def test_finite_teacher_and_its_data_under_jit_and_vmap():
    # relu(x_1) and relu(-2 x_1) are disjoint, with mean squares 1/6 and 4/6 on the cube.
    network = Network((Layer(np.array([[1.0, -2], [0, 0]]), np.zeros(2)), Layer(np.ones((2, 1)), np.ones(1))))

    @jax.jit
    def make(sigmas):
        teacher = theory.finite_teacher(KEY, network)
        data = jax.vmap(lambda key, sigma: teacher.sample(key, 10_000, sigma))(jax.random.split(KEY), sigmas)
        return data, teacher.eigenvalues(3), teacher.dof(0.0)

    (x, y), mu, rank = jax.device_get(make(np.array([0.0, 0.5])))
    assert y.shape == (2, 10_000, 1) and not np.allclose(x[0], x[1]) and np.abs(x).max() <= 1
    # Each tolerance is over five standard errors.
    np.testing.assert_allclose(mu, [[4 / 6, 1 / 6, 0]], rtol=0.05)
    np.testing.assert_allclose(np.std(y - layer_inputs(network, x)[-1], axis=(1, 2)), [0, 0.5], 0.04, 1e-6)
    assert rank.tolist() == [2]


def test_sphere_inputs_are_uniform():
    x = np.asarray(jax.jit(lambda: bare_sphere(3).sample_inputs(KEY, 10_000))())
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), 1, rtol=1e-6)
    # Archimedes: each coordinate is uniform. By the DKW inequality this fails with probability below 1e-7.
    assert np.abs(np.sort(x, axis=0) - np.linspace(-1, 1, len(x))[:, None]).max() < 0.06


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.sphere_teacher(KEY, 1), "d must be a whole number, at least 2"),
        (lambda: theory.doubling_teacher(KEY, 0), "hidden_layers must be"),
        (lambda: theory.decay_teacher([0.5, 1.5]), "s must be strictly between"),
        (lambda: theory.decay_teacher([0.01]), "use a lower rank"),
        (lambda: bare_sphere(3)(CIRCLE), r"x must be \(rows, 3\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""The formulas against 40-digit values, in both precisions, and where they could overflow."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dkjax import theory
from dkjax.network.ball import Radii
from dkjax.theory.capacity import parameter_counts

SETTINGS = json.loads((Path(__file__).parent / "golden.json").read_text())["settings"]
# Steps of the proofs, and a copy of Eq. 14, which have no function of their own.
NOT_SHIPPED = {"c_hat", "bias_norm_from_proof", "width_rhs", "delta2_appendix_B", "rate_table1_polynomial"}
BOUNDS = {"teacher_sup", "R_inf", "G", "delta1", "erm_explicit_sq", "erm_explicit_failure_prob", "trivial_sq"}
BOUNDS |= {"thm3_radius", "thm3_tail", "corollary1", "log_covering_eq21", "neg_log_prior_mass_eq22", "N_bound_eq13"}
NUMBERS = ["widths", "R", "R_b", "delta", "lambdas", "n", "sigma", "D_x", "a", "s", "r", "r_tilde", "eps"]


def problem_of(c):
    radii = theory.class_radii(Radii(c["R"], c["R_b"]), delta=c["delta"])
    reach = jnp.sqrt(c["widths"][0]) * c["D_x"]
    return theory.Problem(c["widths"], radii, reach, c["n"], c["sigma"], c["lambdas"], c["delta"])


@jax.jit
def logarithms(c):
    """Everything with a `log` switch, under the golden file's names."""
    p, teacher, r, decay = problem_of(c), Radii(c["R"], c["R_b"]), c["r"], (c["a"], c["s"])
    calls = {
        "teacher_sup": (theory.sup_bound, p.sizes, teacher, c["D_x"]),
        "R_inf": (theory.sup_bound, *p[:3]),
        "G": (theory.sensitivity_bound, *p[:3]),
        "delta1": (theory.delta1, p),
        "rate_thm2": (theory.erm_rate, p, r, c["r_tilde"]),
        "thm2_failure_prob": (theory.erm_rate_tail, p, r, c["r_tilde"]),
        "erm_explicit_sq": (theory.erm_bound, p, r),
        "erm_explicit_failure_prob": (theory.erm_failure_bound, r),
        "trivial_sq": (theory.trivial_bound, p),
        "thm3_K": (theory.contraction_factor, p),
        "thm3_radius": (theory.contraction_bound, p, r),
        "thm3_tail": (theory.contraction_tail_bound, p, r),
        "corollary1": (theory.posterior_mean_bound, p),
        "lambda_eq10": (theory.balanced_lam, p),
        "lambda_opt_deep": (theory.polynomial_lam, p, *decay),
        "rate_eq11": (theory.finite_rate, p),
        "rate_eq14": (theory.polynomial_rate, p, *decay),
        "rate_table1_general": (theory.general_rate, p),
        "rate_rademacher": (theory.rademacher_rate, p.sizes, teacher, p.n),
    }
    if len(p.sizes) == 3:
        calls["lambda_opt_shallow"] = (theory.kernel_lam, p, *decay)
        calls["rate_shallow"] = (theory.kernel_rate, p, *decay)
    logs = {name: function(*arguments, log=True) for name, (function, *arguments) in calls.items()}
    weights, biases = parameter_counts(p.sizes)
    values = {
        "P": weights.sum(),
        "bias_count": biases.sum(),
        "Rbar": p.radii.weight,
        "Rbar_b": p.radii.bias,
        "kappa": theory.error_gains(teacher, len(p.sizes) - 1, delta=p.delta),
        "delta2": theory.delta2(p),
        "log_covering_eq21": theory.log_covering_bound(*p[:3], c["eps"]),
        "neg_log_prior_mass_eq22": -theory.log_prior_mass_bound(*p[:3], c["eps"]),
        "N_bound_eq13": theory.power_law_dof_bound(*decay, p.lam),
    }
    return logs, values


def golden(setting):
    return {name: pair.get("corrected", pair.get("as_printed")) for name, pair in setting["values"].items()}


def inputs(setting):
    return {name: np.asarray(setting["inputs"][name], float) for name in NUMBERS}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: setting["inputs"]["name"])
def test_golden_values(setting, x64):
    with jax.enable_x64(x64):
        logs, values = jax.device_get(logarithms(inputs(setting)))
    assert logs["G"].dtype == (np.float64 if x64 else np.float32)
    found, expected = values | {name: np.exp(np.float64(v)) for name, v in logs.items()}, golden(setting)
    assert set(expected) - set(found) == NOT_SHIPPED | {"N", "min_width", "width_ok"}
    for name, value in found.items():
        wanted = np.nan_to_num(np.array(expected[name], float), nan=np.inf)  # null: Eq. 13 at lam = 0
        # A tail is the exponential of a large number, so its logarithm carries the precision.
        scale = 1 - math.log(wanted) if "tail" in name and 0 < wanted < 1 else 1
        np.testing.assert_allclose(value, wanted, rtol=scale * (1e-12 if x64 else 1e-4), err_msg=name)
        assert name not in BOUNDS or np.all(value >= wanted), name


@pytest.mark.parametrize("x64", [False, True])
def test_golden_degrees_of_freedom_and_widths(x64):
    rows = [
        (a, s, lam, setting["inputs"]["delta"], dof, width)
        for setting in SETTINGS
        for a, s, lam, dof, width in zip(
            *(setting["inputs"][name] for name in ("a", "s", "lambdas")),
            *(golden(setting)[name] for name in ("N", "min_width")),
            strict=True,
        )
    ]
    a, s, lam, delta, dof, width = np.array(rows).T
    with jax.enable_x64(x64):
        summed = np.asarray(jax.jit(jax.vmap(theory.power_law_dof))(a, s, lam))
        widths = np.asarray(jax.jit(theory.sufficient_width)(dof, delta=delta))
    np.testing.assert_allclose(summed, np.where(lam > 0, dof, np.inf), rtol=1e-12 if x64 else 1e-5)
    np.testing.assert_allclose(widths, width, rtol=0 if x64 else 1e-6)


def test_float32_never_lowers_a_bound(random):
    def spread(low, high, *shape):
        return 10 ** random.uniform(low, high, (5000, *shape))

    @jax.jit
    @jax.vmap
    def bounds(p, r):
        logs = [bound(p, r, log=True) for bound in (theory.erm_bound, theory.contraction_tail_bound)]
        return *logs, theory.posterior_mean_bound(p, log=True), theory.log_covering_bound(*p[:3], p.sigma)

    sizes, radii = np.c_[np.ceil(spread(0, 3, 3)), np.ones(5000)], Radii(spread(-1, 1, 3), spread(-3, 2, 3))
    rest = spread(-3, 3), spread(1, 12), spread(-4, 3), spread(-10, 1, 2), random.uniform(0.001, 0.999, 5000)
    arguments = theory.Problem(sizes, radii, *rest), 1 + spread(-3, 2)
    single = np.array(bounds(*arguments))
    with jax.enable_x64(True):
        assert np.all(single >= np.array(bounds(*arguments)))
    assert float(theory.erm_failure_bound(200.0)) >= 4 * math.exp(-200) > 0


def test_fifty_layers_of_radius_ten_do_not_overflow():
    layers = np.ones(49)
    c = inputs(SETTINGS[0]) | {"widths": np.r_[1, 64 * layers, 1], "R": 5.0, "R_b": 0.0, "delta": 1e-9}
    logs, values = jax.device_get(logarithms(c | {"lambdas": layers / 100, "a": layers, "s": layers / 2}))
    assert all(np.isfinite(value).all() for value in logs.values())
    assert all(np.isfinite(values[name]) for name in ("delta2", "log_covering_eq21", "neg_log_prior_mass_eq22"))
    assert logs["R_inf"] == pytest.approx(math.log(10**50), rel=1e-5)
    assert logs["G"] == pytest.approx(math.log(50 * 10**49 + sum(10**k for k in range(50))), rel=1e-5)
    assert logs["delta1"] == pytest.approx(math.log(sum(10**k for k in range(1, 50)) / 10), rel=1e-5)


def test_a_class_of_radius_zero_gives_no_nan():
    found = logarithms(inputs(SETTINGS[0]) | {"R": np.array(0.0), "R_b": np.array(0.0)})
    assert not any(np.isnan(value).any() for value in jax.tree.leaves(found))


def test_vmap_over_sample_sizes_and_widths():
    def bound(n, width):
        return theory.erm_bound(theory.Problem((2, width, 1), Radii(1.0, 0.0), 1.0, n, 0.5), 5.0)

    n, width = np.array([1e3, 1e6, 1e12]), np.array([4, 8, 100_000])
    t = np.sqrt(2 * (3 * width * np.log(1 + 2 * 4 * n / 0.5) + 5) / n)  # Rinf = 1 and G = 4
    np.testing.assert_allclose(jax.jit(jax.vmap(bound))(n, width), (5 * t) ** 2, rtol=1e-5)


GOOD = theory.Problem((2, 8, 1), Radii(1.0, 1.0), 1.0, 100, 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.delta2(GOOD._replace(sigma=0.0)), "sigma must be positive"),
        (lambda: theory.delta2(GOOD._replace(delta=1.0)), "delta must be strictly between"),
        (lambda: theory.delta2(GOOD._replace(n=np.nan)), "n must be at least 1"),
        (lambda: theory.delta2(GOOD._replace(sizes=(2, 8, 3))), "one output"),
        (lambda: theory.delta2(GOOD._replace(lam=[0.1, 0.1])), "each of the 1 hidden layers"),
        (lambda: theory.delta2(GOOD._replace(radii=Radii(-1.0, 1.0))), "zero or positive"),
        (lambda: theory.erm_bound(GOOD._replace(n=7), 1.0), "n must be at least 8"),
        (lambda: theory.contraction_bound(GOOD, 0.5), "r must be at least 1"),
        (lambda: theory.erm_rate(GOOD, 1.0, 1.0), "r_tilde must be above 1"),
        (lambda: theory.polynomial_rate(GOOD, 1.0, 1.0), "s must be strictly between"),
        (lambda: theory.kernel_rate(GOOD._replace(sizes=(2, 8, 8, 1)), 1.0, 0.5), "one hidden layer"),
        (lambda: theory.approximation_bound(Radii(1.0, 1.0), 0.1), "one value for each hidden layer"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

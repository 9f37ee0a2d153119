"""Rates for the squared error: orders of magnitude, with every unknown constant set to 1. None is a bound.

`a` and `s` are the constants of Eq. 12, `mu_j <= a j^(-1/s)`: one value, or one for each hidden layer.
"""

import jax.numpy as jnp

from dkjax.network.ball import Radii
from dkjax.theory.arguments import Floats, Values, at_least, checked
from dkjax.theory.bounds import bernstein_bound, delta1, delta2
from dkjax.theory.capacity import checked_class
from dkjax.theory.numerics import from_log, log_products, log_sum
from dkjax.theory.power_laws import checked_decay, require_shallow
from dkjax.theory.problem import AnyProblem


def erm_rate(problem: AnyProblem, r: Values, r_tilde: Values, *, log: bool = False) -> Floats:
    """Theorem 2, with `v = sigma^2 + Rinf^2`:

    r_tilde delta1^2 + v (delta2^2 + (log+(sqrt(n) / min(sigma / Rinf, 1)) + r) / n)
    """
    p, r, r_tilde = problem.checked(), at_least("r", r), _above_one(r_tilde)
    log_plus = jnp.maximum(1, jnp.log(p.n) / 2 + jnp.maximum(p.log_sup - jnp.log(p.sigma), 0))
    deviation = p.log_variance + jnp.log(delta2(p) ** 2 + (log_plus + r) / p.n)
    return from_log(jnp.logaddexp(jnp.log(r_tilde) + 2 * delta1(p, log=True), deviation), log)


def erm_rate_tail(problem: AnyProblem, r: Values, r_tilde: Values, *, log: bool = False) -> Floats:
    """Theorem 2's chance of failing, corrected: `Bern(r_tilde - 1) + 2 exp(-r)`.

    It goes with the theorem's unknown constant, so it does not bound the chance of exceeding `erm_rate`.
    """
    tail = bernstein_bound(problem, _above_one(r_tilde) - 1, log=True)
    return from_log(jnp.logaddexp(tail, jnp.log(2) - at_least("r", r)), log)


def general_rate(problem: AnyProblem, *, log: bool = False) -> Floats:
    """Table 1's first row, corrected: `(L - 1) sum_l kappa_l lam_l + v P log(n) / n`."""
    p = problem.checked()
    return from_log(log_sum(p.log_gains + jnp.log(len(p.lam) * p.lam), finite_rate(p, log=True)), log)


def finite_rate(problem: AnyProblem, *, log: bool = False) -> Floats:
    """Eq. 11 and Table 1's second row, for a teacher in F: `(sigma^2 + Rinf^2) P log(n) / n`.

    >>> from dkjax import Radii, theory
    >>> problem = theory.Problem((2, 8, 1), Radii(1.0, 0.0), input_norm=1.0, n=1000, sigma=1.0)
    >>> round(float(finite_rate(problem)), 3)
    0.332
    """
    p = problem.checked()
    return from_log(p.log_variance + jnp.log(p.weights * jnp.log(p.n) / p.n), log)


def polynomial_rate(problem: AnyProblem, a: Values, s: Values, *, log: bool = False) -> Floats:
    """Eq. 14 and Table 1's third row, with the logarithms that Eq. 9 costs, at the best widths:

    L sum_l max(Rbar, 1)^(2 (L-l+1)) (a_l^(2 s_l) log(n)^3 / n)^(1 / (1 + 2 s_l)) + d_x^2 log(n) / n
    """
    p = problem.checked()
    (a, s), log_n = checked_decay(p, a, s), jnp.log(p.n)
    gains = 2 * log_products(jnp.log(jnp.maximum(p.radii.weight[1:], 1)))
    layers = gains + (2 * s * jnp.log(a) + 3 * jnp.log(log_n) - log_n) / (1 + 2 * s)
    return from_log(log_sum(jnp.log(len(p.sizes) - 1) + layers, jnp.log(p.sizes[0] ** 2 * log_n / p.n)), log)


def kernel_rate(problem: AnyProblem, a: Values, s: Values, *, log: bool = False) -> Floats:
    """Section 4.4.3, corrected, for one hidden layer at its best width:

    max(Rbar, 1)^2 (a^s (d_x + 1) log(n)^2 / n)^(1 / (1 + s))
    """
    p = require_shallow(problem)
    a, s = checked_decay(p, a, s)
    core = (s * jnp.log(a) + jnp.log((p.sizes[0] + 1) * jnp.log(p.n) ** 2 / p.n)) / (1 + s)
    return from_log(2 * jnp.log(jnp.maximum(p.radii.weight[1], 1)) + core[0], log)


def rademacher_rate(sizes: Values, radii: Radii, n: Values, *, log: bool = False) -> Floats:
    """Section 5's classical `R^(2L) / sqrt(n)`: a gap between test and training risk, not an excess risk."""
    weight = checked_class(sizes, radii)[1].weight
    return from_log(2 * jnp.sum(jnp.log(weight)) - jnp.log(at_least("n", n, 1)) / 2, log)


def _above_one(r_tilde: Values) -> Floats:
    return checked("r_tilde", r_tilde, "above 1", lambda value: value > 1)

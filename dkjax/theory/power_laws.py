"""Closed forms under the polynomial decay of Eq. 12, `mu_j <= a j^(-1/s)` with `0 < s < 1`."""

import jax.numpy as jnp
from jax.scipy.special import betainc

from dkjax.spectra.gram import degrees_of_freedom
from dkjax.theory.arguments import Floats, PerLayer, Values, at_least, fraction, per_hidden_layer, positive
from dkjax.theory.numerics import bound_from_log, from_log, round_up, rounding
from dkjax.theory.problem import AnyProblem, CheckedProblem

_HEAD = 1024  # terms of the infinite sum that are added one by one


def checked_decay(problem: CheckedProblem, a: Values, s: Values) -> tuple[PerLayer, PerLayer]:
    layers = len(problem.sizes) - 2
    return per_hidden_layer("a", positive("a", a), layers), per_hidden_layer("s", fraction("s", s), layers)


def require_shallow(problem: AnyProblem) -> CheckedProblem:
    p = problem.checked()
    if len(p.sizes) != 3:
        raise ValueError(f"section 4.4.3 is about one hidden layer, not {len(p.sizes) - 2}")
    return p


def power_law_dof_bound(a: Values, s: Values, lam: Values) -> Floats:
    """Eq. 13 with its constant: `N(lam) <= (pi s / sin(pi s)) (a / lam)^s`.

    When `mu_j = a j^(-1/s)` exactly, this is too large by less than 1.

    >>> round(float(power_law_dof_bound(1.0, 0.5, 0.01)), 1), round(float(power_law_dof(1.0, 0.5, 0.01)), 1)
    (15.7, 15.2)
    """
    a, s, lam = positive("a", a), fraction("s", s), at_least("lam", lam)
    # The sine is taken on the side of 1/2 where it does not cancel, and allows for the rounding of `s`.
    sine = jnp.sin(jnp.pi * jnp.clip(1 - s - rounding(s) / 6, 0, s))
    return bound_from_log(s * (round_up(jnp.log(a)) + round_up(-jnp.log(lam))) + jnp.log(jnp.pi * s / sine), False)


def power_law_dof(a: Values, s: Values, lam: Values) -> Floats:
    """Eq. 5 for the infinite spectrum `mu_j = a j^(-1/s)`, at one `a` and `s` and any number of `lam`.

    The far terms are summed by the midpoint rule, whose integral is an incomplete beta function.
    """
    a, s, lam = positive("a", a), fraction("s", s), at_least("lam", lam)
    if a.ndim or s.ndim:
        raise ValueError("a and s must be single values; use vmap for several layers")
    head = degrees_of_freedom(jnp.arange(1.0, _HEAD + 1) ** (-1 / s), lam / a)
    edge = _HEAD + 0.5
    odds = jnp.exp(jnp.log(lam / a) + jnp.log(edge) / s)
    term, rest = 1 / (1 + odds), 1 / (1 + 1 / odds)
    # Each branch keeps its argument away from 1, where it would lose digits.
    share = jnp.where(term < 0.5, betainc(1 - s, s, term), 1 - betainc(s, 1 - s, rest))
    return head + share * power_law_dof_bound(a, s, lam) - term * rest / (24 * s * edge)


def polynomial_lam(problem: AnyProblem, a: Values, s: Values, *, log: bool = False) -> Floats:
    """Section 4.4.2's balance, corrected: `lam_l = (v a^(2s) / (n kappa_l))^(1 / (1 + 2s))`."""
    p = problem.checked()
    a, s = checked_decay(p, a, s)
    return from_log((p.log_lam_per_weight + 2 * s * jnp.log(a)) / (1 + 2 * s), log)


def kernel_lam(problem: AnyProblem, a: Values, s: Values, *, log: bool = False) -> Floats:
    """Section 4.4.3's balance, corrected: `lam = (v a^s (d_x + 1) log(n)^2 / (n kappa))^(1 / (1 + s))`."""
    p = require_shallow(problem)
    a, s = checked_decay(p, a, s)
    cost = s * jnp.log(a) + jnp.log((p.sizes[0] + 1) * jnp.log(p.n) ** 2)
    return from_log(((p.log_lam_per_weight + cost) / (1 + s))[0], log)

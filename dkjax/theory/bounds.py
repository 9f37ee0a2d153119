"""Bounds, with explicit constants, on the error of least squares and of the posterior.

They concern the exact minimiser and the exact posterior over an F that was fixed before the data were seen.
Errors are in the L2 norm of the input law. `docs/corrections.md` has the proofs in outline.
"""

import jax.numpy as jnp

from dkjax.theory.approximation import approximation_bound, norm_inflation
from dkjax.theory.arguments import Floats, Values, at_least
from dkjax.theory.capacity import log_covering_bound, sensitivity_bound
from dkjax.theory.numerics import bound_from_log, log_sum, round_up, rounding
from dkjax.theory.problem import AnyProblem, CheckedProblem


def delta1(problem: AnyProblem, *, log: bool = False) -> Floats:
    """The bias term of section 4.1: `approximation_bound` for this problem."""
    p = problem.checked()
    return approximation_bound(p.teacher, p.lam, delta=p.delta, log=log)


def delta2(problem: AnyProblem) -> Floats:
    """The deviation term of section 4.1, with the corrected `G` and `log+ x = max(1, log x)`:

    delta2^2 = (2 P / n) log+(1 + 4 sqrt(2) G max(Rbar, Rbar_b) sqrt(n) / (sigma sqrt(P)))
    """
    p = problem.checked()
    log_scale = jnp.log(jnp.sqrt(32 * p.n / p.weights) * jnp.max(jnp.stack(p.radii))) - jnp.log(p.sigma)
    log_g = sensitivity_bound(p.sizes, p.radii, p.input_norm, log=True)
    return jnp.sqrt(2 * p.weights / p.n * jnp.maximum(1, jnp.logaddexp(0, log_g + log_scale)))


def trivial_bound(problem: AnyProblem, *, log: bool = False) -> Floats:
    """`(2 Rinf)^2`: the squared error of any network in F, whatever the data. It is often the smallest."""
    return bound_from_log(jnp.log(4) + 2 * problem.checked().log_sup, log)


def erm_bound(problem: AnyProblem, r: Values, *, log: bool = False) -> Floats:
    """Theorem 2 with explicit constants. Except with probability `erm_failure_bound(r)`,

        |fhat - f|^2 <= (delta1 + (3 Rinf + 4 sigma) t)^2,    t^2 = 2 (H(sigma / n) + r) / n

    >>> from dkjax import Radii, theory
    >>> problem = theory.Problem((2, 8, 1), Radii(1.0, 0.0), input_norm=1.0, n=1e7, sigma=0.5)
    >>> round(float(erm_bound(problem, r=5.0)), 4), round(float(trivial_bound(problem)), 4)
    (0.0023, 4.0)
    """
    p, r = problem.checked(), at_least("r", r, 1)
    n = at_least("n", problem.n, 8)
    t = jnp.sqrt(2 * (log_covering_bound(p.sizes, p.radii, p.input_norm, p.sigma / n) + r) / n)
    terms = delta1(p, log=True), jnp.log(3 * t) + p.log_sup, jnp.log(4 * t * p.sigma)
    return bound_from_log(2 * log_sum(*terms), log)


def erm_failure_bound(r: Values, *, log: bool = False) -> Floats:
    """`4 exp(-r)`, a bound on the probability that `erm_bound` fails."""
    return bound_from_log(jnp.log(4) - at_least("r", r, 1), log)


def bernstein_bound(problem: AnyProblem, u: Values, *, log: bool = False) -> Floats:
    """Eq. 25, corrected: `|f* - f|^2` on the sample exceeds `(1 + u) delta1^2` with probability at most

        Bern(u) = exp(-3 n delta1^2 u^2 / (8 Rinf^2 (3 + u)))

    and never if `delta1 = 0`.
    """
    p, u = problem.checked(), at_least("u", u)
    bias = delta1(p, log=True)
    log_ratio = _rounded_down(bias, p) - p.log_sup
    exponent = jnp.exp(2 * log_ratio + round_up(jnp.log(3 * p.n * u**2 / (8 * (3 + u))), -1))
    return bound_from_log(jnp.where(bias == -jnp.inf, -jnp.inf, -exponent), log)


def contraction_factor(problem: AnyProblem, *, log: bool = False) -> Floats:
    """Theorem 3's constant, corrected: `K = max(30, 68 Rinf^2 / sigma^2)`."""
    p = problem.checked()
    return bound_from_log(jnp.maximum(jnp.log(30), jnp.log(68) + 2 * (p.log_sup - jnp.log(p.sigma))), log)


def contraction_bound(problem: AnyProblem, r: Values, *, log: bool = False) -> Floats:
    """Theorem 3's radius, `sqrt(K) e r` with `e = delta1 + sigma delta2`. It is a distance, not its square.

    The posterior's expected mass further than this from the teacher is at most `contraction_tail_bound`.
    """
    p, r = problem.checked(), at_least("r", r, 1)
    return bound_from_log(contraction_factor(p, log=True) / 2 + _log_e(p) + jnp.log(r), log)


def contraction_tail_bound(problem: AnyProblem, r: Values, *, log: bool = False) -> Floats:
    """Theorem 3's tail, corrected: `Bern(r^2 - 1) + 4 exp(-n e^2 r^2 / (8 sigma^2))`. It can exceed 1."""
    p, r = problem.checked(), at_least("r", r, 1)
    u = jnp.maximum(r**2 * (1 - rounding(r)) - 1, 0)
    log_ratio = _rounded_down(_log_e(p), p) - round_up(jnp.log(p.sigma))
    exponent = jnp.exp(2 * log_ratio + round_up(jnp.log(p.n * r**2 / 8), -1))
    return bound_from_log(jnp.logaddexp(bernstein_bound(p, u, log=True), jnp.log(4) - exponent), log)


def posterior_mean_bound(problem: AnyProblem, *, log: bool = False) -> Floats:
    """Corollary 1 with explicit constants. The posterior mean's expected squared error is at most

    K (10 (max(delta1, Rinf / sqrt(n)) + sigma delta2)^2 + 32 sigma^2 / n)
    """
    p = problem.checked()
    e = jnp.maximum(_log_e(p), jnp.logaddexp(p.log_sup - jnp.log(p.n) / 2, jnp.log(p.sigma * delta2(p))))
    braces = jnp.logaddexp(jnp.log(10) + 2 * e, jnp.log(32 / p.n) + 2 * jnp.log(p.sigma))
    return bound_from_log(contraction_factor(p, log=True) + braces, log)


def _rounded_down(log_distance: Floats, p: CheckedProblem) -> Floats:
    """`delta1` and `e` are rounded up, which is the unsafe side where they lower a tail."""
    return round_up(log_distance, -4) - rounding(log_distance) * (len(p.sizes) + norm_inflation(p.delta) / 4)


def _log_e(p: CheckedProblem) -> Floats:
    return jnp.logaddexp(delta1(p, log=True), jnp.log(p.sigma * delta2(p)))

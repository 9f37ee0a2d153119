"""Bounds, with explicit constants, on the error of least squares and of the posterior.

They concern the exact minimiser and the exact posterior over an F that was fixed before the data were seen.
Errors are in the L2 norm of the input law. `docs/corrections.md` has the proofs in outline.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from dkjax.network.ball import Radii
from dkjax.theory.approximation import approximation_bound, error_gains, norm_inflation
from dkjax.theory.capacity import (
    checked_class,
    log_covering_bound,
    parameter_counts,
    sensitivity_bound,
    sup_bound,
)
from dkjax.theory.numerics import at_least, checked, fraction, from_log, log_sum, per_hidden_layer, positive


class Problem(NamedTuple):
    """Estimating a teacher from `n` rows with Gaussian noise of standard deviation `sigma`, within F.

    With `lam = 0` the teacher is taken to lie in F. Otherwise `radii` must be `class_radii` of the teacher's,
    and the widths must meet Eq. 9 at `lam` (one value, or one for each hidden layer) and `delta`.
    """

    sizes: Any
    """The inputs, the hidden widths, and 1."""
    radii: Radii
    input_norm: Any
    """A limit on the Euclidean norm of an input."""
    n: Any
    sigma: Any
    lam: Any = 0.0
    delta: Any = 0.1

    def checked(self) -> "Problem":
        """The same problem as float arrays, with radii and `lam` for each layer."""
        sizes, radii = checked_class(self.sizes, self.radii)
        checked("sizes", self.sizes, "those of a network with one output", lambda m: m[-1] == 1)
        lam = per_hidden_layer("lam", at_least("lam", self.lam), len(sizes) - 2)
        rest = (
            at_least("input_norm", self.input_norm),
            at_least("n", self.n, 1),
            positive("sigma", self.sigma),
        )
        return Problem(sizes, radii, *rest, lam, fraction("delta", self.delta))

    @property
    def teacher(self) -> Radii:
        """The teacher's `R` and `R_b`: the inverse of `class_radii`."""
        c, (weight, bias) = norm_inflation(self.delta), self.checked().radii
        return Radii(weight / jnp.sqrt(c), bias * 4 / c)

    @property
    def weights(self) -> Array:
        """The number of weights, `P`."""
        return jnp.sum(parameter_counts(self.sizes)[0])

    @property
    def log_sup(self) -> Array:
        """The logarithm of `Rinf`."""
        return sup_bound(self.sizes, self.radii, self.input_norm, log=True)

    @property
    def log_variance(self) -> Array:
        """The logarithm of `v = sigma^2 + Rinf^2`."""
        return jnp.logaddexp(2 * jnp.log(self.sigma), 2 * self.log_sup)

    @property
    def log_gains(self) -> Array:
        """The logarithm of each hidden layer's `kappa`."""
        return error_gains(self.teacher, len(self.sizes) - 1, delta=self.delta, log=True)

    @property
    def log_prices(self) -> Array:
        """The logarithm of `v / (n kappa)`: each layer's `lam` whose bias equals one weight's variance."""
        return self.log_variance - jnp.log(self.n) - self.log_gains


def delta1(problem: Problem, *, log: bool = False) -> Array:
    """The bias term of section 4.1: `approximation_bound` for this problem."""
    p = problem.checked()
    return approximation_bound(p.teacher, p.lam, delta=p.delta, log=log)


def delta2(problem: Problem) -> Array:
    """The deviation term of section 4.1, with the corrected `G` and `log+ x = max(1, log x)`:

    delta2^2 = (2 P / n) log+(1 + 4 sqrt(2) G max(Rbar, Rbar_b) sqrt(n) / (sigma sqrt(P)))
    """
    p = problem.checked()
    reach = jnp.log(jnp.sqrt(32 * p.n / p.weights) * jnp.max(jnp.stack(p.radii))) - jnp.log(p.sigma)
    log_g = sensitivity_bound(p.sizes, p.radii, p.input_norm, log=True)
    return jnp.sqrt(2 * p.weights / p.n * jnp.maximum(1, jnp.logaddexp(0, log_g + reach)))


def trivial_bound(problem: Problem, *, log: bool = False) -> Array:
    """`(2 Rinf)^2`: the squared error of any network in F, whatever the data. It is often the smallest."""
    return from_log(jnp.log(4) + 2 * problem.checked().log_sup, log)


def erm_bound(problem: Problem, r: Any, *, log: bool = False) -> Array:
    """Theorem 2 with explicit constants. Except with probability `erm_failure_bound(r)`,

        |fhat - f|^2 <= (delta1 + (3 Rinf + 4 sigma) t)^2,    t^2 = 2 (H(sigma / n) + r) / n

    >>> problem = Problem((2, 8, 1), Radii(1.0, 0.0), input_norm=1.0, n=1e7, sigma=0.5)
    >>> round(float(erm_bound(problem, r=5.0)), 4), round(float(trivial_bound(problem)), 4)
    (0.0023, 4.0)
    """
    p, r = problem.checked(), at_least("r", r, 1)
    n = at_least("n", problem.n, 8)
    t = jnp.sqrt(2 * (log_covering_bound(p.sizes, p.radii, p.input_norm, p.sigma / n) + r) / n)
    terms = delta1(p, log=True), jnp.log(3 * t) + p.log_sup, jnp.log(4 * t * p.sigma)
    return from_log(2 * log_sum(*terms), log)


def erm_failure_bound(r: Any, *, log: bool = False) -> Array:
    """`4 exp(-r)`, a bound on the probability that `erm_bound` fails."""
    return from_log(jnp.log(4) - at_least("r", r, 1), log)


def bernstein_bound(problem: Problem, u: Any, *, log: bool = False) -> Array:
    """Eq. 25, corrected: `|f* - f|^2` on the sample exceeds `(1 + u) delta1^2` with probability at most

        Bern(u) = exp(-3 n delta1^2 u^2 / (8 Rinf^2 (3 + u)))

    and never if `delta1 = 0`.
    """
    p, u = problem.checked(), at_least("u", u)
    bias = delta1(p, log=True)
    exponent = jnp.exp(2 * (bias - p.log_sup) + jnp.log(3 * p.n * u**2 / (8 * (3 + u))))
    return from_log(jnp.where(bias == -jnp.inf, -jnp.inf, -exponent), log)


def contraction_factor(problem: Problem, *, log: bool = False) -> Array:
    """Theorem 3's constant, corrected: `K = max(30, 68 Rinf^2 / sigma^2)`."""
    p = problem.checked()
    return from_log(jnp.maximum(jnp.log(30), jnp.log(68) + 2 * (p.log_sup - jnp.log(p.sigma))), log)


def contraction_bound(problem: Problem, r: Any, *, log: bool = False) -> Array:
    """Theorem 3's radius, `sqrt(K) e r` with `e = delta1 + sigma delta2`. It is a distance, not its square.

    The posterior's expected mass further than this from the teacher is at most `contraction_tail_bound`.
    """
    p, r = problem.checked(), at_least("r", r, 1)
    return from_log(contraction_factor(p, log=True) / 2 + _log_e(p) + jnp.log(r), log)


def contraction_tail_bound(problem: Problem, r: Any, *, log: bool = False) -> Array:
    """Theorem 3's tail, corrected: `Bern(r^2 - 1) + 4 exp(-n e^2 r^2 / (8 sigma^2))`. It can exceed 1."""
    p, r = problem.checked(), at_least("r", r, 1)
    exponent = jnp.exp(2 * (_log_e(p) - jnp.log(p.sigma)) + jnp.log(p.n * r**2 / 8))
    return from_log(jnp.logaddexp(bernstein_bound(p, r**2 - 1, log=True), jnp.log(4) - exponent), log)


def posterior_mean_bound(problem: Problem, *, log: bool = False) -> Array:
    """Corollary 1 with explicit constants. The posterior mean's expected squared error is at most

    K (10 (max(delta1, Rinf / sqrt(n)) + sigma delta2)^2 + 32 sigma^2 / n)
    """
    p = problem.checked()
    e = jnp.maximum(_log_e(p), jnp.logaddexp(p.log_sup - jnp.log(p.n) / 2, jnp.log(p.sigma * delta2(p))))
    braces = jnp.logaddexp(jnp.log(10) + 2 * e, jnp.log(32 / p.n) + 2 * jnp.log(p.sigma))
    return from_log(contraction_factor(p, log=True) + braces, log)


def _log_e(p: Problem) -> Array:
    return jnp.logaddexp(delta1(p, log=True), jnp.log(p.sigma * delta2(p)))

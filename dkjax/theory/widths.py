"""Width rules: the width that Theorem 1 guarantees (Eq. 9), and the balance of bias and variance (Eq. 10).

A `spectrum` is a vector of eigenvalues, or a function from `lam` to `N(lam)`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Int

from dkjax.network.ball import Radii
from dkjax.spectra.gram import degrees_of_freedom
from dkjax.theory.approximation import error_gains
from dkjax.theory.arguments import Floats, Number, PerLayer, Scalar, Values, at_least, fraction, positive
from dkjax.theory.numerics import from_log, least, rounding
from dkjax.theory.problem import AnyProblem

Dof = Callable[[Number], Number]
_LAM_RANGE = 1e-35, 1e35


def sufficient_width(dof: Values, *, delta: Values = 0.1) -> Int[Array, "..."]:
    """Eq. 9: `max(1, ceil(5 N log(32 N / delta)))` for `N = dof`, capped at the largest integer.

    >>> int(sufficient_width(10.0))
    404
    """
    units = _units(at_least("dof", dof), fraction("delta", delta), None)
    return _whole(units * (1 + rounding(units)))


def lam_for_width(mu: Values, width: Values, *, delta: Scalar = 0.1, oversampling: Scalar | None = None) -> Array:
    """The least `lam` at which `width` meets Eq. 9 for the eigenvalues `mu`.

    With `oversampling`, the requirement is `width >= oversampling * N(lam)` instead: no guarantee.
    The result is never below what rounding lets eigenvalues resolve: 1e-10 of their sum in float32.
    """
    mu, width, delta = at_least("mu", mu), at_least("width", width, 1), fraction("delta", delta)
    slack = 100 * jnp.finfo(mu.dtype).eps  # so that rounding cannot tip Eq. 9 when it is checked again
    floor = jnp.maximum(slack**2 * jnp.sum(mu), _LAM_RANGE[0])

    def enough(lam: Array) -> Array:
        return _units(degrees_of_freedom(mu, lam), delta, oversampling) <= width * (1 - slack)

    return least(enough, jnp.broadcast_to(floor, width.shape), jnp.full(width.shape, _LAM_RANGE[1]))


def balanced_lam(problem: AnyProblem, *, log: bool = False) -> Array:
    """Eq. 10, in consistent units: `lam_l = v m_l^2 / (n kappa_l)`, at the problem's own widths."""
    p = problem.checked()
    return from_log(p.log_lam_per_weight + 2 * jnp.log(p.sizes[1:-1]), log)


class Balance(NamedTuple):
    """Where each hidden layer's bias meets its variance."""

    widths: Int[Array, " layers"]
    lam: PerLayer
    dof: PerLayer


def balanced_widths(
    spectra: Sequence[Values | Dof],
    teacher: Radii,
    *,
    n: Values,
    variance: Scalar,
    delta: Scalar = 0.1,
    oversampling: Scalar | None = None,
    inputs: Scalar | None = None,
) -> Balance:
    """Solve Eq. 10, `kappa_l lam = v m^2 / n`, for each hidden layer, with `m` given by Eq. 9 at `N(lam)`.

    It is a heuristic. For a fitted network, take the eigenvalues and the norms of its canonical form and
    `variance = sigma^2`; the widths then do not depend on how units or the output were scaled.

    Args:
        spectra: one for each hidden layer.
        teacher: the norms `R` that go with those kernels.
        variance: `v`, which is `sigma^2 + Rinf^2` in the theorems.
        oversampling: use `m = oversampling * N(lam)` in place of Eq. 9.
        inputs: `d_x`, to count a single hidden layer's weights as `(d_x + 1) m` (section 4.4.3), not `m^2`.

    >>> mu = jnp.arange(1.0, 1001.0) ** -2
    >>> balanced_widths([mu], Radii(1.0, 0.0), n=10_000, variance=0.01, oversampling=1).widths.tolist()
    [56]
    """
    if len(spectra) == 0 or (inputs is not None and len(spectra) != 1):
        raise ValueError(f"expected one spectrum for each hidden layer (one, with inputs), not {len(spectra)}")
    delta = fraction("delta", delta)
    log_noise = jnp.log(positive("variance", variance)) - jnp.log(at_least("n", n, 1))
    log_gains = error_gains(teacher, len(spectra) + 1, delta=delta, log=True)

    def solve(dof: Dof, log_gain: Array) -> tuple[Array, Array, Array]:
        def biased(lam: Array) -> Array:
            log_m = jnp.log(_units(dof(lam), delta, oversampling))
            log_weights = 2 * log_m if inputs is None else log_m + jnp.log(at_least("inputs", inputs, 1) + 1)
            return log_gain + jnp.log(lam) >= log_noise + log_weights

        lam = least(biased, *_LAM_RANGE)
        return _whole(_units(dof(lam), delta, oversampling)), lam, dof(lam)

    layers = [solve(_dof_of(spectrum), gain) for spectrum, gain in zip(spectra, log_gains, strict=True)]
    return Balance(*map(jnp.stack, zip(*layers, strict=True)))


def _dof_of(spectrum: Values | Dof) -> Dof:
    return spectrum if callable(spectrum) else partial(degrees_of_freedom, at_least("eigenvalues", spectrum))


def _units(dof: Array, delta: Array, oversampling: Scalar | None) -> Array:
    """The width before rounding up."""
    if oversampling is None:
        return jnp.maximum(5 * xlogy(dof, 32 * dof / delta), 0)
    return positive("oversampling", oversampling) * dof


def _whole(units: Floats) -> Int[Array, "..."]:
    return jnp.maximum(jnp.ceil(units), 1).astype(int)

"""Every bound and rate at once, with plug-in values from a fitted network. That makes them all estimates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dkjax.network.ball import norms
from dkjax.network.layers import Network, activations, forward
from dkjax.network.rescaling import balanced, canonical
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.checks import regression_rows
from dkjax.spectra.gram import degrees_of_freedom, gram_eigenvalues
from dkjax.theory import bounds, rates
from dkjax.theory.approximation import class_radii, teacher_radii
from dkjax.theory.arguments import Number, PerLayer, Scalar, Values, at_least, fraction, per_hidden_layer, positive
from dkjax.theory.capacity import sensitivity_bound
from dkjax.theory.problem import CheckedProblem, Problem
from dkjax.theory.widths import Balance, balanced_widths, lam_for_width


class Logarithms(NamedTuple):
    """The logarithm of each function of the same name, for one problem; None if it does not apply."""

    sup_bound: Number
    sensitivity_bound: Number
    delta1: Number
    delta2: Number
    trivial_bound: Number
    erm_bound: Number
    erm_failure_bound: Number
    contraction_bound: Number
    contraction_tail_bound: Number
    posterior_mean_bound: Number
    erm_rate: Number
    general_rate: Number
    finite_rate: Number
    polynomial_rate: Number | None
    kernel_rate: Number | None
    rademacher_rate: Number


class Estimates(NamedTuple):
    """The theory under two readings of one network. Vectors have one entry for each hidden layer."""

    finite: Logarithms
    """The teacher lies in the smallest F that holds the network's function, so `delta1 = 0`."""
    general: Logarithms
    """The teacher has the network's kernels and norms, and F is Theorem 1's class at the network's widths."""
    sigma: Number
    lam: PerLayer
    """The least at which the network's widths meet Eq. 9, relative to each layer's trace."""
    dof: PerLayer
    balance: Balance
    """Eq. 10 for the measured spectra, with `v = sigma^2`."""


def plug_in_estimates(
    network: Network,
    x: AnyArray,
    y: AnyArray,
    *,
    sigma: Scalar | None = None,
    s: Values | None = None,
    delta: Scalar = 0.1,
    r: Values = 5.0,
) -> Estimates:
    """Estimate every bound and rate, taking norms, spectra and the inputs' range from `network` and `x`.

    Args:
        sigma: the noise level. By default the residuals' root mean square, which is low on training rows.
        s: each hidden layer's decay, for the rates that assume Eq. 12; `a` is the least that fits it.
        r: the deviation in Theorems 2 and 3. Theorem 2's `r_tilde` is 2.
    """
    x, y = regression_rows(x, y)
    if network.sizes[-1] != 1 or y.shape[1] != 1 or not network.hidden:
        raise ValueError(f"the theory needs hidden layers and one output, not {network.sizes} and y {y.shape}")
    at_least("the number of rows", len(x), 8)
    sigma = None if sigma is None else positive("sigma", sigma)
    s = None if s is None else per_hidden_layer("s", fraction("s", s), len(network.hidden))
    return _estimates(network, x, y, sigma, s, fraction("delta", delta), at_least("r", r, 1))


@jax.jit
def _estimates(
    network: Network, x: Array, y: Array, sigma: Array | None, s: Array | None, delta: Array, r: Array
) -> Estimates:
    sigma = jnp.sqrt(jnp.mean((y - forward(network, x)) ** 2)) if sigma is None else sigma
    teacher = canonical(network, x)
    spectra = [gram_eigenvalues(a) for a in activations(teacher, x)]
    lam = [lam_for_width(mu, width, delta=delta) for mu, width in zip(spectra, network.hidden, strict=True)]
    dof = [degrees_of_freedom(*pair) for pair in zip(spectra, lam, strict=True)]
    decay = None if s is None else (jnp.stack([_envelope(*pair) for pair in zip(spectra, s, strict=True)]), s)

    input_norm, radii = jnp.max(jnp.linalg.norm(x, axis=1)), teacher_radii(teacher)
    finite = Problem(network.sizes, norms(balanced(teacher)), input_norm, len(x), sigma, 0.0, delta).checked()
    general = finite._replace(radii=class_radii(radii, delta=delta), lam=jnp.stack(lam))
    inputs = network.sizes[0] if len(spectra) == 1 else None
    balance = balanced_widths(spectra, radii, n=len(x), variance=sigma**2, delta=delta, inputs=inputs)
    logarithms = _logarithms(finite, r, None), _logarithms(general, r, decay)
    return Estimates(*logarithms, sigma, general.lam, jnp.stack(dof), balance)


def _envelope(mu: Array, s: Array) -> Array:
    """The least `a` for which Eq. 12 holds, over the eigenvalues that rounding leaves meaningful."""
    resolved = jnp.where(mu > jnp.finfo(mu.dtype).eps * mu[0], mu, 0)
    return jnp.exp(jnp.max(jnp.log(resolved) + jnp.log(jnp.arange(1, len(mu) + 1)) / s))


def _logarithms(p: CheckedProblem, r: Array, decay: tuple[Array, Array] | None) -> Logarithms:
    return Logarithms(
        sup_bound=p.log_sup,
        sensitivity_bound=sensitivity_bound(p.sizes, p.radii, p.input_norm, log=True),
        delta1=bounds.delta1(p, log=True),
        delta2=jnp.log(bounds.delta2(p)),
        trivial_bound=bounds.trivial_bound(p, log=True),
        erm_bound=bounds.erm_bound(p, r, log=True),
        erm_failure_bound=bounds.erm_failure_bound(r, log=True),
        contraction_bound=bounds.contraction_bound(p, r, log=True),
        contraction_tail_bound=bounds.contraction_tail_bound(p, r, log=True),
        posterior_mean_bound=bounds.posterior_mean_bound(p, log=True),
        erm_rate=rates.erm_rate(p, r, 2.0, log=True),
        general_rate=rates.general_rate(p, log=True),
        finite_rate=rates.finite_rate(p, log=True),
        polynomial_rate=rates.polynomial_rate(p, *decay, log=True) if decay else None,
        kernel_rate=rates.kernel_rate(p, *decay, log=True) if decay and len(p.sizes) == 3 else None,
        rademacher_rate=rates.rademacher_rate(p.sizes, p.radii, p.n, log=True),
    )

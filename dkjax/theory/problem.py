"""The estimation problem that the bounds and rates are about."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from dkjax.network.ball import Radii
from dkjax.theory.approximation import error_gains, norm_inflation
from dkjax.theory.arguments import (
    Floats,
    Number,
    PerLayer,
    Scalar,
    Values,
    at_least,
    checked,
    fraction,
    per_hidden_layer,
    positive,
)
from dkjax.theory.capacity import checked_class, parameter_counts, sup_bound


class Problem(NamedTuple):
    """Estimating a teacher from `n` rows with Gaussian noise of standard deviation `sigma`, within F.

    With `lam = 0` the teacher is taken to lie in F. Otherwise `radii` must be `class_radii` of the teacher's,
    and the widths must meet Eq. 9 at `lam` (one value, or one for each hidden layer) and `delta`.
    """

    sizes: Values
    """The inputs, the hidden widths, and 1."""
    radii: Radii
    input_norm: Scalar
    """A limit on the Euclidean norm of an input."""
    n: Values
    sigma: Scalar
    lam: Values = 0.0
    delta: Scalar = 0.1

    def checked(self) -> "CheckedProblem":
        """The same problem as float arrays, with radii and `lam` for each layer."""
        sizes, radii = checked_class(self.sizes, self.radii)
        checked("sizes", self.sizes, "those of a network with one output", lambda m: m[-1] == 1)
        lam = per_hidden_layer("lam", at_least("lam", self.lam), len(sizes) - 2)
        input_norm, n = at_least("input_norm", self.input_norm), at_least("n", self.n, 1)
        sigma = positive("sigma", self.sigma)
        return CheckedProblem(sizes, radii, input_norm, n, sigma, lam, fraction("delta", self.delta))


class CheckedProblem(NamedTuple):
    """A `Problem` as arrays, with the quantities that many formulas share."""

    sizes: Float[Array, " sizes"]
    radii: Radii
    input_norm: Number
    n: Floats
    sigma: Number
    lam: PerLayer
    delta: Number

    def checked(self) -> "CheckedProblem":
        return self

    @property
    def teacher(self) -> Radii:
        """The teacher's `R` and `R_b`: the inverse of `class_radii`."""
        c = norm_inflation(self.delta)
        return Radii(jnp.asarray(self.radii.weight) / jnp.sqrt(c), jnp.asarray(self.radii.bias) * 4 / c)

    @property
    def weights(self) -> Floats:
        """The number of weights, `P`."""
        return jnp.sum(parameter_counts(self.sizes)[0])

    @property
    def log_sup(self) -> Floats:
        """The logarithm of `Rinf`."""
        return sup_bound(self.sizes, self.radii, self.input_norm, log=True)

    @property
    def log_variance(self) -> Floats:
        """The logarithm of `v = sigma^2 + Rinf^2`."""
        return jnp.logaddexp(2 * jnp.log(self.sigma), 2 * self.log_sup)

    @property
    def log_gains(self) -> PerLayer:
        """The logarithm of each hidden layer's `kappa`."""
        return error_gains(self.teacher, len(self.sizes) - 1, delta=self.delta, log=True)

    @property
    def log_lam_per_weight(self) -> PerLayer:
        """The logarithm of `v / (n kappa)`: each layer's `lam` whose bias equals one weight's variance."""
        return self.log_variance - jnp.log(self.n) - self.log_gains


AnyProblem = Problem | CheckedProblem

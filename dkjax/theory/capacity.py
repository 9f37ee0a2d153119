"""The size of the class F: sup norm, sensitivity to the parameters, covering numbers and prior mass.

`sizes` are the inputs, the hidden widths and the outputs. `radii` define F. `input_norm` is `D`, a limit on
the Euclidean norm of an input: at most `sqrt(d_x) D_x` in the paper's terms.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dkjax.network.ball import Radii
from dkjax.theory.arguments import Floats, PerLayer, Scalar, Values, at_least, positive
from dkjax.theory.numerics import bound_from_log, round_up, rounding


def checked_class(sizes: Values, radii: Radii) -> tuple[Array, Radii]:
    """The sizes as floats, whose products cannot wrap around, and one pair of radii for each layer."""
    sizes = at_least("sizes", sizes, 1)
    if sizes.ndim != 1 or len(sizes) < 2:
        raise ValueError(f"sizes must be (inputs, ..., outputs), not of shape {sizes.shape}")
    radii.check()
    return sizes, radii.per_layer(len(sizes) - 1)


def parameter_counts(sizes: Values) -> tuple[PerLayer, PerLayer]:
    """Each layer's number of weights and of biases. They sum to `P` and `B`."""
    sizes = at_least("sizes", sizes, 1)
    return sizes[:-1] * sizes[1:], sizes[1:]


@jax.jit
def _log_growth(radii: Radii, input_norm: Floats) -> tuple[Array, Array]:
    def layer(logs: tuple[Array, Array], log_radii: Radii) -> tuple[tuple[Array, Array], None]:
        size, change = logs
        change = jnp.logaddexp(log_radii.weight + change, jnp.logaddexp(size, 0))
        size = jnp.logaddexp(log_radii.weight + size, log_radii.bias)
        return (round_up(size, 1 / 3), round_up(change, 1 / 3)), None  # errors add up over the layers

    start = jnp.log(input_norm)
    return jax.lax.scan(layer, (start, jnp.full_like(start, -jnp.inf)), jax.tree.map(jnp.log, radii))[0]


def sup_bound(sizes: Values, radii: Radii, input_norm: Scalar, *, log: bool = False) -> Floats:
    """Lemma 1, corrected: no network in F has an output larger than `Rinf = A_L`, where

        A_0 = D,    A_l = Rbar_l A_(l-1) + Rbar_b,l

    With a teacher's radii this is Lemma 3, and for Theorem 1's network Eq. 8. Those two allow `D = D_x`.

    >>> round(float(sup_bound((4, 16, 1), Radii(weight=2.0, bias=1.0), input_norm=3.0)), 3)
    15.0
    >>> round(float(sup_bound((1,) * 51, Radii(10.0, 0.0), 1.0, log=True) / jnp.log(10)))
    50
    """
    return bound_from_log(_log_growth(checked_class(sizes, radii)[1], at_least("input_norm", input_norm))[0], log)


def sensitivity_bound(sizes: Values, radii: Radii, input_norm: Scalar, *, log: bool = False) -> Floats:
    """Eq. 20, corrected: moving each weight and bias by `eps` within F moves the output by at most `G eps`.

    G = G_L,    G_0 = 0,    G_l = Rbar_l G_(l-1) + A_(l-1) + 1
    """
    return bound_from_log(_log_growth(checked_class(sizes, radii)[1], at_least("input_norm", input_norm))[1], log)


def _log_resolutions(sizes: Values, radii: Radii, input_norm: Scalar, eps: Scalar) -> tuple[Array, Array]:
    """For each weight and bias, its dimension and `log(2 G radius / eps)`."""
    scale = round_up(jnp.log(2 / positive("eps", eps))) + sensitivity_bound(sizes, radii, input_norm, log=True)
    balls = jnp.concatenate(checked_class(sizes, radii)[1])
    return jnp.concatenate(parameter_counts(sizes)), scale + round_up(jnp.log(balls))


def log_covering_bound(sizes: Values, radii: Radii, input_norm: Scalar, eps: Scalar) -> Floats:
    """Eq. 21, corrected: the logarithm of F's covering or packing number in the sup norm is at most

    H(eps) = P log(1 + 2 G Rbar / eps) + B log(1 + 2 G Rbar_b / eps)
    """
    dimensions, resolutions = _log_resolutions(sizes, radii, input_norm, eps)
    return jnp.sum(dimensions * jnp.logaddexp(0, resolutions)) * (1 + rounding(resolutions))


def log_prior_mass_bound(sizes: Values, radii: Radii, input_norm: Scalar, eps: Scalar) -> Floats:
    """Eq. 22, corrected: around any `f*` in F, `log Prior(sup |f - f*| <= eps)` is at least

    -P log max(1, 2 G Rbar / eps) - B log max(1, 2 G Rbar_b / eps)
    """
    dimensions, resolutions = _log_resolutions(sizes, radii, input_norm, eps)
    return -jnp.sum(dimensions * jnp.maximum(0, resolutions)) * (1 + rounding(resolutions))

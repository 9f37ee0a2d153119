"""The constants of Theorem 1: from a teacher's norms to the class F and the approximation error.

`teacher` holds Assumption 1's `R` and `R_b`. `delta` trades width against norms; it is not a probability.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dkjax.network.ball import Radii, block_norm
from dkjax.network.layers import Layer, Network
from dkjax.theory.arguments import Floats, PerLayer, Values, at_least, fraction
from dkjax.theory.numerics import bound_from_log, from_log, log_products, log_sum, ratio, round_up, rounding


def norm_inflation(delta: Values) -> Floats:
    """The paper's `c = 4 / (1 - delta)`."""
    return 4 / (1 - fraction("delta", delta))


def class_radii(teacher: Radii, *, delta: Values = 0.1) -> Radii:
    """Eq. 6: the radii of the F that holds Theorem 1's network, `sqrt(c) R` and `R_b / (1 - delta)`."""
    c = norm_inflation(delta)
    return Radii(jnp.sqrt(c) * at_least("R", teacher.weight), c / 4 * at_least("R_b", teacher.bias))


def error_gains(teacher: Radii, depth: int, *, delta: Values = 0.1, log: bool = False) -> PerLayer:
    """The squared output error that a unit of `lam` costs, for each hidden layer `l = 2..L`:

    kappa_l = 4 c^(L-l) prod_(k>=l) R_k^2
    """
    weight = class_radii(teacher, delta=delta).per_layer(depth).weight
    return from_log(jnp.log(4 / norm_inflation(delta)) + 2 * log_products(jnp.log(weight[1:])), log)


def approximation_bound(teacher: Radii, lam: Values, *, delta: Values = 0.1, log: bool = False) -> Floats:
    """Eq. 7: `delta1 = sum_l sqrt(kappa_l lam_l)`, with one `lam` for each hidden layer.

    If the widths meet Eq. 9, some network in F is within this L2 distance of the teacher.

    >>> round(float(approximation_bound(Radii(weight=1.0, bias=1.0), [0.01])), 4)
    0.2
    """
    lam = at_least("lam", lam)
    if lam.ndim != 1:
        raise ValueError(f"lam must be a vector with one value for each hidden layer, not of shape {lam.shape}")
    log_gains = error_gains(teacher, len(lam) + 1, delta=delta, log=True)
    # Near 1, the rounding of `delta` itself grows in `c`.
    log_gains = round_up(log_gains) + rounding(lam) * (len(lam) + norm_inflation(delta) / 8)
    return bound_from_log(log_sum((log_gains + round_up(jnp.log(lam))) / 2), log)


def unit_measure(layer: Layer) -> Float[Array, " units"]:
    """A probability `Q` on a layer's units: the mean of their shares of `|weight|^2` and of `|bias|^2`."""
    weights, biases = _squares(layer)
    shares = ratio(weights, jnp.sum(weights)) + ratio(biases, jnp.sum(biases))
    return ratio(shares, jnp.sum(shares))


def teacher_radii(network: Network) -> Radii:
    """Assumption 1's norms for each layer of a finite network, read as a teacher with the sum kernel.

    The teacher's unit `i` is the network's divided by `sqrt(Q(i))`, with `Q = unit_measure(layer)`, so

        R^2 = max_i |weight_i|^2 / Q(i),    R_b^2 = max_i bias_i^2 / Q(i)

    which are at most twice the squared norms. The first `R^2` has a factor `d_x`, since `Q_1` is uniform.
    The outputs are not sampled, so the last layer keeps its own norms.
    """
    *hidden, last = network.layers
    pairs = [[jnp.sqrt(jnp.max(ratio(s, unit_measure(layer)))) for s in _squares(layer)] for layer in hidden]
    weight, bias = jnp.array([*pairs, [block_norm(last.weight), block_norm(last.bias)]]).T
    return Radii(weight.at[0].multiply(network.sizes[0] ** 0.5), bias)


def _squares(layer: Layer) -> tuple[Array, Array]:
    return jnp.sum(jnp.square(layer.weight), axis=0), jnp.square(layer.bias)

"""Arithmetic in logarithms, rounding to the safe side, and bisection."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dkjax.theory.arguments import Floats, Number, PerLayer, Scalar, Values


def from_log(logarithm: Floats, log: bool) -> Floats:
    """The value, which is infinite if the dtype cannot hold it, or with `log` its logarithm."""
    return logarithm if log else jnp.exp(logarithm)


def rounding(like: Floats) -> float:
    """The relative error that a few operations, and the rounding of their inputs, can add up to."""
    return 3 * float(jnp.finfo(like.dtype).eps)


def round_up(logarithm: Floats, times: int | float = 1) -> Floats:
    """A computed logarithm, raised past `times` its rounding error. A negative `times` lowers it."""
    size = jnp.where(jnp.isfinite(logarithm), jnp.abs(logarithm), 0)
    return logarithm + times * rounding(logarithm) * (1 + size)


def bound_from_log(logarithm: Floats, log: bool) -> Floats:
    """`from_log` for an upper bound, which neither rounding nor underflow may lower."""
    logarithm = round_up(logarithm)
    floor = jnp.where(logarithm == -jnp.inf, 0, jnp.finfo(logarithm.dtype).tiny)
    return logarithm if log else jnp.maximum(jnp.exp(logarithm), floor)


def log_sum(*logarithms: Floats) -> Number:
    """The logarithm of the sum of everything whose logarithm is given."""
    return jax.nn.logsumexp(jnp.concatenate([jnp.ravel(term) for term in logarithms]))


def log_products(logarithms: PerLayer) -> PerLayer:
    """The logarithm of each factor times all those after it."""
    return jax.lax.cumsum(logarithms, reverse=True)


def ratio(top: Floats, bottom: Floats) -> Floats:
    """`top / bottom`, and 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


def least(holds: Callable[[Array], Array], low: Values, high: Values) -> Floats:
    """The least value from `low` to `high` at which `holds` turns true, by bisection on a log scale.

    The answer errs upwards, and is `high` if `holds` is never true.
    """

    def halve(_: Scalar, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        enough = holds(middle)
        return jnp.where(enough, ends[0], middle), jnp.where(enough, middle, ends[1])

    return jax.lax.fori_loop(0, 64, halve, (jnp.asarray(low, float), jnp.asarray(high, float)))[1]

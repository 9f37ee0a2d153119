"""What the formulas share: range checks, logarithms and bisection."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array


def checked(name: str, value: Any, words: str, holds: Callable[[np.ndarray], Any]) -> Array:
    """`value` as a float array, if `holds` accepts all of it. Traced values cannot be seen, and pass."""
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    if not traced and not np.all(holds(np.asarray(value, float))):
        raise ValueError(f"{name} must be {words}, not {value}")
    return jnp.asarray(value, dtype=float)


def positive(name: str, value: Any) -> Array:
    return checked(name, value, "positive", lambda v: v > 0)


def at_least(name: str, value: Any, floor: float = 0) -> Array:
    return checked(name, value, f"at least {floor}", lambda v: v >= floor)


def fraction(name: str, value: Any) -> Array:
    return checked(name, value, "strictly between 0 and 1", lambda v: (v > 0) & (v < 1))


def per_hidden_layer(name: str, values: Array, layers: int) -> Array:
    if values.shape not in {(), (layers,)}:
        raise ValueError(f"{name} must be one value, or one for each of the {layers} hidden layers")
    return jnp.broadcast_to(values, (layers,))


def from_log(logarithm: Array, log: bool) -> Array:
    """The value, which is infinite if the dtype cannot hold it, or with `log` its logarithm."""
    return logarithm if log else jnp.exp(logarithm)


def log_sum(*logarithms: Any) -> Array:
    """The logarithm of the sum of everything whose logarithm is given."""
    return jax.nn.logsumexp(jnp.concatenate([jnp.ravel(term) for term in logarithms]))


def log_products(logarithms: Array) -> Array:
    """The logarithm of each factor times all those after it."""
    return jax.lax.cumsum(logarithms, reverse=True)


def ratio(top: Any, bottom: Any) -> Array:
    """`top / bottom`, and 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


def least(holds: Callable[[Array], Array], low: Any, high: Any) -> Array:
    """The least value from `low` to `high` at which `holds` turns true, by bisection on a log scale.

    The answer errs upwards, and is `high` if `holds` is never true.
    """

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        enough = holds(middle)
        return jnp.where(enough, ends[0], middle), jnp.where(enough, middle, ends[1])

    return jax.lax.fori_loop(0, 64, halve, (jnp.asarray(low, float), jnp.asarray(high, float)))[1]

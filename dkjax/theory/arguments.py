"""The types of the formulas' arguments and results, and checks on their ranges."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from dkjax.runtime.devices import is_traced

Scalar = Real[ArrayLike, ""]
Values = Real[ArrayLike, "..."] | Sequence[Scalar]
"""What a caller passes where one number, or several, will do."""
Number = Float[Array, ""]
Floats = Float[Array, "..."]
PerLayer = Float[Array, " layers"]


def checked(name: str, value: Values, words: str, holds: Callable[[np.ndarray], ArrayLike]) -> Floats:
    """`value` as a float array, if `holds` accepts all of it. Traced values cannot be seen, and pass."""
    if not is_traced(value) and not np.all(holds(np.asarray(value, float))):
        raise ValueError(f"{name} must be {words}, not {value}")
    return jnp.asarray(value, dtype=float)


def positive(name: str, value: Values) -> Floats:
    return checked(name, value, "positive", lambda v: v > 0)


def at_least(name: str, value: Values, floor: int = 0) -> Floats:
    return checked(name, value, f"at least {floor}", lambda v: v >= floor)


def fraction(name: str, value: Values) -> Floats:
    return checked(name, value, "strictly between 0 and 1", lambda v: (v > 0) & (v < 1))


def per_hidden_layer(name: str, values: Floats, layers: int) -> PerLayer:
    if values.shape not in {(), (layers,)}:
        raise ValueError(f"{name} must be one value, or one for each of the {layers} hidden layers")
    return jnp.broadcast_to(values, (layers,))

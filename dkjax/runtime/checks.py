"""Checks on the rows that a network is given."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dkjax.runtime.annotations import Numbers
from dkjax.runtime.devices import is_traced, on_host


def require_finite(name: str, values: Numbers, first_row: int = 0) -> None:
    """Name the first NaN or infinity in `values`. Traced values cannot be seen, and pass."""
    if is_traced(values):
        return
    finite = np.isfinite(np.asarray(values)) if on_host(values) else jnp.isfinite(jnp.asarray(values))
    if not finite.all():
        row, *rest = np.unravel_index(int(finite.argmin()), finite.shape)
        column = f", column {rest[-1]}" if rest else ""
        raise ValueError(f"{name} holds a NaN or an infinity in row {first_row + row}{column}")


def regression_rows(x: Numbers, y: Numbers) -> tuple[Float[Array, "rows inputs"], Float[Array, "rows outputs"]]:
    """`x` as (rows, inputs) and `y` as (rows, outputs), both finite floats."""
    x, y = jnp.asarray(x, dtype=float), jnp.asarray(y, dtype=float)
    if x.ndim != 2:
        raise ValueError(f"x must be (rows, inputs), not of shape {x.shape}")
    if y.ndim not in (1, 2) or len(y) != len(x):
        raise ValueError(f"y must be ({len(x)},) or ({len(x)}, outputs) to match x, not of shape {y.shape}")
    require_finite("x", x)
    require_finite("y", y)
    return x, y if y.ndim == 2 else y[:, None]

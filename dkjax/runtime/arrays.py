"""Arrays from any library, as JAX or NumPy arrays."""

from typing import Any

import jax
import numpy as np


def as_array(values: Any) -> Any:
    """A JAX array as it is; anything else, a torch tensor included, as a real NumPy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    if array.dtype.kind in "cOSUMm":
        raise ValueError(f"expected an array of real numbers, not of {array.dtype}")
    return array

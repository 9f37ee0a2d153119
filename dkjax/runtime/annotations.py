"""Names for the types that several folders share. The tests check them at run time."""

import numpy as np
from jaxtyping import Array, Key, UInt32
from numpy.typing import ArrayLike

AnyArray = Array | np.ndarray
"""On a device or on the host."""

Numbers = ArrayLike | int | float
"""Whatever NumPy reads as an array: a number, a list, a data frame, or an array of any library."""

RandomKey = Key[Array, ""] | UInt32[AnyArray, " _"]
"""From `jax.random.key` or `jax.random.PRNGKey`, of any generator."""

"""Eigenvalues, in float64 on the host, of a matrix that was summed in float32."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Float

T = TypeVar("T")
EPSILON = float(np.finfo(np.float32).eps)


def interruptibly(decompose: Callable[[np.ndarray], T], matrix: Float[np.ndarray, "width width"]) -> T:
    """LAPACK does not hear Ctrl-C, but the thread that waits for it does."""
    pool = ThreadPoolExecutor(1)
    result = pool.submit(decompose, matrix)
    pool.shutdown(wait=False)
    return result.result()


def denoised(descending: Float[np.ndarray, " width"], rank: int) -> Float[np.ndarray, " width"]:
    """Eigenvalues that are never negative, and zero past `rank`.

    Rounding scatters the smallest to both sides, but nearly keeps their sum. If they lie below a wide gap and that
    sum is noise too, they are zeros. Otherwise they are a tail that `N` needs, and the positive ones share its sum.
    """
    noise = max(-descending[-1], 0)
    blurred = descending <= 2 * noise
    tail = descending[blurred].sum()
    below_a_gap = descending[~blurred].min(initial=np.inf) > 100 * noise
    values = np.maximum(descending, 0)
    values[blurred] *= tail / values[blurred].sum() if tail > (3 * noise if below_a_gap else 0) else 0
    values[rank:] = 0
    return values

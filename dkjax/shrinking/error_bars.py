"""How far a held-out error may be from the error on new rows."""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

UNSEEN = 2.0  # times the worst family's loss


def ratio_upper_limit(
    losses: Float[np.ndarray, " examples"],
    scales: Float[np.ndarray, " examples"],
    family: Int[np.ndarray, " examples"],
) -> float:
    """An upper 95% confidence limit for `sum(losses) / sum(scales)` on new rows.

    A narrower model's loss sits in a few unusual rows, which a small sample tends to miss, so that a plain
    standard error is too small just when the error is too low. The limit is therefore Student's, by the delta
    method, after allowing for one more family that is worse than any that was seen.
    """
    family = np.unique(family, return_inverse=True)[1]
    losses, scales = np.bincount(family, np.maximum(losses, 0)), np.bincount(family, scales)
    if losses.sum() == 0:
        return 0.0
    count, shares = len(losses), losses / losses.sum()
    unseen = UNSEEN * shares.max()
    variance = np.sum((shares - scales / scales.sum()) ** 2) * count / (count - 1) + unseen**2
    return float(losses.sum() / scales.sum() * (1 + unseen + stdtrit(count - 1, 0.975) * np.sqrt(variance)))

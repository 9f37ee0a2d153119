"""Fitting the polynomial decay `mu_j <= a j^(-1/s)` of Eq. 12 to measured eigenvalues."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Decay(NamedTuple):
    """An estimate of Eq. 12's constants, from the eigenvalues of rank `first` to `last` (counted from 1)."""

    a: float
    s: float
    """The paper's rates need `s < 1`."""
    first: int
    last: int
    r_squared: float
    """The share of the variance of `log mu_j` that the line explains."""
    worst_factor: float
    """The largest ratio, either way, between an eigenvalue in the range and the line."""


def fit_decay(eigenvalues: Float[np.ndarray, " width"], first: int, last: int) -> Decay:
    """Least squares of `log mu_j` on `log j`, weighted so that each decade of `j` counts the same."""
    if first < 1 or last > np.count_nonzero(eigenvalues) or last - first < 2:
        raise ValueError(f"a decay needs three or more positive eigenvalues; ranks {first} to {last} are not")
    ranks = np.arange(first, last + 1)
    logs, weights = np.log(eigenvalues[ranks - 1]), 1 / ranks
    slope, intercept = np.polyfit(np.log(ranks), logs, 1, w=np.sqrt(weights))
    residuals = logs - slope * np.log(ranks) - intercept
    spread = np.average((logs - np.average(logs, weights=weights)) ** 2, weights=weights)
    flat = spread < 1e-12
    return Decay(
        a=float(np.exp(intercept)),
        s=np.inf if flat else float(-1 / slope),
        first=first,
        last=last,
        r_squared=1.0 if flat else float(1 - np.average(residuals**2, weights=weights) / spread),
        worst_factor=float(np.exp(np.abs(residuals).max())),
    )

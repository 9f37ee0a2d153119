"""The one unit selector: which units best reproduce the next layer, and with what weights.

It works on finalised moments, on the host in float64, because downdating an inverse needs the digits.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dpotri  # pyright: ignore[reportAttributeAccessIssue]


class Regression(NamedTuple):
    """The least-squares problem from a layer's features to the next layer's pre-activations.

    A unit owns the features `unit, unit + width, ...`: one in a dense layer, one a tap in a convolution.
    Features are scaled to unit variance, so that nothing depends on how the units were scaled.
    """

    width: int
    gram: np.ndarray
    cross: np.ndarray
    scale: np.ndarray
    feature_mean: np.ndarray
    target_mean: np.ndarray

    @staticmethod
    def of(mean: np.ndarray, covariance: np.ndarray, weight: np.ndarray, width: int, bias: bool) -> "Regression":
        """From the moments of `[features, targets]`. The ridge pulls towards the present `weight`.

        Without a `bias` to absorb the means, the features have to reproduce those too.
        """
        size = len(weight)
        if not bias:
            mean, covariance = np.zeros_like(mean), covariance[:size] + np.outer(mean[:size], mean)
        variance = np.diag(covariance)[:size]
        varies = variance > 1e-12 * mean[:size] ** 2
        scale = varies / np.sqrt(np.where(varies, variance, 1))
        gram = covariance[:size, :size] * scale * scale[:, None]
        ridge = _ridge(gram)
        cross = covariance[:size, size:] * scale[:, None] + ridge * weight * (variance * scale)[:, None]
        return Regression(width, gram + ridge * np.eye(size), cross, scale, mean[:size], mean[size:])

    @staticmethod
    def of_layer(
        mean: np.ndarray, covariance: np.ndarray, weight: np.ndarray, width: int, bias: bool
    ) -> "Regression":
        """From the features' moments alone, with `features @ weight` as the targets."""
        return Regression.of(
            np.append(mean, mean @ weight), np.hstack([covariance, covariance @ weight]), weight, width, bias
        )

    def features(self, units: np.ndarray) -> np.ndarray:
        """The features of these units, as (units, taps)."""
        return units[:, None] + np.arange(0, len(self.gram), self.width)

    def refit(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best weight and bias from the kept units; the other units' rows are zero."""
        rows = self.features(kept).ravel()
        factor = scipy.linalg.cho_factor(self.gram[np.ix_(rows, rows)])
        weight = np.zeros_like(self.cross)
        weight[rows] = scipy.linalg.cho_solve(factor, self.cross[rows]) * self.scale[rows, None]
        return weight, self.target_mean - self.feature_mean @ weight


def _ridge(correlations: np.ndarray) -> float:
    """The least ridge that safely outweighs the negative eigenvalues left by float32 rounding."""
    for ridge in 1e-6 * 4.0 ** np.arange(10):
        with suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(correlations + ridge / 2 * np.eye(len(correlations)))
            return ridge
    raise ValueError("a layer's moments are not a covariance matrix")


class Ranking(NamedTuple):
    """Units from most to least needed. Keeping `order[:k]` adds `costs[k:].sum()` to the squared error."""

    order: np.ndarray
    costs: np.ndarray


def rank_units(problem: Regression, metric: np.ndarray | None = None, *, down_to: int = 0) -> Ranking:
    """Backward elimination: drop the unit whose loss, after a refit, costs least; and again.

    An error `e` in the next layer costs `e @ metric @ e`. The best `down_to` units stay unranked.
    """
    cross = problem.cross if metric is None else problem.cross @ _square_root(metric)
    remaining = np.arange(problem.width)
    dropped, costs = [], []
    while len(remaining) > down_to:
        rows = problem.features(remaining).ravel()
        count = min(max(len(remaining) // 4, 32), len(remaining) - down_to)
        gone, paid = _eliminate(problem.gram[np.ix_(rows, rows)], cross[rows], len(remaining), count)
        dropped += list(remaining[gone])
        costs += paid
        remaining = np.delete(remaining, gone)
    order = np.array([*remaining, *dropped[::-1]], dtype=int)
    return Ranking(order, np.array([np.inf] * len(remaining) + costs[::-1]))


def _square_root(metric: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(metric)
    return vectors * np.sqrt(np.maximum(values, 0))


def _eliminate(gram: np.ndarray, cross: np.ndarray, units: int, count: int) -> tuple[list[int], list[float]]:
    """Drop `count` units one at a time. Each unit's features are adjacent here.

    Dropping unit j costs `trace(P_jj^-1 W_j W_j')`, for the inverse Gram matrix P and the weights W. Only
    those diagonal blocks are kept current; the rest stays factored, as `P - U U'` and `W - U V`.
    """
    taps = len(gram) // units
    inverse = dpotri(scipy.linalg.cholesky(gram))[0]  # fills the upper triangle only
    inverse += np.triu(inverse, 1).T
    weight = inverse @ cross
    u, v = np.empty((count * taps, len(gram))), np.empty((count * taps, cross.shape[1]))

    def blocks(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("uik,ujk->uij", left.reshape(units, taps, -1), right.reshape(units, taps, -1))

    stiffness = np.einsum("uiuj->uij", inverse.reshape(units, taps, units, taps)).copy()
    energy = blocks(weight, weight)
    gone, paid = [], []
    for done in range(0, count * taps, taps):
        stiffness[gone] = np.eye(taps)
        ratios = energy / stiffness if taps == 1 else np.linalg.solve(stiffness, energy)
        price = np.trace(ratios, axis1=1, axis2=2)
        price[gone] = np.inf
        unit = int(np.argmin(price))
        own = slice(unit * taps, (unit + 1) * taps)
        columns = inverse[own] - u[:done, own].T @ u[:done]
        whiten = np.linalg.inv(np.linalg.cholesky(columns[:, own]))
        new_u, new_v = whiten @ columns, whiten @ (weight[own] - u[:done, own].T @ v[:done])
        overlap = weight @ new_v.T - u[:done].T @ (v[:done] @ new_v.T) - new_u.T @ (new_v @ new_v.T) / 2
        energy -= blocks(new_u.T, overlap) + blocks(overlap, new_u.T)
        stiffness -= blocks(new_u.T, new_u.T)
        u[done : done + taps], v[done : done + taps] = new_u, new_v
        gone.append(unit)
        paid.append(float(np.sum(new_v**2)))
    return gone, paid

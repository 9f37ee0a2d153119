"""The one unit selector: which units best reproduce the outputs of the layers that read them.

It works on finalised moments, on the host in float64, because downdating an inverse needs the digits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int
from scipy.linalg.lapack import dpotri  # pyright: ignore[reportAttributeAccessIssue]

from dkjax.shrinking.least_squares import LeastSquares


class Reader(NamedTuple):
    """How one layer reads the units."""

    problem: LeastSquares
    units: Int[np.ndarray, " features"]
    """The unit that each feature belongs to, or -1. A head or a channel owns several."""
    metric: Float[np.ndarray, "outputs outputs"] | None = None
    """An error `e` in the layer's outputs costs `e @ metric @ e`."""


class Ranking(NamedTuple):
    """Units from most to least needed. Keeping `order[:k]` adds `costs[k:].sum()` to the loss."""

    order: Int[np.ndarray, " units"]
    costs: Float[np.ndarray, " units"]


def rank_units(readers: Sequence[Reader], *, down_to: int = 0) -> Ranking:
    """Backward elimination: drop the unit whose loss, after a refit, costs least; and again.

    The best `down_to` units stay unranked.
    """
    crosses = [problem.cross if metric is None else problem.cross @ _root(metric) for problem, _, metric in readers]
    remaining, dropped, costs = np.arange(readers[0].units.max() + 1), [], []
    while len(remaining) > down_to:
        # Starting afresh now and then keeps the downdates short and accurate.
        count = min(max(len(remaining) // 4, 32), len(remaining) - down_to)
        downdates = [_Downdate(*pair, remaining, count) for pair in zip(readers, crosses, strict=True)]
        gone: list[int] = []
        for _ in range(count):
            saliencies = np.sum([downdate.saliencies(gone) for downdate in downdates], axis=0)
            gone.append(int(np.argmin(saliencies)))
            costs.append(sum(downdate.drop(gone[-1]) for downdate in downdates))
        dropped += list(remaining[gone])
        remaining = np.delete(remaining, gone)
    order = np.array([*remaining, *dropped[::-1]], dtype=int)
    return Ranking(order, np.array([np.inf] * len(remaining) + costs[::-1]))


def _root(metric: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(metric.astype(float))
    return vectors * np.sqrt(np.maximum(values, 0))


class _Downdate:
    """One layer's inverse Gram matrix P and weights W, as units are dropped.

    Unit j's saliency, the cost of dropping it, is `trace(P_jj^-1 E_j)` with `E_j = W_j W_j'`. Only those blocks,
    `diagonal` and `energy`, are kept current. The rest stays factored as `P - U'U` and `W - U'V`, where each
    dropped feature adds a row to U and V. `shape` is (units, features of a unit).
    """

    def __init__(self, reader: Reader, cross: np.ndarray, units: np.ndarray, drops: int) -> None:
        by_unit = np.argsort(reader.units, kind="stable")
        others, owned = np.split(by_unit, [np.count_nonzero(reader.units < 0)])
        owned = owned.reshape(reader.units.max() + 1, -1)[units]
        features, self.shape = np.append(owned, others), owned.shape
        inverse = dpotri(scipy.linalg.cholesky(reader.problem.gram[np.ix_(features, features)]))[0]
        inverse += np.triu(inverse, 1).T  # LAPACK fills the upper triangle only
        self.inverse, self.weight = inverse[: owned.size, : owned.size], inverse[: owned.size] @ cross[features]
        self.u, self.v = (np.empty((drops * self.shape[1], size)) for size in (owned.size, cross.shape[1]))
        self.done = 0
        self.diagonal = np.einsum("uiuj->uij", self.inverse.reshape(*self.shape, *self.shape)).copy()
        self.energy = self._blocks(self.weight, self.weight)

    def saliencies(self, gone: list[int]) -> Float[np.ndarray, " units"]:
        self.diagonal[gone] = np.eye(self.shape[1])
        ratios = self.energy / self.diagonal if self.shape[1] == 1 else np.linalg.solve(self.diagonal, self.energy)
        saliencies = np.trace(ratios, axis1=1, axis2=2)
        saliencies[gone] = np.inf
        return saliencies

    def drop(self, unit: int) -> float:
        size, u, v = self.shape[1], self.u[: self.done], self.v[: self.done]
        own = slice(unit * size, (unit + 1) * size)
        columns = self.inverse[own] - u[:, own].T @ u
        whiten = np.linalg.inv(np.linalg.cholesky(columns[:, own]))
        new_u, new_v = whiten @ columns, whiten @ (self.weight[own] - u[:, own].T @ v)
        # E_j loses u_j' v W_j', its transpose, and gains u_j' v v' u_j: two products with `overlap`.
        overlap = self.weight @ new_v.T - u.T @ (v @ new_v.T) - new_u.T @ (new_v @ new_v.T) / 2
        self.energy -= self._blocks(new_u.T, overlap) + self._blocks(overlap, new_u.T)
        self.diagonal -= self._blocks(new_u.T, new_u.T)
        self.u[self.done :][:size], self.v[self.done :][:size] = new_u, new_v
        self.done += size
        return float(np.sum(new_v**2))

    def _blocks(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = left.reshape(*self.shape, -1), right.reshape(*self.shape, -1)
        return np.einsum("uik,ujk->uij", left, right) if self.shape[1] == 1 else left @ right.mT

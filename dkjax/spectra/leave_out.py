"""How far leaving out one row, sequence or group at a time raises the plug-in `N(lam)`.

The excess is `sum h^2 / (1 - h)`, over the eigenvalues `h` of each family's block of the hat matrix.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import cholesky, solve_triangular

from dkjax.spectra.eigen import EPSILON, interruptibly

SecondMoment = Float[np.ndarray, "width width"]
POINTS_PER_DECADE = 5


class ExcessCurve(NamedTuple):
    """The excess on a grid of `lam`. Each value is a sum over the sample, from which no row can be read."""

    lams: Float[np.ndarray, " grid"]
    values: Float[np.ndarray, " grid"]

    def excess(self, lam: float) -> float:
        from scipy.interpolate import make_interp_spline

        spline = make_interp_spline(np.log(self.lams), np.log(self.values + np.finfo(float).tiny), k=5)
        on_grid = min(lam, self.lams[-1])
        return float(np.exp(spline(np.log(on_grid))) * (on_grid / lam) ** 2)  # far out, `h` falls like `1 / lam`


class RowSample(NamedTuple):
    """A bounded random sample of the distinct rows, in whole families. It stays in memory, and is never saved."""

    rows: Float[np.ndarray, "rows width"]
    """Each is multiplied by the square root of the number of copies that it stands for."""
    families: Int[np.ndarray, " rows"]
    share: float
    """The sample's share of the rows that it was drawn from."""
    largest: Float[np.ndarray, "few width"]
    """The largest rows of all, which show how `scaled` changes the outliers."""

    def scaled(self, scales: Float[np.ndarray, " width"]) -> "RowSample":
        return self._replace(rows=self.rows * scales.astype(np.float32), largest=self.largest * scales)

    def share_of(self, trace: float) -> float:
        """The largest rows' squared norm, relative to `trace`."""
        return float(np.sum(np.square(self.largest, dtype=float))) / trace if trace else 0.0

    def excess(self, second_moment: SecondMoment, count: int, lam: float) -> float:
        """At one `lam`, for the second moment of `count` rows, which this overwrites."""
        # A Cholesky factor whitens in a tenth of the time and a third of the memory that eigenvectors take.
        second_moment[np.diag_indices_from(second_moment)] += lam
        factor = cholesky(second_moment.T, lower=True, overwrite_a=True)
        return self._excess_of(solve_triangular(factor, self.rows.T, lower=True).T / count**0.5)

    def curve(self, second_moment: SecondMoment, count: int, least_lam: float) -> ExcessCurve:
        """At every `lam` from `least_lam` up."""
        trace = np.trace(second_moment)
        first = np.floor(POINTS_PER_DECADE * np.log10(least_lam / trace))
        lams = trace * 10 ** (np.arange(first, 2 * POINTS_PER_DECADE + 1) / POINTS_PER_DECADE)
        mu, vectors = interruptibly(np.linalg.eigh, second_moment)
        rotated = self.rows @ vectors
        return ExcessCurve(lams, np.array([self._excess_of(rotated / np.sqrt(count * (mu + lam))) for lam in lams]))

    def _excess_of(self, whitened: Float[np.ndarray, "rows width"]) -> float:
        order = np.argsort(self.families, kind="stable")
        _, sizes = np.unique(self.families, return_counts=True)
        total, width = 0.0, whitened.shape[1]
        for size in np.unique(sizes):
            blocks = whitened[order[np.repeat(sizes, sizes) == size]].reshape(-1, size, width)
            products = blocks @ blocks.mT if size <= width else blocks.mT @ blocks
            h = np.minimum(np.linalg.eigvalsh(products), 1 - EPSILON)
            total += float(np.sum(h**2 / (1 - h)))
        return total / self.share
